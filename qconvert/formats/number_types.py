"""The small number types and their scales, in fp32 arithmetic that any device has."""

from dataclasses import dataclass

from qconvert.formats.lazy_torch import Tensor, torch


@dataclass(frozen=True)
class Minifloat:
    mantissa_bits: int
    smallest_normal: float
    largest: float


E2M1 = Minifloat(1, 1.0, 6.0)
E4M3 = Minifloat(3, 2.0**-6, 448.0)
E4M3_FNUZ = Minifloat(3, 2.0**-7, 224.0)  # the type reaches 240, but vLLM stops at 224
E5M2 = Minifloat(2, 2.0**-14, 57344.0)

INT8_LARGEST = 127.0
# Whole numbers, as the subnormal values of a wider type.
INT8_CODES, WHOLE_NUMBERS = Minifloat(8, 2.0**8, INT8_LARGEST), Minifloat(9, 2.0**9, 2.0**9)
SMALLEST_SCALE = 2.0**-126  # the least normal fp32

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


def to_e4m3(x: Tensor) -> Tensor:
    """Overwrites `x`. e4m3 has no infinity: some versions of torch turn an overflow into NaN."""
    return x.clamp_(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn)


def widen_e4m3(codes: Tensor) -> Tensor:
    """e4m3 as fp32. A table look-up, since torch's own cast is several times slower on a CPU."""
    every_code = torch.arange(256, device=codes.device).to(torch.uint8)
    table = every_code.view(torch.float8_e4m3fn).float()
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def divide(x: Tensor, divisor: float) -> Tensor:
    """A true division. Given a plain number, torch on a GPU multiplies by its reciprocal."""
    return x / x.new_tensor(divisor)


def weight_scale(amax: Tensor, largest_code: float) -> Tensor:
    """The multiplier that maps `amax` to `largest_code`; 1 where all is zero. Never 0."""
    return torch.where(amax > 0, divide(amax, largest_code).clamp(min=SMALLEST_SCALE), 1.0)
