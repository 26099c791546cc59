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
        # The clamp also keeps the compiler from fusing the product with the sum below.
        scaled = tl.minimum(tl.maximum(scaled, -128.0), _INT8_LARGEST)
        # Adding 1.5 x 2^23 rounds to even, and leaves the integer in the low bits.
        rounded = (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(codes + row * PADDED_K + columns, rounded, columns < PADDED_K)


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
    finite = tl.max(largest, 0) < 0x7F800000
    tl.store(row_scales + row, tl.where(finite, reciprocal, float("nan")))
