"""Kernels that round activations as `formats` does, bit for bit. One program takes one row.

Rows of codes are `PADDED_K` long and end in zeros, so the GEMM's loads are aligned for any K.
A NaN or an infinity reaches the output through the row's scale.
"""

import triton
import triton.language as tl

from qconvert.formats.number_types import INT8_LARGEST
from qconvert.kernels.gpu.codes import (
    E2M1_LARGEST,
    E4M3_LARGEST,
    encode_e2m1,
    encode_e4m3,
    widen_e4m3,
)

_INT8_LARGEST = tl.constexpr(INT8_LARGEST)


@triton.jit
def _load(row: tl.tensor, columns: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, columns < K, other=0.0).to(tl.float32)


@triton.jit
def _size_bits(x: tl.tensor) -> tl.tensor:
    """|x| as an integer. Its maximum keeps a NaN, which that of floats would skip."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _amax(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(_size_bits(x), AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _row_amax(row: tl.tensor, K: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    largest = tl.zeros((STEP,), tl.int32)
    for start in range(0, K, STEP):
        largest = tl.maximum(largest, _size_bits(_load(row, start + tl.arange(0, STEP), K)))
    return tl.max(largest, 0).to(tl.float32, bitcast=True)


@triton.jit
def _at_least(x: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """Keeps a NaN."""
    return tl.where(x < FLOOR, FLOOR, x)


@triton.jit
def _if_finite(size_bits: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """NaN where saturation would hide a fault."""
    return tl.where(tl.max(size_bits, 0) < 0x7F800000, scale, float("nan"))


@triton.jit
def _round(x: tl.tensor) -> tl.tensor:
    """To even, as adding 2^23 does. Larger values are whole already."""
    shifter = tl.where(x < 0, -8388608.0, 8388608.0)
    return tl.where(tl.abs(x) < 8388608.0, x + shifter - shifter, x)


@triton.jit
def _encode_int8(x: tl.tensor) -> tl.tensor:
    # The clamp also keeps the compiler from fusing a product with the sum below.
    clamped = tl.minimum(tl.maximum(x, -128.0), _INT8_LARGEST)
    # Adding 1.5 x 2^23 rounds to even, and leaves the integer in the low bits.
    return (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def quantize_int8(
    x: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    amax = _row_amax(x + row * K, K, STEP)
    tl.store(row_scales + row, tl.div_rn(amax, _INT8_LARGEST))
    multiplier = tl.where(amax > 0, tl.div_rn(_INT8_LARGEST, amax), 0.0)
    for start in range(0, PADDED_K, STEP):
        columns = start + tl.arange(0, STEP)
        scaled = _load(x + row * K, columns, K) * multiplier
        tl.store(codes + row * PADDED_K + columns, _encode_int8(scaled), columns < PADDED_K)


@triton.jit
def quantize_static(
    x: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    zero_points: tl.tensor,
    given: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """To int8 or e4m3, under the scale that is `given`. If there is a zero point, it follows."""
    row = tl.program_id(0).to(tl.int64)
    scale, zero_point = tl.load(given), 0.0
    if zero_points is not None:
        zero_point = tl.load(given + 1)
        tl.store(zero_points + row, zero_point)
    _store_codes(x, codes, row_scales, row, scale, zero_point, K, PADDED_K, STEP)


@triton.jit
def quantize_asymmetric(
    x: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    zero_points: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.load(x + row * K).to(tl.float32)
    lows = tl.zeros((STEP,), tl.float32) + first
    highs = lows
    for start in range(0, K, STEP):
        columns = start + tl.arange(0, STEP)
        values = tl.where(columns < K, _load(x + row * K, columns, K), first)
        lows, highs = tl.minimum(lows, values), tl.maximum(highs, values)
    low, high = tl.min(lows, 0), tl.max(highs, 0)
    is_flat = low == high
    low = tl.where(is_flat, tl.minimum(low, 0.0), low)
    high = tl.where(is_flat, tl.maximum(high, 0.0), high)
    scale = tl.div_rn(high - low, 255.0)
    scale = tl.where(scale == 0, 1.0, scale)
    zero_point = _round(-128.0 - tl.div_rn(low, scale))
    tl.store(zero_points + row, zero_point)
    _store_codes(x, codes, row_scales, row, scale, zero_point, K, PADDED_K, STEP)


@triton.jit
def _store_codes(
    x: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    row: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    largest = tl.zeros((STEP,), tl.int32)
    for start in range(0, PADDED_K, STEP):
        columns = start + tl.arange(0, STEP)
        values = _load(x + row * K, columns, K)
        largest = tl.maximum(largest, _size_bits(values))
        if codes.dtype.element_ty == tl.int8:
            shifted = _round(tl.div_rn(values, scale)) + zero_point
            rounded = _encode_int8(tl.where(columns < K, shifted, 0.0))
        else:
            rounded = encode_e4m3(values * tl.div_rn(1.0, scale))
        tl.store(codes + row * PADDED_K + columns, rounded, columns < PADDED_K)
    tl.store(row_scales + row, _if_finite(largest, scale))


@triton.jit
def quantize_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    row_scales: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    amax = _row_amax(x + row * K, K, STEP)
    scale = _at_least(tl.div_rn(amax, E4M3_LARGEST), 1 / (E4M3_LARGEST * 512))
    tl.store(row_scales + row, scale)
    multiplier = tl.div_rn(1.0, scale)
    for start in range(0, PADDED_K, STEP):
        columns = start + tl.arange(0, STEP)
        rounded = encode_e4m3(_load(x + row * K, columns, K) * multiplier)
        tl.store(codes + row * PADDED_K + columns, rounded, columns < PADDED_K)


@triton.jit
def quantize_fp8_groups(
    x: tl.tensor,
    codes: tl.tensor,
    group_scales: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    for start in range(0, PADDED_K // 128, STEP // 128):
        groups = start + tl.arange(0, STEP // 128)
        columns = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
        values = _load(x + row * K, columns, K)
        scales = tl.div_rn(_at_least(_amax(values, 1), 1e-10), E4M3_LARGEST)
        tl.store(group_scales + row * (PADDED_K // 128) + groups, scales, groups < PADDED_K // 128)
        rounded = encode_e4m3(tl.div_rn(values, scales[:, None]))
        tl.store(codes + row * PADDED_K + columns, rounded, columns < PADDED_K)


@triton.jit
def quantize_nvfp4(
    x: tl.tensor,
    codes: tl.tensor,
    group_scales: tl.tensor,
    row_scales: tl.tensor,
    global_scale: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A row's scale is 1 / `global_scale`, or NaN where saturation would hide a fault."""
    row = tl.program_id(0).to(tl.int64)
    divisor = tl.load(global_scale)
    reciprocal = tl.div_rn(1.0, divisor)
    largest = tl.zeros((STEP // 16,), tl.int32)
    for start in range(0, PADDED_K // 16, STEP // 16):
        groups = start + tl.arange(0, STEP // 16)
        inside = groups < PADDED_K // 16
        values = _load(x + row * K, groups[:, None] * 16 + tl.arange(0, 16)[None, :], K)
        amax = _amax(values, 1)
        largest = tl.maximum(largest, _size_bits(amax))
        scale_codes = encode_e4m3(divisor * (amax * (1 / E2M1_LARGEST)))
        tl.store(group_scales + row * (PADDED_K // 16) + groups, scale_codes, inside)

        scales = widen_e4m3(scale_codes).to(tl.float32)
        multipliers = tl.where(scales == 0, 0.0, tl.div_rn(1.0, scales * reciprocal))
        even, odd = encode_e2m1(values * multipliers[:, None]).reshape(STEP // 16, 8, 2).split()
        pairs = groups[:, None] * 8 + tl.arange(0, 8)[None, :]
        tl.store(codes + row * (PADDED_K // 2) + pairs, even | (odd << 4), inside[:, None])
    tl.store(row_scales + row, _if_finite(largest, reciprocal))


@triton.jit
def quantize_mx(
    x: tl.tensor,
    codes: tl.tensor,
    group_scales: tl.tensor,
    row_scales: tl.tensor,
    ELEMENT: tl.constexpr,
    CARRY: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A row's scale is 1, or NaN. `formats.mx` tells what `CARRY` does."""
    LARGEST_EXPONENT: tl.constexpr = 2 if ELEMENT == "e2m1" else 8
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((STEP // 32,), tl.int32)
    for start in range(0, PADDED_K // 32, STEP // 32):
        groups = start + tl.arange(0, STEP // 32)
        inside = groups < PADDED_K // 32
        columns = groups[:, None] * 32 + tl.arange(0, 32)[None, :]
        values = _load(x + row * K, columns, K)
        amax = tl.max(_size_bits(values), 1)
        largest = tl.maximum(largest, amax)
        exponents = tl.maximum(((amax + CARRY) >> 23) - LARGEST_EXPONENT, 1)
        tl.store(group_scales + row * (PADDED_K // 32) + groups, exponents.to(tl.uint8), inside)

        scaled = values * ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]
        if ELEMENT == "e2m1":
            even, odd = encode_e2m1(scaled).reshape(STEP // 32, 16, 2).split()
            pairs = groups[:, None] * 16 + tl.arange(0, 16)[None, :]
            tl.store(codes + row * (PADDED_K // 2) + pairs, even | (odd << 4), inside[:, None])
        else:
            tl.store(codes + row * PADDED_K + columns, encode_e4m3(scaled), inside[:, None])
    tl.store(row_scales + row, _if_finite(largest, 1.0))
