"""A model's floats as fp32 vectors: read, rounded and written. bf16 is held as 16-bit integers."""

from qconvert.formats.number_types import Minifloat
from qconvert.kernels.simd.vectors import F16, F32, I16, I32, LANES, Pointer, Value

MAGNITUDE_BITS = 0x7FFFFFFF
EXPONENT_BITS = 0x7F800000
_BF16_NAN = 0x7FC0


def load_floats(source: Pointer, available: Value | None) -> Value:
    stored = source.load(LANES, available)
    return (stored.to(I32) << 16).view(F32) if source.element == I16 else stored.to(F32)


def store_floats(target: Pointer, values: Value, available: Value | None) -> None:
    if target.element != I16:
        target.store(values.to(target.element), available)
        return
    bits = values.view(I32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    is_number = values.compare("==", values)
    target.store(nearest_even.where(is_number, _BF16_NAN).to(I16), available)


def held_as(dtype: str, values: Value) -> Value:
    """fp32 values rounded to a type of torch's. In bf16, those beyond 2^111 become NaN."""
    if dtype == "bfloat16":  # beside itself times 2^16, a value keeps eight bits
        up, down = (
            values.code.constant(F32, x).repeat(values.lanes) for x in (2.0**16, -(2.0**16))
        )
        return values.times_plus(down, values.times_plus(up, values))
    return values.to(F16).to(F32) if dtype == "float16" else values


def largest_lane(values: Value) -> Value:
    while values.lanes > 1:
        values = Value.at_least(*values.halves())
    return values


def round_to(x: Value, kind: Minifloat) -> Value:
    x = x.at_least(-kind.largest).at_most(kind.largest)
    binade = (x.view(I32) & EXPONENT_BITS).view(F32).at_least(kind.smallest_normal)
    shifter = binade * (1.5 * 2.0 ** (23 - kind.mantissa_bits))
    return x + shifter - shifter
