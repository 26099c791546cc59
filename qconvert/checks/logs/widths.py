"""What the numbers in an error about a matrix's width say of its cure.

`size` is one GPU's share of the width, and `multiple` what the kernel needs.
"""

from collections.abc import Mapping
from math import gcd

_USUAL_TP = 8  # the most that is supposed where the log does not say


def tp_divisor(values: Mapping[str, str], tp: int | None) -> int | None:
    """By what the tensor-parallel size must be divided, if any lower one can cure it."""
    size, multiple = int(values.get("size", 0)), int(values.get("multiple", 0))
    if not (size and multiple):
        return None
    divisor = multiple // gcd(size, multiple)
    return divisor if divisor > 1 and (tp or _USUAL_TP) % divisor == 0 else None


def is_narrow(values: Mapping[str, str], tp: int | None) -> bool:
    """Whether the whole layer is narrower than one tile, as a score head or a gate is."""
    size, multiple = int(values.get("size", 0)), int(values.get("multiple", 0))
    return 0 < size * (tp or _USUAL_TP) < multiple
