"""The GEMM of sm75, whose matrix instructions `tl.dot` does not emit: here they are inline PTX.

Such an instruction gathers its operands from the 32 lanes of a warp, so it matters which lane
holds which element. Every tensor here has one dimension and one element for each thread, which
leaves Triton a single layout: element `i` in thread `i`. Do not reshape or add a dimension.

A warp computes 16 x 8 outputs. Lane `4 * g + t` supplies the `t`-th 32-bit word of a step from
rows `g` and `g + 8` of `x` and from row `g` of `w`, and receives columns `2 * t` and `2 * t + 1`
of the same two rows of `y`.
"""

import triton
import triton.language as tl

from qconvert.kernels.gpu.codes import dequantize, split_nibbles, widen_e2m1, widen_e4m3
from qconvert.kernels.gpu.gemms import tile_corner

_MMA_INT8 = tl.constexpr(
    "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$0, $1}, {$2}, {$3}, {$4, $5};"
)
_MMA_FP16 = tl.constexpr(
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
    " {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
)


@triton.jit
def _mma_int8(
    x: tl.tensor, w: tl.tensor, even: tl.tensor, odd: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Eight rows only, where the fp16 instruction takes sixteen."""
    even, odd = tl.inline_asm_elementwise(
        _MMA_INT8, "=r,=r,r,r,r,r", [x, w, even, odd], (tl.int32, tl.int32), is_pure=False, pack=1
    )
    return even, odd


@triton.jit
def _load(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = (row < row_count) & (column < WIDTH)
    return tl.load(matrix + row * WIDTH + column, inside, other=0)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    unsigned: tl.constexpr = tl.uint8 if values.dtype == tl.int8 else tl.uint16
    return values.to(unsigned, bitcast=True).to(tl.int32)


@triton.jit
def _load_word(
    matrix: tl.tensor,
    row: tl.tensor,
    word: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    PER_WORD: tl.constexpr,
) -> tl.tensor:
    """A matrix whose rows are aligned arrives as int32; any other is packed here."""
    if matrix.dtype.element_ty == tl.int32:
        packed = _load(matrix, row, word, row_count, WIDTH // PER_WORD)
    else:
        packed = tl.zeros_like(word)
        for place in tl.static_range(PER_WORD):
            value = _load(matrix, row, word * PER_WORD + place, row_count, WIDTH)
            packed |= _bits(value) << (32 // PER_WORD * place)
    return packed


@triton.jit
def _widened_word(
    w: tl.tensor,
    w_scales: tl.tensor,
    row: tl.tensor,
    word: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    STORAGE: tl.constexpr,
) -> tl.tensor:
    """Two neighbouring weights as fp16."""
    if STORAGE == "nvfp4":
        packed = _load(w, row, word, N, K // 2)
        scale = widen_e4m3(_load(w_scales, row, word // 8, N, K // 16))
        low, high = widen_e2m1(packed & 0xF) * scale, widen_e2m1(packed >> 4) * scale
    else:
        low = widen_e4m3(_load(w, row, 2 * word, N, K))
        high = widen_e4m3(_load(w, row, 2 * word + 1, N, K))
    return _bits(low) | (_bits(high) << 16)


@triton.jit
def _integer_word(
    w: tl.tensor,
    w_scales: tl.tensor,
    w_zero_points: tl.tensor,
    w_group_index: tl.tensor,
    row: tl.tensor,
    word: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Two neighbouring integers, dequantized to fp16."""
    if PER_BYTE == 2:
        even, odd = split_nibbles(_load(w, row, word, N, K // 2))
    else:
        even, odd = _load(w, row, 2 * word, N, K), _load(w, row, 2 * word + 1, N, K)
    packed = tl.zeros_like(word)
    for place in tl.static_range(2):
        column = 2 * word + place
        if w_group_index is None:
            group = column // (K // GROUPS)
        else:
            group = tl.load(w_group_index + column, column < K, other=GROUPS).to(tl.int32)
            group = tl.where(group < 0, GROUPS, group)
        values = (odd if place else even).to(tl.float32)
        if w_zero_points is not None:
            values -= _load(w_zero_points, row, group, N, GROUPS)
        values = dequantize(values, _load(w_scales, row, group, N, GROUPS), tl.float16)
        packed |= _bits(values) << (16 * place)
    return packed


@triton.jit(do_not_specialize=["M"])
def gemm_turing(
    x: tl.tensor,
    x_row_scales: tl.tensor,
    x_zero_points: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_global_scale: tl.tensor,
    w_zero_points: tl.tensor,
    w_group_index: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    OPERAND: tl.constexpr,
    STORAGE: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """int8 codes by int8 weights, or fp16 input by other weights that fp16 holds."""
    tl.static_assert(TILE_N <= 128 and TILE_K <= 128, "a tile must lie within one block")
    PER_WORD: tl.constexpr = 4 if OPERAND == "int8" else 2
    WORDS: tl.constexpr = TILE_K // PER_WORD
    top, left = tile_corner(M, N, TILE_M, TILE_N)
    thread = tl.arange(0, TILE_M * TILE_N // 4)
    warp, g, t = thread // 32, thread % 32 // 4, thread % 4
    x_row = top.to(tl.int64) + warp % (TILE_M // 16) * 16 + g
    first_column = left.to(tl.int64) + warp // (TILE_M // 16) * 8
    w_row = first_column + g

    zero = tl.zeros(thread.shape, tl.int32 if OPERAND == "int8" else tl.float32)
    sum0, sum1, sum2, sum3 = zero, zero, zero, zero
    even_codes, odd_codes = zero, zero
    for step in range((K + TILE_K - 1) // TILE_K):
        c0, c1, c2, c3 = zero, zero, zero, zero
        for first_word in range(0, WORDS, 4):
            word = step * WORDS + first_word + t
            upper = _load_word(x, x_row, word, M, X_K, PER_WORD)
            lower = _load_word(x, x_row + 8, word, M, X_K, PER_WORD)
            if OPERAND == "int8":
                weights = _load_word(w, w_row, word, N, K, PER_WORD)
                c0, c1 = _mma_int8(upper, weights, c0, c1)
                c2, c3 = _mma_int8(lower, weights, c2, c3)
                if x_zero_points is not None:  # an input of ones sums the weights' codes
                    ones = zero + 0x01010101
                    even_codes, odd_codes = _mma_int8(ones, weights, even_codes, odd_codes)
            else:
                if STORAGE == "packed-int":
                    weights = _integer_word(
                        w,
                        w_scales,
                        w_zero_points,
                        w_group_index,
                        w_row,
                        word,
                        N,
                        K,
                        PER_BYTE,
                        GROUPS,
                    )
                else:
                    weights = _widened_word(w, w_scales, w_row, word, N, K, STORAGE)
                c0, c1, c2, c3 = tl.inline_asm_elementwise(
                    _MMA_FP16,
                    "=f,=f,=f,=f,r,r,r,f,f,f,f",
                    [upper, lower, weights, c0, c1, c2, c3],
                    (tl.float32, tl.float32, tl.float32, tl.float32),
                    is_pure=False,
                    pack=1,
                )
        if STORAGE == "fp8-block":
            scale = tl.load(w_scales + left // 128 * ((K + 127) // 128) + step * TILE_K // 128)
            c0, c1, c2, c3 = c0 * scale, c1 * scale, c2 * scale, c3 * scale
        sum0, sum1, sum2, sum3 = sum0 + c0, sum1 + c1, sum2 + c2, sum3 + c3

    sums = (sum0, sum1, sum2, sum3)
    for place in tl.static_range(4):
        row, column = x_row + place // 2 * 8, first_column + 2 * t + place % 2
        total = sums[place]
        if x_zero_points is not None:
            zero_point = tl.load(x_zero_points + row, row < M, other=0.0).to(tl.int64)
            total = total.to(tl.int64) - zero_point * (odd_codes if place % 2 else even_codes)
        values = total.to(tl.float32)
        if STORAGE == "nvfp4":
            values *= tl.div_rn(1.0, tl.load(w_global_scale))
        elif STORAGE == "int8" or STORAGE == "fp8":
            values *= tl.load(w_scales + column, column < N).to(tl.float32)
        if x_row_scales is not None:
            # Rounded here, as `plain.linear` does: a plain `*` would be fused with adding the bias.
            values = tl.fma(values, tl.load(x_row_scales + row, row < M), 0.0)
        if bias is not None:
            values += tl.load(bias + column, column < N).to(tl.float32)
        tl.store(y + row * N + column, values.to(y.dtype.element_ty), (row < M) & (column < N))
