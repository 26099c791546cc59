"""The product for few input rows: weights are decoded into the L1 cache and used at once."""

from qconvert.formats.schemes import Storage
from qconvert.kernels.cpu.jit import Kernel
from qconvert.kernels.cpu.vectors import F32, F64, LANES, Code, Pointer, Value, Variable
from qconvert.kernels.cpu.weights import StoredWeight

MAX_ROWS = 64
# 128 x 128 x 1024 = 2^24: sums of this many int8 products are exact in fp32.
EXACT_TERMS = 1024

# 3 x 4 sums, three inputs and a weight fill AVX2's 16 registers.
_INPUT_ROWS, _WEIGHT_ROWS, _REGISTER_LANES = 3, 4, 8
# Rows that lie a power of two apart would compete for the same cache sets.
_DECODED_STRIDE = EXACT_TERMS + LANES


@Kernel
def multiply(
    code: Code,
    storage: Storage,
    codes: Pointer,
    scale: Pointer,
    columns: Value,
    weight_rows: Value,
    x: Pointer,
    x_rows: Value,
    x_stride: Value,
    sums: Pointer,
    sums_stride: Value,
) -> None:
    """`sums = x @ weight.T` for at most `MAX_ROWS` rows. Those of `sums` hold whole vectors."""
    weight = StoredWeight(storage, codes, scale, columns)
    decoded = code.stack(F32, _WEIGHT_ROWS * _DECODED_STRIDE)
    totals = code.stack(F64, MAX_ROWS * _WEIGHT_ROWS)
    tiled_rows = x_rows // _INPUT_ROWS * _INPUT_ROWS
    for first in code.shared_range(weight_rows, batch=8, step=_WEIGHT_ROWS):
        for row in code.range(0, x_rows):
            (totals + row * _WEIGHT_ROWS).store(code.constant(F64, 0.0).repeat(_WEIGHT_ROWS))
        for start in code.range(0, columns, EXACT_TERMS):
            length = (columns - start).at_most(EXACT_TERMS)
            for row in code.range(0, _WEIGHT_ROWS):
                existing = (first + row).at_most(weight_rows - 1)
                weight.decode(existing, start, length, decoded + row * _DECODED_STRIDE)
            for row in code.range(0, tiled_rows, _INPUT_ROWS):
                inputs = [x + start + (row + i) * x_stride for i in range(_INPUT_ROWS)]
                _add_products(inputs, decoded, length, _REGISTER_LANES, totals + row * _WEIGHT_ROWS)
            for row in code.range(tiled_rows, x_rows):
                inputs = [x + start + row * x_stride]
                _add_products(inputs, decoded, length, LANES, totals + row * _WEIGHT_ROWS)
        for row in code.range(0, x_rows):
            total = (totals + row * _WEIGHT_ROWS).load(_WEIGHT_ROWS)
            (sums + row * sums_stride + first).store(total.to(F32))


def _add_products(
    inputs: list[Pointer], decoded: Pointer, length: Value, lanes: int, totals: Pointer
) -> None:
    code = decoded.code
    zero = code.constant(F32, 0.0).repeat(lanes)
    tile = [[Variable(zero) for _ in range(_WEIGHT_ROWS)] for _ in inputs]
    for at in code.range(0, length, lanes):
        values = [(row + at).load(lanes) for row in inputs]
        for column in range(_WEIGHT_ROWS):
            weights = (decoded + at + column * _DECODED_STRIDE).load(lanes)
            for value, sums in zip(values, tile, strict=True):
                sums[column].set(value.times_plus(weights, sums[column].get()))
    for row, sums in enumerate(tile):
        total = totals + row * _WEIGHT_ROWS
        total.store(total.load(_WEIGHT_ROWS) + _sum_each([s.get() for s in sums]).to(F64))


def _sum_each(vectors: list[Value]) -> Value:
    """The sums of four vectors' lanes, as one vector."""
    while vectors[0].lanes > len(vectors):
        vectors = [low + high for low, high in map(Value.halves, vectors)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.pick((0, 2, 4, 6), b) + a.pick((1, 3, 5, 7), b) for a, b in pairs]
    return vectors[0]
