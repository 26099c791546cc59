"""The values of packed integers' side tensors, against their codes and their scheme."""

from collections.abc import Iterator

import numpy as np

from qconvert import rules
from qconvert.checkpoint.quantization.packing import packed_columns, stated_shape
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import DTYPE_BYTES


def check_pack_quantized(stored: Checkpoint, module: str, how: Arguments) -> Iterator[Finding]:
    """compressed-tensors' shape, zero points and group index."""
    codes = f"{module}.weight_packed"
    shape = stored.specs[codes].shape[0], packed_columns(stored, module, how.bits)
    if (stated := stated_shape(stored, module)) != shape:
        name = f"{module}.weight_shape"
        message = f"{name} says {list(stated or ())}, but {codes} holds {list(shape)} values"
        yield rules.finding("tensor-shape", name, message)
    if not how.symmetric:
        yield from check_written(stored, f"{module}.weight_zero_point", codes)
    if how.reordered:
        yield from check_group_index(stored, f"{module}.weight_g_idx", how.group)


def check_written(stored: Checkpoint, zero_points: str, codes: str) -> Iterator[Finding]:
    if not stored.read(zero_points).any() and stored.read(codes).any():
        message = (
            f"every bit of {zero_points} is 0, as if never written: no weight could be negative"
        )
        yield rules.finding("zero-point-implausible", zero_points, message)


def read_group_index(stored: Checkpoint, name: str) -> np.ndarray:
    return stored.read(name).view(f"i{DTYPE_BYTES[stored.specs[name].dtype]}")


def check_group_index(stored: Checkpoint, name: str, group: int) -> Iterator[Finding]:
    """The kernels sort the columns by it, and then count on groups of one size."""
    index = read_group_index(stored, name)
    if not np.array_equal(np.sort(index), np.arange(len(index)) // group):
        message = (
            f"{name} does not put {group} columns in each group: "
            f"its values run from {index.min()} to {index.max()}"
        )
        yield rules.finding("group-index-invalid", name, message)
