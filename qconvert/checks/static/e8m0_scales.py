"""The scales of the MX formats, which are stored as the bytes of their exponents."""

import math
from collections.abc import Iterator

import numpy as np

from qconvert import rules, thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.mx import E8M0_NAN

_BIAS = 127
# By the end of a scale's name, those that its codes may have.
_CODES = {".weight_scale": (".weight_packed", ".weight"), "_proj_scales": ("_proj_blocks",)}
_MAGNITUDE_BITS = {"U8": 0x77, "F8_E4M3": 0x7F}


def check_exponents(checkpoint: Checkpoint) -> Iterator[Finding]:
    """A tiny one by itself is sound, since a group may be all but zero."""
    most = _BIAS + math.log2(thresholds.MOST_SCALE_RANGE)
    for name, spec in checkpoint.specs.items():
        if spec.dtype != "U8" or not spec.size or not name.endswith(tuple(_CODES)):
            continue
        values = checkpoint.read(name).reshape(spec.shape or (1,))
        if (largest := values.max()) == E8M0_NAN:
            effect = 'is 255, which is NaN in e8m0: the logits become NaN, and replies "!!!!"'
            yield _finding("scale-not-finite", name, values == E8M0_NAN, effect)
        elif largest > most:
            effect = f"is over {thresholds.MOST_SCALE_RANGE:g}, which no trained weight is near"
            yield _finding("scale-implausible", name, values > most, effect)
        elif values.min() == 0 and (erased := _erased(checkpoint, name, values)).any():
            effect = "is 0 throughout, as if never written: that erases weights that are not zero"
            yield _finding("scale-implausible", name, erased, effect)


def _finding(code: str, name: str, bad: np.ndarray, effect: str) -> Finding:
    place = np.argwhere(bad)[0].tolist() or ""
    count = f" (and {bad.sum() - 1} more)" if bad.sum() > 1 else ""
    return rules.finding(code, name, f"{name}{place}{count} {effect}", severity="error")


def _erased(checkpoint: Checkpoint, name: str, values: np.ndarray) -> np.ndarray:
    """For the matrix, or each of a stack: whether it has codes, and no scale but 0."""
    is_stack = values.ndim == 3
    erased = np.array(~values.any((1, 2) if is_stack else None))
    names = (name.removesuffix(k) + x for k in _CODES if name.endswith(k) for x in _CODES[k])
    codes = next((x for x in names if x in checkpoint.specs), "")
    spec = checkpoint.specs.get(codes)
    if not spec or spec.dtype not in _MAGNITUDE_BITS or spec.shape[:1] != values.shape[:1]:
        return np.array(False)  # other checks speak of such codes
    for at in np.flatnonzero(erased):
        own = checkpoint.read_item(codes, int(at)) if is_stack else checkpoint.read(codes)
        erased.flat[at] = (own & _MAGNITUDE_BITS[spec.dtype]).any()
    return erased
