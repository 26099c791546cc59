"""Rounding to the small float types, in fp32 arithmetic that any device has."""

from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import Minifloat

_EXPONENT_BITS = 0x7F800000
_FP32_MANTISSA_BITS = 23


def round_to(x: Tensor, kind: Minifloat) -> Tensor:
    """The nearest value of `kind` for fp32 `x`, as fp32: ties go to even, large values saturate."""
    x = x.clamp(-kind.largest, kind.largest)
    binade = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    # Adding a number whose last bit is worth one step makes the hardware do the rounding.
    shifter = binade.clamp_(min=kind.smallest_normal)
    shifter *= 1.5 * 2.0 ** (_FP32_MANTISSA_BITS - kind.mantissa_bits)
    return x.add_(shifter).sub_(shifter)


def widen_e4m3(codes: Tensor) -> Tensor:
    """e4m3 as fp32. A table look-up, since torch's own cast is several times slower on a CPU."""
    every_code = torch.arange(256, device=codes.device).to(torch.uint8)
    table = every_code.view(torch.float8_e4m3fn).float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)
