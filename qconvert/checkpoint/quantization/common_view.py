"""Packed codes of every dialect, under names and shapes that tell the size of their matrix.

In the view, `weight` has one value for each column, and `weight_packed` two in each byte.
Scales keep their names.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats import packing
from qconvert.formats.schemes import WORD_BITS, Dialect, TensorSpec, words_for

_SHAPE_TYPES = {"I64": np.int64, "I32": np.int32}


def common_view(stored: Checkpoint, dialect: Dialect, bits_of: Callable[[str], int]) -> Checkpoint:
    """`bits_of` gives the width of a module's values, if they are packed in int32 words."""
    added, removed = {}, []
    for name, spec in stored.specs.items():
        module, _, suffix = name.rpartition(".")
        if len(spec.shape) != 2 or not spec.size:
            continue
        if (suffix, spec.dtype, dialect) == ("weight", "U8", "modelopt"):
            shown, tensor = f"{name}_packed", Derived(spec, partial(stored.read, name))
        elif (suffix, spec.dtype) == ("weight_packed", "I32"):
            shown, tensor = f"{module}.weight", _unpacked(stored, module, bits_of(module))
        else:
            continue
        if shown not in stored.specs:
            added[shown] = tensor
            removed.append(name)
    return stored.with_tensors(added, removed) if added else stored


def stated_shape(stored: Checkpoint, module: str) -> tuple[int, ...] | None:
    """What its `weight_shape` holds, if that can be read."""
    spec = stored.specs.get(name := f"{module}.weight_shape")
    if spec is None or spec.shape != (2,) or spec.dtype not in _SHAPE_TYPES:
        return None
    return tuple(stored.read(name).view(_SHAPE_TYPES[spec.dtype]).tolist())


def packed_columns(stored: Checkpoint, module: str, bits: int) -> int:
    """Only `weight_shape` tells how much of a row's last word is padding."""
    words, stated = stored.specs[f"{module}.weight_packed"].shape[-1], stated_shape(stored, module)
    if stated and words_for(stated[1], bits) == words:
        return stated[1]
    return words * WORD_BITS // bits


def _unpacked(stored: Checkpoint, module: str, bits: int) -> Derived:
    name = f"{module}.weight_packed"
    rows, columns = stored.specs[name].shape[0], packed_columns(stored, module, bits)

    def read() -> np.ndarray:
        codes = packing.unpack(stored.read(name).reshape(rows, -1), bits, columns)
        return codes.ravel().view(np.uint8)

    return Derived(TensorSpec("I8", (rows, columns)), read)
