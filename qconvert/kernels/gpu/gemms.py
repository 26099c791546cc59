"""The GEMM kernels: `y[M, N] = x[M, X_K] @ w[N, K].T`, with scales and bias in the epilogue.

Every matrix is row-major. `x` holds a quantizer's padded codes or, for the weight-only kinds,
the input itself; a scale that a kind does not have is None. K is a compile-time constant, since a
model has few widths and the compiler can then vectorise each as far as its alignment allows.
"""

import triton
import triton.language as tl

from qconvert.kernels.gpu.codes import (
    dequantize,
    halve_to_fnuz,
    split_nibbles,
    widen_e4m3,
    widen_mx,
    widen_nvfp4,
)

# Programs that run together walk down this many tiles of rows first, to share weights in L2.
_BAND = tl.constexpr(8)


@triton.jit
def tile_corner(
    M: tl.tensor, N: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    per_band = _BAND * tl.cdiv(N, TILE_N)
    band_top = tl.program_id(0) // per_band * _BAND
    place = tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, TILE_M) - band_top, _BAND)
    return (band_top + place % height) * TILE_M, place // height * TILE_N


@triton.jit
def _load_tile(
    matrix: tl.tensor,
    top: tl.tensor,
    row_count: tl.tensor,
    step: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Zero beyond the edges. Only the offset of the first row needs 64 bits."""
    rows = tl.arange(0, HEIGHT)[:, None]
    columns = step * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = top + rows < row_count
    if COLUMN_COUNT % WIDTH != 0:
        inside = inside & (columns < COLUMN_COUNT)
    first_row = matrix + top.to(tl.int64) * COLUMN_COUNT
    return tl.load(first_row + (rows * COLUMN_COUNT + columns), inside, other=0.0)


@triton.jit
def _dot_widened(x: tl.tensor, w: tl.tensor, sums: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """`sums + x @ w.T`, for weights that are exact in the operands' type."""
    if OPERAND == "fp32":
        sums = tl.dot(x.to(tl.float32), w.to(tl.float32).T, sums, input_precision="ieee")
    elif OPERAND == "fp16":
        sums = tl.dot(x, w.T, sums)
    else:
        narrow = w.to(tl.bfloat16).T
        if x.dtype == tl.bfloat16:
            sums = tl.dot(x, narrow, sums)
        else:
            # Three bf16 pieces hold all 24 bits, where tf32 would keep 11. Two hold fp16's.
            rest = x.to(tl.float32)
            for _ in tl.static_range(3 if x.dtype == tl.float32 else 2):
                piece = rest.to(tl.bfloat16)
                sums = tl.dot(piece, narrow, sums)
                rest -= piece.to(tl.float32)
    return sums


@triton.jit
def _dot_fp8(x: tl.tensor, w: tl.tensor, sums: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    if OPERAND == "e4m3":
        sums = tl.dot(x, w.T, sums)
    elif OPERAND == "e4m3fnuz":
        sums = tl.dot(x.to(tl.float8e4b8, bitcast=True), halve_to_fnuz(w).T, sums)
    elif x.dtype == tl.uint8:
        sums = _dot_widened(widen_e4m3(x), widen_e4m3(w), sums, OPERAND)
    else:
        sums = _dot_widened(x, widen_e4m3(w), sums, OPERAND)
    return sums


@triton.jit
def _load_line(
    vector: tl.tensor, start: tl.tensor, length: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    places = start + tl.arange(0, COUNT)
    return tl.load(vector + places, places < length, other=0.0).to(tl.float32)


@triton.jit
def _store(
    y: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    if bias is not None:
        values += _load_line(bias, left, N, values.shape[1])[None, :]
    rows = tl.arange(0, values.shape[0])[:, None]
    columns = left + tl.arange(0, values.shape[1])[None, :]
    places = y + top.to(tl.int64) * N + (rows * N + columns)
    tl.store(places, values.to(y.dtype.element_ty), (top + rows < M) & (columns < N))


@triton.jit(do_not_specialize=["M"])
def gemm_per_channel(
    x: tl.tensor,
    x_row_scales: tl.tensor,
    x_zero_points: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    OPERAND: tl.constexpr,
    SHORT_SUMS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """int8 or fp8 weights with a scale for each output."""
    top, left = tile_corner(M, N, TILE_M, TILE_N)
    sums = tl.zeros((TILE_M, TILE_N), tl.int32 if w.dtype.element_ty == tl.int8 else tl.float32)
    code_sums = tl.zeros((TILE_N,), tl.int32)
    for step in range((K + TILE_K - 1) // TILE_K):
        x_tile = _load_tile(x, top, M, step, X_K, TILE_M, TILE_K)
        w_tile = _load_tile(w, left, N, step, K, TILE_N, TILE_K)
        if OPERAND == "int8":
            sums = tl.dot(x_tile, w_tile.T, sums, out_dtype=tl.int32)
            if x_zero_points is not None:
                code_sums += tl.sum(w_tile.to(tl.int32), 1)
        elif SHORT_SUMS:
            # Add outside the tensor core. Triton would fold a plain `+` back into it.
            sums = tl.fma(_dot_fp8(x_tile, w_tile, tl.zeros_like(sums), OPERAND), 1.0, sums)
        else:
            sums = _dot_fp8(x_tile, w_tile, sums, OPERAND)
    if x_zero_points is not None:
        zero_points = _load_line(x_zero_points, top, M, TILE_M).to(tl.int64)
        sums = sums.to(tl.int64) - zero_points[:, None] * code_sums[None, :]
    values = sums.to(tl.float32)
    if OPERAND == "e4m3fnuz":
        values *= 4.0  # both sides were read at half their worth
    values *= _load_line(w_scales, left, N, TILE_N)[None, :]
    if x_row_scales is not None:
        # Rounded here, as `plain.linear` does: a plain `*` would be fused with adding the bias.
        values = tl.fma(values, _load_line(x_row_scales, top, M, TILE_M)[:, None], 0.0)
    _store(y, values, bias, top, left, M, N)


@triton.jit(do_not_specialize=["M"])
def gemm_blocks(
    x: tl.tensor,
    x_group_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    OPERAND: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """fp8 weights with a scale for each 128 x 128 block."""
    tl.static_assert(TILE_N <= 128 and TILE_K <= 128, "a tile must lie within one block")
    top, left = tile_corner(M, N, TILE_M, TILE_N)
    rows = top.to(tl.int64) + tl.arange(0, TILE_M)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range((K + TILE_K - 1) // TILE_K):
        x_tile = _load_tile(x, top, M, step, X_K, TILE_M, TILE_K)
        w_tile = _load_tile(w, left, N, step, K, TILE_N, TILE_K)
        group = step * TILE_K // 128
        scale = tl.load(w_scales + left // 128 * ((K + 127) // 128) + group)
        if x_group_scales is not None:
            places = x_group_scales + rows * (X_K // 128) + group
            scale = (scale * tl.load(places, rows < M, other=0.0))[:, None]
        sums = tl.fma(_dot_fp8(x_tile, w_tile, tl.zeros_like(sums), OPERAND), scale, sums)
    if OPERAND == "e4m3fnuz":
        sums *= 4.0  # both sides were read at half their worth
    _store(y, sums, bias, top, left, M, N)


@triton.jit(do_not_specialize=["M"])
def gemm_nvfp4(
    x: tl.tensor,
    x_group_scales: tl.tensor,
    x_row_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_global_scale: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    OPERAND: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """e2m1 weights, two to a byte, with an e4m3 scale for each 16."""
    top, left = tile_corner(M, N, TILE_M, TILE_N)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range((K + TILE_K - 1) // TILE_K):
        w_tile = _load_tile(w, left, N, step, K // 2, TILE_N, TILE_K // 2)
        w_scale = _load_tile(w_scales, left, N, step, K // 16, TILE_N, TILE_K // 16)
        if x_group_scales is None:
            x_tile = _load_tile(x, top, M, step, X_K, TILE_M, TILE_K)
        else:
            x_tile = _load_tile(x, top, M, step, X_K // 2, TILE_M, TILE_K // 2)
            x_scale = _load_tile(x_group_scales, top, M, step, X_K // 16, TILE_M, TILE_K // 16)
        if OPERAND == "nvfp4":  # the one statement that only Blackwell can execute
            sums = tl.dot_scaled(x_tile, x_scale, "e2m1", w_tile.T, w_scale, "e2m1", sums)
        else:
            if x_group_scales is not None:
                x_tile = widen_nvfp4(x_tile, x_scale)
            sums = _dot_widened(x_tile, widen_nvfp4(w_tile, w_scale), sums, OPERAND)
    alpha = tl.div_rn(1.0, tl.load(w_global_scale))
    if x_row_scales is not None:
        alpha = (alpha * _load_line(x_row_scales, top, M, TILE_M))[:, None]
    _store(y, sums * alpha, bias, top, left, M, N)


@triton.jit(do_not_specialize=["M"])
def gemm_mx(
    x: tl.tensor,
    x_group_scales: tl.tensor,
    x_row_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    OPERAND: tl.constexpr,
    X_ELEMENT: tl.constexpr,
    W_ELEMENT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """e4m3 weights, or e2m1 ones two to a byte, with an e8m0 scale for each 32."""
    X_PER_BYTE: tl.constexpr = 2 if X_ELEMENT == "e2m1" else 1
    W_PER_BYTE: tl.constexpr = 2 if W_ELEMENT == "e2m1" else 1
    top, left = tile_corner(M, N, TILE_M, TILE_N)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range((K + TILE_K - 1) // TILE_K):
        w_tile = _load_tile(w, left, N, step, K // W_PER_BYTE, TILE_N, TILE_K // W_PER_BYTE)
        w_scale = _load_tile(w_scales, left, N, step, K // 32, TILE_N, TILE_K // 32)
        x_tile = _load_tile(x, top, M, step, X_K // X_PER_BYTE, TILE_M, TILE_K // X_PER_BYTE)
        if x_group_scales is not None:
            x_scale = _load_tile(x_group_scales, top, M, step, X_K // 32, TILE_M, TILE_K // 32)
        if OPERAND == "mx":
            sums = tl.dot_scaled(x_tile, x_scale, X_ELEMENT, w_tile.T, w_scale, W_ELEMENT, sums)
        else:
            if x_group_scales is not None:
                x_tile = widen_mx(x_tile, x_scale, X_ELEMENT)
                if OPERAND == "bf16":
                    x_tile = x_tile.to(tl.bfloat16)
            sums = _dot_widened(x_tile, widen_mx(w_tile, w_scale, W_ELEMENT), sums, OPERAND)
    if x_row_scales is not None:
        sums *= _load_line(x_row_scales, top, M, TILE_M)[:, None]
    _store(y, sums, bias, top, left, M, N)


@triton.jit(do_not_specialize=["M"])
def gemm_integers(
    x: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_zero_points: tl.tensor,
    w_group_index: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    X_K: tl.constexpr,
    OPERAND: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Integer weights, dequantized in the input's type. Each `RUN` columns are in one group."""
    RUNS: tl.constexpr = TILE_K // RUN
    top, left = tile_corner(M, N, TILE_M, TILE_N)
    rows = tl.arange(0, TILE_N)[:, None]
    first_group = left.to(tl.int64) * GROUPS
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range((K + TILE_K - 1) // TILE_K):
        x_tile = _load_tile(x, top, M, step, X_K, TILE_M, TILE_K)
        codes = _load_tile(w, left, N, step, K // PER_BYTE, TILE_N, TILE_K // PER_BYTE)
        if PER_BYTE == 2:
            even, odd = split_nibbles(codes)
            codes = tl.join(even, odd)
        values = codes.to(tl.float32).reshape(TILE_N, RUNS, RUN)

        starts = step * TILE_K + tl.arange(0, RUNS) * RUN
        if w_group_index is None:
            groups = starts // (K // GROUPS)
        else:
            groups = tl.load(w_group_index + starts, starts < K, other=0).to(tl.int32)
        places = rows * GROUPS + groups[None, :]
        inside = (left + rows < N) & ((groups >= 0) & (groups < GROUPS))[None, :]
        scales = tl.load(w_scales + first_group + places, inside, other=0.0)
        if w_zero_points is not None:
            values -= tl.load(w_zero_points + first_group + places, inside, other=0.0)[:, :, None]
        values = values.reshape(TILE_N, TILE_K)
        if K % TILE_K != 0:  # out there a zero point alone might overflow
            values = tl.where((step * TILE_K + tl.arange(0, TILE_K) < K)[None, :], values, 0.0)
        w_tile = dequantize(values.reshape(TILE_N, RUNS, RUN), scales[:, :, None], x_tile.dtype)
        sums = _dot_widened(x_tile, w_tile.reshape(TILE_N, TILE_K), sums, OPERAND)
    _store(y, sums, bias, top, left, M, N)
