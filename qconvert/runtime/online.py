"""16-bit weights as a server rounds them while it loads them."""

from collections.abc import Callable, Sequence
from functools import cache

from torch import Tensor

from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight, encode, encode_tensor, largest_magnitude

# Takes a module, its scheme, and the modules of the matrix that it is served in.
Rounding = Callable[[str, Scheme, Sequence[str]], QuantizedWeight]


def online_rounding(read_weight: Callable[[str], Tensor]) -> Rounding:
    """A fused matrix is rounded once, under one scale, unlike one whose parts were stored."""

    @cache
    def largest(module: str) -> float:
        return largest_magnitude(read_weight(module))

    def rounding(module: str, scheme: Scheme, fused: Sequence[str]) -> QuantizedWeight:
        if not scheme.per_tensor:
            return encode(scheme, read_weight(module))
        scale = max(map(largest, fused)) / scheme.format.largest_code or 1.0
        return encode_tensor(scheme.format, read_weight(module), scale)

    return rounding
