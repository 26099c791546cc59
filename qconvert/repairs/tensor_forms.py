"""Tensors that hold the right values under the wrong name, type or shape. No value changes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.checkpoint.tensors import TORCH_DTYPES, as_bytes, read_tensor
from qconvert.checks.static.unexpected_tensors import unwrapped_names
from qconvert.errors import QconvertError
from qconvert.formats.schemes import FLOAT_DTYPES, TensorSpec
from qconvert.formats.weight import largest_magnitude

_LEAST_TOP_CODE = 64  # scales put the largest code near 127 or 448, where no trained weight is
_CODES = {"F8_E4M3": 448, "I8": 128}


def unwrap(stored: Checkpoint) -> tuple[Checkpoint, dict[str, str]]:
    """A view with the names that servers look for, and the new name of each that has one."""
    names = unwrapped_names(stored)
    taken = set()
    for old, new in names.items():
        if new in taken or (new in stored.specs and new not in names):
            raise QconvertError(
                f"{stored.name} holds {new} twice, once as {old}", "quantize the original model"
            )
        taken.add(new)
    return stored.renamed(names), names


def cast_codes(checkpoint: Checkpoint) -> dict[str, Derived]:
    """Codes that were saved as 16-bit floats, in their own type again.

    To take them for weights, and drop their scales, would give garbage that looks sound.
    """
    found = {}
    for name, spec in checkpoint.specs.items():
        has_scale = name.endswith(".weight") and f"{name}_scale" in checkpoint.specs
        if not has_scale or spec.dtype not in FLOAT_DTYPES or not spec.size:
            continue
        values = read_tensor(checkpoint, name)
        if not largest_magnitude(values) >= _LEAST_TOP_CODE:
            continue
        if dtype := next((dtype for dtype in _CODES if _fits(values, dtype)), None):
            read = partial(_read_as, checkpoint, name, dtype)
            found[name] = Derived(TensorSpec(dtype, spec.shape), read)
    return found


def _fits(values: Tensor, dtype: str) -> bool:
    is_within = largest_magnitude(values) <= _CODES[dtype]
    return is_within and torch.equal(values.to(TORCH_DTYPES[dtype]).to(values.dtype), values)


def _read_as(checkpoint: Checkpoint, name: str, dtype: str) -> np.ndarray:
    return as_bytes(read_tensor(checkpoint, name).to(TORCH_DTYPES[dtype]))


def flat_scales(checkpoint: Checkpoint) -> dict[str, Derived]:
    """A scale for each row that was saved as a plain vector or as a row, as the column it is."""
    found = {}
    for name, spec in checkpoint.specs.items():
        codes = name.endswith(".weight_scale") and checkpoint.specs.get(name.removesuffix("_scale"))
        if not codes or codes.dtype not in _CODES or len(codes.shape) != 2:
            continue
        rows, columns = codes.shape
        # Of a square matrix, a row of scales could as well be meant for its columns.
        if rows > 1 and (spec.shape == (rows,) or (spec.shape == (1, rows) and rows != columns)):
            found[name] = Derived(TensorSpec(spec.dtype, (rows, 1)), partial(checkpoint.read, name))
    return found
