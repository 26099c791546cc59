"""The product in one loop: weights are decoded into the L1 cache and used at once.

Each thread rounds its own copy of the input rows that it needs, and so waits for no other.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from qconvert.formats.base import Gemm
from qconvert.formats.int8 import EXACT_TERMS
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.cpu.inputs import Input, RoundedInput, input_operands, padded_width
from qconvert.kernels.cpu.outputs import Output
from qconvert.kernels.cpu.weights import StoredWeight, Vectors, stored_operands
from qconvert.kernels.simd.jit import Kernel, register_lanes, threads_for
from qconvert.kernels.simd.vectors import F32, F64, I64, LANES, Code, Pointer, Value, Variable

# 3 x 4 sums, three inputs and a weight fill AVX2's 16 registers.
_INPUT_ROWS, _WEIGHT_ROWS = 3, 4
# A task is a band of input rows times a strip of weight rows.
_STRIP = 32
_LEAST_BAND, _MOST_BAND = 18, 78
_BAND_ELEMENTS = 1 << 19
_SMALL_WEIGHT = 1 << 20
_DECODED_STRIDE = padded_width(EXACT_TERMS)


def suits(m: int, n: int, k: int) -> bool:
    """Each band decodes the weight anew, which pays for few bands or a weight that is in cache."""
    return n * k <= _SMALL_WEIGHT or m <= 2 * _tallest_band(k)


def _tallest_band(k: int) -> int:
    return max(_LEAST_BAND, min(_MOST_BAND, _BAND_ELEMENTS // k // _INPUT_ROWS * _INPUT_ROWS))


def linear_into(
    y: Tensor, gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None
) -> None:
    (n, k), m = weight.shape, x.numel() // x.shape[-1]
    threads, band, batch = threads_for((m + n) * k), m, 1
    if m > _LEAST_BAND and (bands := -(-m // _tallest_band(k))) > 1:
        band = -(-m // (bands * _INPUT_ROWS)) * _INPUT_ROWS
        # One run of tasks for each thread, so that few bands are rounded twice.
        batch = -(-bands * -(-n // _STRIP) // threads)
    stride = padded_width(k)
    scratch = x.new_empty(threads * band * stride, dtype=torch.float32)
    inputs = "one" if m == 1 else "several", x.contiguous(), *input_operands(gemm, weight)
    work = m, n, band, batch, scratch, stride
    _multiply(*inputs, bias, y, *work, *stored_operands(weight, x.dtype), threads=threads)


@Kernel
def _multiply(
    code: Code,
    input_rows: Literal["one", "several"],
    x: Pointer,
    rounding: str,
    global_scale: Pointer | None,
    given: Pointer | None,
    bias: Pointer | None,
    y: Pointer,
    m: Value,
    n: Value,
    band: Value,
    batch: Value,
    scratch: Pointer,
    stride: Value,
    *stored: Any,
) -> None:
    weight = StoredWeight(*stored)
    k = weight.columns
    source = Input(x, k, rounding, global_scale, given)
    output = Output(weight.storage, weight.scale, bias, y, n)
    rounded = RoundedInput(scratch + code.thread_index() * band * stride, stride)
    rounded_until = Variable(code.constant(I64, 0))
    totals = code.stack(F64, _MOST_BAND * _STRIP)
    strips = (n + _STRIP - 1) // _STRIP
    for task in code.shared_range((m + band - 1) // band * strips, batch):
        top, left = task // strips * band, (task - task // strips * strips) * _STRIP
        height, width = (m - top).at_most(band), (n - left).at_most(_STRIP)
        # A thread's tasks only go forward: this loop is empty until the band changes.
        for row in code.range(rounded_until.get().at_least(top), top + height):
            source.round_row(row, rounded, row - top)
        rounded_until.set(top + height)
        for at in code.range(0, height * _STRIP, _WEIGHT_ROWS):
            (totals + at).store(code.constant(F64, 0.0).repeat(_WEIGHT_ROWS))
        for offset in code.range(0, width, _WEIGHT_ROWS):
            # Past the last row, that row is read again and its sums are not used.
            rows = [(left + offset + i).at_most(n - 1) for i in range(_WEIGHT_ROWS)]
            for start in code.range(0, k, EXACT_TERMS):
                length = (k - start).at_most(EXACT_TERMS)
                vectors = weight.vectors(rows, start, length)
                if input_rows == "one":
                    _add_products([rounded.values + start], vectors, LANES, totals + offset)
                else:
                    _add_band(rounded, height, vectors, start, length, totals + offset)
        for row in code.range(0, height):
            output.write(totals + row * _STRIP, rounded.scale(row).load(), top + row, left, width)


def _add_band(
    x: RoundedInput, m: Value, weights: Vectors, start: Value, length: Value, totals: Pointer
) -> None:
    code = m.code
    buffer = code.stack(F32, _WEIGHT_ROWS * _DECODED_STRIDE)
    decoded = [buffer + row * _DECODED_STRIDE for row in range(_WEIGHT_ROWS)]
    for at, values in weights:
        for row, vector in zip(decoded, values, strict=True):
            (row + at).store(vector)

    def vectors(lanes: int) -> Vectors:
        for at in code.range(0, length, lanes):
            yield at, ((row + at).load(lanes) for row in decoded)

    tiled_rows = m // _INPUT_ROWS * _INPUT_ROWS
    for top in code.range(0, tiled_rows, _INPUT_ROWS):
        inputs = [x.row(top + i) + start for i in range(_INPUT_ROWS)]
        _add_products(inputs, vectors(register_lanes()), register_lanes(), totals + top * _STRIP)
    for top in code.range(tiled_rows, m):
        _add_products([x.row(top) + start], vectors(LANES), LANES, totals + top * _STRIP)


def _add_products(inputs: list[Pointer], weights: Vectors, lanes: int, totals: Pointer) -> None:
    zero = totals.code.constant(F32, 0.0).repeat(lanes)
    tile = [[Variable(zero) for _ in range(_WEIGHT_ROWS)] for _ in inputs]
    for at, weight_vectors in weights:
        values = [(row + at).load(lanes) for row in inputs]
        for column, weight in enumerate(weight_vectors):
            for value, sums in zip(values, tile, strict=True):
                sums[column].set(value.times_plus(weight, sums[column].get()))
    for row, sums in enumerate(tile):
        total = totals + row * _STRIP
        total.store(total.load(_WEIGHT_ROWS) + _sum_each([s.get() for s in sums]).to(F64))


def _sum_each(vectors: list[Value]) -> Value:
    """The sums of four vectors' lanes, as one vector."""
    while vectors[0].lanes > len(vectors):
        vectors = [low + high for low, high in map(Value.halves, vectors)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.pick((0, 2, 4, 6), b) + a.pick((1, 3, 5, 7), b) for a, b in pairs]
    return vectors[0]
