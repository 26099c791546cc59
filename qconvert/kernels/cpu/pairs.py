"""The product for many rows on a CPU that multiplies pairs of bf16 values and sums them in fp32.

Codes are exact in bf16, also under scales of one byte, and so are integers dequantized for bf16
inputs. torch's bf16 product would round the sums before they are scaled. Here a vector runs along
the input's rows, so weights need no transposing.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.int8 import EXACT_TERMS, HIGHEST_INPUT, LOWEST_INPUT
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.cpu.inputs import RoundedInput
from qconvert.kernels.cpu.outputs import Output
from qconvert.kernels.cpu.panels import rounded_input
from qconvert.kernels.cpu.weights import StoredWeight, stored_operands
from qconvert.kernels.simd.jit import Kernel, has_fast_bf16_pairs, threads_for
from qconvert.kernels.simd.vectors import F32, F64, I16, I32, LANES, Code, Pointer, Value, Variable

# 2 x 12 sums and their operands fit AVX-512's 32 registers.
_INPUT_ROWS, _WEIGHT_ROWS = 2 * LANES, 12
# A thread's decoded strip and its totals stay in its L2 cache.
_STRIP, _MOST_ROWS = 8 * _WEIGHT_ROWS, 512
_LEAST_ROWS, _LEAST_PRODUCTS = 24, 1 << 26  # below these, `direct` is faster
_DECODED_STRIDE = EXACT_TERMS + 2 * LANES


def suits(gemm: Gemm, x: Tensor, weight: QuantizedWeight, m: int) -> bool:
    n, k = weight.shape
    is_large = m >= _LEAST_ROWS and m * n * k >= _LEAST_PRODUCTS
    return is_large and has_fast_bf16_pairs() and _is_exact(gemm, x.dtype, weight)


def _is_exact(gemm: Gemm, dtype: torch.dtype, weight: QuantizedWeight) -> bool:
    if weight.format.block and weight.format.scale_dtype == "F32":  # those are in the values
        return False
    if is_weight_only(gemm):
        return dtype == torch.bfloat16
    if (how := weight.inputs) is None:
        return True
    # A code less its zero point must have at most eight bits. A token's zero point is unbounded.
    return how.scale is not None and LOWEST_INPUT <= how.zero_point <= HIGHEST_INPUT


def linear_into(
    y: Tensor, gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None
) -> None:
    (n, k), m = weight.shape, x.numel() // x.shape[-1]
    threads = threads_for((m + n) * k)
    decoded = x.new_empty(threads * _STRIP * _DECODED_STRIDE, dtype=torch.bfloat16)
    totals = x.new_empty(threads * _STRIP * _MOST_ROWS, dtype=torch.float64)
    stored = stored_operands(weight, x.dtype)
    pieces = x.reshape(m, k).split(_MOST_ROWS), y.view(m, n).split(_MOST_ROWS)
    for x_piece, y_piece in zip(*pieces, strict=True):
        rounded = rounded_input(gemm, x_piece, weight)
        inputs = rounded, rounded.stride(0), _interleaved(rounded[:, :k])
        work = len(rounded), n, decoded, totals
        _multiply(bias, *inputs, y_piece, *work, *stored, threads=threads)


def _interleaved(values: Tensor) -> Tensor:
    """`[tiles, pairs of columns, rows of a tile]`. Each pair travels as one fp32."""
    rows, columns = values.shape
    pairs = pad(values.bfloat16(), (0, columns % 2, 0, -rows % _INPUT_ROWS)).view(torch.float32)
    return pairs.unflatten(0, (-1, _INPUT_ROWS)).mT.contiguous()


@Kernel
def _multiply(
    code: Code,
    bias: Pointer | None,
    rounded: Pointer,
    stride: Value,
    x: Pointer,
    y: Pointer,
    m: Value,
    n: Value,
    all_decoded: Pointer,
    all_totals: Pointer,
    *stored: Any,
) -> None:
    weight = StoredWeight(*stored)
    k, output = weight.columns, Output(weight.storage, weight.scale, bias, y, n)
    thread, tiled = code.thread_index(), (m + _INPUT_ROWS - 1) & -_INPUT_ROWS
    decoded = all_decoded + thread * (_STRIP * _DECODED_STRIDE)
    totals = all_totals + thread * (_STRIP * _MOST_ROWS)  # [tiles, strip, rows of a tile]
    gathered = code.stack(F64, _STRIP)
    for left in code.shared_range(n, batch=1, step=_STRIP):
        for at in code.range(0, tiled * _STRIP, LANES):
            (totals + at).store(code.constant(F64, 0.0).repeat(LANES))
        for start in code.range(0, k, EXACT_TERMS):
            length = (k - start).at_most(EXACT_TERMS)
            for row in code.range(0, _STRIP):
                # Past the last row, that row is read again and its sums are not used.
                for at, (values,) in weight.vectors([(left + row).at_most(n - 1)], start, length):
                    (decoded + row * _DECODED_STRIDE + at).store((values.view(I32) >> 16).to(I16))
            for top in code.range(0, tiled, _INPUT_ROWS):
                tile = x + top * ((k + 1) // 2) + start // 2 * _INPUT_ROWS
                for row in code.range(0, (n - left).at_most(_STRIP), _WEIGHT_ROWS):
                    sums = totals + top * _STRIP + row * _INPUT_ROWS
                    _add_products(tile, decoded + row * _DECODED_STRIDE, (length + 1) // 2, sums)
        for row in code.range(0, m):
            sums = totals + (row & -_INPUT_ROWS) * _STRIP + (row & _INPUT_ROWS - 1)
            for column in code.range(0, _STRIP):
                (gathered + column).store((sums + column * _INPUT_ROWS).load())
            row_scale = RoundedInput(rounded, stride).scale(row).load()
            output.write(gathered, row_scale, row, left, (n - left).at_most(_STRIP))


def _add_products(x: Pointer, weights: Pointer, pairs: Value, totals: Pointer) -> None:
    code, halves = x.code, range(0, _INPUT_ROWS, LANES)
    zero = code.constant(F32, 0.0).repeat(LANES)
    tile = [[Variable(zero) for _ in halves] for _ in range(_WEIGHT_ROWS)]
    for pair in code.range(0, pairs):
        inputs = [(x + pair * _INPUT_ROWS + half).load(LANES) for half in halves]
        for row, sums in enumerate(tile):
            weight = (weights + pair * 2 + row * _DECODED_STRIDE).load(2).view(I32).repeat(LANES)
            for values, total in zip(inputs, sums, strict=True):
                total.set(total.get().plus_bf16_pairs(values, weight))
    for row, sums in enumerate(tile):
        for half, total in zip(halves, sums, strict=True):
            place = totals + (row * _INPUT_ROWS + half)
            place.store(place.load(LANES) + total.get().to(F64))
