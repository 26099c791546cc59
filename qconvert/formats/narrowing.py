"""fp32 values in 16 bits, rounded as torch rounds them. No torch."""

import numpy as np

from qconvert.errors import BadSource

_BF16_EXPONENT = 0x7F80


def narrow(name: str, values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` are finite, and of the tensor `name`. bf16 is held as uint16."""
    narrowed: np.ndarray
    if dtype == "F16":
        with np.errstate(over="ignore"):
            narrowed = values.astype(np.float16)
        overflows = np.isinf(narrowed)
    else:
        bits = values.view(np.uint32)
        narrowed = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        overflows = (narrowed & _BF16_EXPONENT) == _BF16_EXPONENT
    if overflows.any():
        raise too_large(name, dtype)
    return narrowed


def too_large(name: str, dtype: str) -> BadSource:
    if dtype != "F16":
        return BadSource(f"{name} holds a value too large for bfloat16", "use an earlier save")
    return BadSource(
        f"{name} holds a value over 65504, which overflows the float16 that it is served in",
        "choose a --target with bfloat16; if config.json says float16, change that to bfloat16",
    )
