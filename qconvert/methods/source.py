"""The source's tensors, padded as planned, and the writing of a quantized weight."""

from torch import Tensor

from qconvert.checkpoint.output.write import ShardWriter
from qconvert.checkpoint.quantization.compressed_tensors import stored_tensors
from qconvert.checkpoint.tensors import put_tensor, read_finite
from qconvert.formats.padding import pad_parts
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight
from qconvert.planning.plan import Plan


def read_padded(plan: Plan, name: str) -> Tensor:
    return padded(plan, name, read_finite(plan.source, name))


def padded(plan: Plan, name: str, tensor: Tensor) -> Tensor:
    along = plan.padding.tensors.get(name) if plan.padding else None
    return pad_parts(tensor, along.axis, along.parts, along.padded_size) if along else tensor


def put_weight(writer: ShardWriter, module: str, scheme: Scheme, weight: QuantizedWeight) -> None:
    for suffix, tensor in stored_tensors(scheme, weight).items():
        put_tensor(writer, f"{module}.{suffix}", tensor)
