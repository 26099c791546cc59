"""The tensors that go with packed integers: their shape, zero points and group index."""

from collections.abc import Iterator

import numpy as np

from qconvert import rules
from qconvert.checkpoint.quantization.packing import packed_columns, stated_shape
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import DTYPE_BYTES, Scheme


def check_packed(stored: Checkpoint, module: str, scheme: Scheme) -> Iterator[Finding]:
    """Needs each tensor to be there, with the right type and shape."""
    codes = f"{module}.weight_packed"
    shape = stored.specs[codes].shape[0], packed_columns(stored, module, scheme.weights.bits)
    if (stated := stated_shape(stored, module)) != shape:
        name = f"{module}.weight_shape"
        message = f"{name} says {list(stated or ())}, but {codes} holds {list(shape)} values"
        yield rules.finding("tensor-shape", name, message)
    name = f"{module}.weight_zero_point"
    if not scheme.weights.symmetric and not stored.read(name).any() and stored.read(codes).any():
        message = f"every bit of {name} is 0, as if never written: no weight could be negative"
        yield rules.finding("zero-point-implausible", name, message)
    if scheme.weights.reordered:
        yield from _check_group_index(stored, f"{module}.weight_g_idx", scheme.weights.group)


def _check_group_index(stored: Checkpoint, name: str, group: int) -> Iterator[Finding]:
    """The kernels sort the columns by it, and then count on groups of one size."""
    index = stored.read(name).view(f"i{DTYPE_BYTES[stored.specs[name].dtype]}")
    if not np.array_equal(np.sort(index), np.arange(len(index)) // group):
        message = (
            f"{name} does not put {group} columns in each group: "
            f"its values run from {index.min()} to {index.max()}"
        )
        yield rules.finding("group-index-invalid", name, message)
