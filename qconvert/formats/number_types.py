"""The limits of the small number types, and of their scales. Imports no torch."""

from dataclasses import dataclass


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
SMALLEST_SCALE = 2.0**-126  # the least normal fp32
