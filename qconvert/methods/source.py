"""The source's tensors, padded as planned."""

from torch import Tensor

from qconvert.checkpoint.tensors import read_finite
from qconvert.formats.padding import pad_parts
from qconvert.planning.plan import Plan


def read_padded(plan: Plan, name: str) -> Tensor:
    return padded(plan, name, read_finite(plan.source, name))


def padded(plan: Plan, name: str, tensor: Tensor) -> Tensor:
    along = plan.padding.tensors.get(name) if plan.padding else None
    return pad_parts(tensor, along.axis, along.parts, along.padded_size) if along else tensor
