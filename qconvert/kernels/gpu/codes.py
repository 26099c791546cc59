"""Between floats and codes, by bit arithmetic that every GPU has."""

import triton
import triton.language as tl

from qconvert.formats.number_types import E2M1, E4M3

E4M3_LARGEST = tl.constexpr(E4M3.largest)
E2M1_LARGEST = tl.constexpr(E2M1.largest)
_E4M3_NORMAL = tl.constexpr(E4M3.smallest_normal)
_E2M1_NORMAL = tl.constexpr(E2M1.smallest_normal)


@triton.jit
def _encode(
    x: tl.tensor,
    MANTISSA_BITS: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    LARGEST: tl.constexpr,
    SIGN: tl.constexpr,
) -> tl.tensor:
    """The nearest code: ties go to even, large values saturate, and zero has no sign."""
    size = tl.abs(x)
    size = tl.where(size < LARGEST, size, LARGEST)
    binade = tl.maximum(size, SMALLEST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
    # Added to a number whose last bit is worth one step, `size` becomes a count of steps.
    shifter = binade + ((23 - MANTISSA_BITS) << 23)
    steps = (size + shifter.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - shifter
    first_binade = tl.full(x.shape, SMALLEST_NORMAL, tl.float32).to(tl.int32, bitcast=True)
    code = steps + ((binade - first_binade) >> (23 - MANTISSA_BITS))
    return tl.where((x < 0) & (code != 0), code | SIGN, code).to(tl.uint8)


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """Never 0x80, so the bytes are also the e4m3fnuz codes of `x / 2`."""
    return _encode(x, 3, _E4M3_NORMAL, E4M3_LARGEST, 0x80)


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    return _encode(x, 1, _E2M1_NORMAL, E2M1_LARGEST, 0x8)


@triton.jit
def widen_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes as fp16: moved into its fields, subnormals included, they are 2^8 too small."""
    bits = codes.to(tl.uint16)
    size = bits & 0x7F
    fields = tl.where(size == 0x7F, 0x7E00, size << 7) | ((bits & 0x80) << 8)
    return fields.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def halve_to_fnuz(codes: tl.tensor) -> tl.tensor:
    """e4m3fn bytes as e4m3fnuz, where they are worth half, 0x80 is NaN and 0x7F a number."""
    size = codes & 0x7F
    remapped = tl.where(size == 0x7F, 0x80, tl.where(size == 0, size, codes))
    return remapped.to(tl.float8e4b8, bitcast=True)


@triton.jit
def widen_e2m1(nibbles: tl.tensor) -> tl.tensor:
    bits = nibbles.to(tl.uint16)
    fields = ((bits & 0x7) << 9) | ((bits & 0x8) << 12)
    return fields.to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def widen_nvfp4(packed: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Each value times its group's e4m3 scale, as fp16. The product has six bits: it is exact."""
    rows: tl.constexpr = packed.shape[0]
    groups: tl.constexpr = scales.shape[1]
    values = widen_e2m1(tl.join(packed & 0xF, packed >> 4).reshape(rows, groups, 16))
    return (values * widen_e4m3(scales)[:, :, None]).reshape(rows, groups * 16)


@triton.jit
def widen_mx(codes: tl.tensor, scales: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Each value times its group's e8m0 scale, as fp32. bf16 would hold it too, but not fp16."""
    rows: tl.constexpr = codes.shape[0]
    groups: tl.constexpr = scales.shape[1]
    if ELEMENT == "e2m1":
        values = widen_e2m1(tl.join(codes & 0xF, codes >> 4).reshape(rows, groups, 32))
    else:
        values = widen_e4m3(codes.reshape(rows, groups, 32))
    bits = tl.where(scales == 0xFF, 0x7FC00000, tl.maximum(scales.to(tl.int32) << 23, 1 << 22))
    powers = bits.to(tl.float32, bitcast=True)
    return (values.to(tl.float32) * powers[:, :, None]).reshape(rows, groups * 32)


@triton.jit
def split_nibbles(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two signed integers in each int8."""
    wide = pairs.to(tl.int32)
    return ((wide & 0xF) ^ 8) - 8, wide >> 4


@triton.jit
def dequantize(codes: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `dtype` multiplies them. The product of fp32 `codes` and a 16-bit scale is exact."""
    return (codes * scales.to(dtype).to(tl.float32)).to(dtype)
