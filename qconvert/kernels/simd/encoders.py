"""Nearest rounding of weights: the `encode` functions of `formats/`, byte for byte, as loops.

A weight is an array of fp32, fp16, or bf16 held as uint16.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from qconvert.formats import mx
from qconvert.formats.base import Arguments
from qconvert.formats.number_types import E2M1, E4M3, INT8_LARGEST, SMALLEST_SCALE
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.packed_int import BF16_DROPPED_BITS
from qconvert.formats.schemes import FORMATS, Scheme
from qconvert.kernels.simd.floats import MAGNITUDE_BITS, largest_lane, load_floats, round_to
from qconvert.kernels.simd.jit import Kernel, can_compile
from qconvert.kernels.simd.vectors import F32, I8, I16, I32, LANES, Code, Pointer, Value, Variable

ARRAY_TYPES = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}

_NVFP4_SPAN = LANES * NVFP4_GROUP


def largest_magnitude(values: np.ndarray) -> float:
    """NaN if there is one."""
    values, found = _readable(values), np.empty(1, np.float32)
    _measure(values, values.size, found)
    return float(found[0])


def _tiles(storage: str, weight: np.ndarray, divisor: float) -> tuple[np.ndarray, np.ndarray]:
    weight, (rows, columns), format = _readable(weight), weight.shape, FORMATS[storage]
    codes = np.empty((rows, columns), np.uint8)
    scales = np.empty(format.scale_shape(rows, columns), np.float32)
    height, width = format.block or (1, columns)
    _encode_tiles(format.code_dtype, weight, rows, columns, height, width, codes, scales)
    return codes, scales


def _nvfp4(weight: np.ndarray, divisor: float) -> tuple[np.ndarray, np.ndarray]:
    weight, (rows, columns) = _readable(weight), weight.shape
    if columns % NVFP4_GROUP:
        raise ValueError(f"{columns} columns are not whole groups of {NVFP4_GROUP}")
    codes, groups = (np.empty((rows, columns // x), np.uint8) for x in (2, NVFP4_GROUP))
    _encode_nvfp4(weight, weight.size, np.array([divisor], np.float32), codes, groups)
    return codes, groups


def _mx(format: mx.Mx, weight: np.ndarray, _: float) -> tuple[np.ndarray, np.ndarray]:
    weight, (rows, columns) = _readable(weight), weight.shape
    if columns % mx.MX_GROUP:
        raise ValueError(f"{columns} columns are not whole groups of {mx.MX_GROUP}")
    codes = np.empty((rows, columns // format.codes_per_byte), np.uint8)
    scales = np.empty(format.scale_shape(rows, columns), np.uint8)
    _encode_mx(format.code_dtype, weight, scales.size, codes, scales)
    return codes, scales


def _under_one_scale(code_dtype: str, weight: np.ndarray, scale: float) -> tuple[np.ndarray]:
    weight, codes = _readable(weight), np.empty(weight.shape, np.uint8)
    _encode_scaled(code_dtype, weight, weight.size, np.array([scale], np.float32), codes)
    return (codes,)


def _words(how: Arguments, weight: np.ndarray, _: float) -> tuple[np.ndarray, ...]:
    """The codes as int32 words, scales that bf16 holds, and any zero points as int8."""
    weight, (rows, columns) = _readable(weight), weight.shape
    group = how.group or columns + -columns % LANES
    if columns % group:
        weight = np.pad(weight, ((0, 0), (0, -columns % group)))
    codes = np.empty((rows, weight.shape[1] * how.bits // 8), np.uint8)
    scales, zeros = (np.empty((rows, weight.shape[1] // group), x) for x in (np.float32, np.int8))
    kind = f"{how.bits}{'' if how.symmetric else 'asym'}"
    _encode_groups(kind, weight, scales.size, group, codes, scales, zeros)
    words = codes[:, : -(-columns * how.bits // 32) * 4]
    return (words, scales) if how.symmetric else (words, scales, zeros)


# By format. Given a weight and its global scale, each returns the codes as bytes, and the scales.
# fp32 and e8m0 scales are finite only if the weight is. A format that has none is encoded by torch.
ENCODERS: dict[str, Callable[[np.ndarray, float], tuple[np.ndarray, np.ndarray]]] = {
    **{storage: partial(_tiles, storage) for storage in ("int8", "fp8", "fp8-block")},
    "nvfp4": _nvfp4,
    **{name: partial(_mx, x) for name, x in FORMATS.items() if isinstance(x, mx.Mx)},
}


def encoder_of(scheme: Scheme) -> Callable[[np.ndarray, float], tuple[np.ndarray, ...]] | None:
    """As those of `ENCODERS`. Under one scale for a tensor, it takes that and gives only codes."""
    if scheme.format.is_packed_in_words:
        return None if scheme.weights.group % LANES else partial(_words, scheme.weights)
    if scheme.per_tensor:
        return partial(_under_one_scale, scheme.format.code_dtype)
    return ENCODERS.get(scheme.storage)


def _readable(values: np.ndarray) -> np.ndarray:
    must_widen = values.dtype == np.float16 and not can_compile()
    return np.ascontiguousarray(values, np.float32 if must_widen else None)


def _raise_to_largest(largest: Variable, source: Pointer, count: Value) -> None:
    """Compared as integers, a NaN is the largest of all."""
    for at, available in count.code.vectors(count):
        bits = load_floats(source + at, available).view(I32) & MAGNITUDE_BITS
        largest.set(largest.get().at_least(bits))


@Kernel
def _measure(code: Code, values: Pointer, count: Value, found: Pointer) -> None:
    largest = Variable(code.constant(I32, 0).repeat(LANES))
    _raise_to_largest(largest, values, count)
    found.store(largest_lane(largest.get()).view(F32))


@Kernel
def _encode_tiles(
    code: Code,
    code_dtype: str,
    weight: Pointer,
    rows: Value,
    columns: Value,
    height: Value,
    width: Value,
    codes: Pointer,
    scales: Pointer,
) -> None:
    """Each tile has one scale. It is read twice, the second time from the cache."""
    to_codes, largest_code = _CODES[code_dtype]
    across = (columns + width - 1) // width
    for tile in code.range(0, (rows + height - 1) // height * across):
        band = tile // across
        top, left = band * height, (tile - band * across) * width
        bottom, length = (top + height).at_most(rows), (columns - left).at_most(width)
        largest = Variable(code.constant(I32, 0).repeat(LANES))
        for row in code.range(top, bottom):
            _raise_to_largest(largest, weight + (row * columns + left), length)
        amax = largest_lane(largest.get()).view(F32)
        scale = (amax / largest_code).at_least(SMALLEST_SCALE).unless(amax.compare("==", 0.0), 1.0)
        (scales + tile).store(scale)
        for row in code.range(top, bottom):
            start = row * columns + left
            for at, available in code.vectors(length):
                scaled = load_floats(weight + (start + at), available) / scale
                (codes + (start + at)).store(to_codes(scaled), available)


@Kernel
def _encode_scaled(
    code: Code, code_dtype: str, weight: Pointer, count: Value, scale: Pointer, codes: Pointer
) -> None:
    for at, available in code.vectors(count):
        scaled = load_floats(weight + at, available) / scale.load()
        (codes + at).store(_CODES[code_dtype][0](scaled), available)


@Kernel
def _encode_groups(
    code: Code,
    kind: str,
    weight: Pointer,
    groups: Value,
    size: Value,
    codes: Pointer,
    scales: Pointer,
    zeros: Pointer,
) -> None:
    """Works in spans of 16 groups, so that their scales too are computed as one vector."""
    bits, is_symmetric = int(kind[0]), "asym" not in kind
    half, steps = 2.0 ** (bits - 1), 2.0**bits - 1
    nothing = code.constant(F32, 0).repeat(LANES)
    belows, aboves, held, offsets = (code.stack(F32, LANES) for _ in range(4))
    belows.store(nothing)
    aboves.store(nothing)
    for first in code.range(0, groups, LANES):
        count = (groups - first).at_most(LANES)
        for group in code.range(0, count):
            # As integers, floats of one sign keep their order, and a NaN is the largest.
            below, above = Variable(nothing.view(I32)), Variable(nothing.view(I32))
            for at in code.range((first + group) * size, (first + group + 1) * size, LANES):
                seen = load_floats(weight + at, None).view(I32)
                above.set(above.get().at_least(seen & MAGNITUDE_BITS if is_symmetric else seen))
                below.set(below.get().at_least(seen ^ ~MAGNITUDE_BITS))
            (aboves + group).store(largest_lane(above.get()).view(F32))
            if not is_symmetric:
                (belows + group).store(largest_lane(below.get()).view(F32))
        span = aboves.load(LANES) + (aboves if is_symmetric else belows).load(LANES)
        scale = (span / steps).at_least(SMALLEST_SCALE).unless(span.compare("==", 0.0), 1.0)
        raised = ((scale.view(I32) + BF16_DROPPED_BITS) & ~BF16_DROPPED_BITS).view(F32)
        scale = raised.where(scale.compare("==", scale), scale)
        zero = nothing if is_symmetric else (belows.load(LANES) / scale - half).rounded()
        (scales + first).store(scale, count)
        (zeros + first).store(_steps(zero, 1.0).to(I8), count)
        held.store(scale)
        offsets.store(zero + half)
        for group in code.range(0, count):
            step, offset = (held + group).load(), (offsets + group).load()
            for at in code.range((first + group) * size, (first + group + 1) * size, LANES):
                biased = (load_floats(weight + at, None) / step).rounded() + offset
                stored = _steps(biased.at_least(0.0).at_most(steps), 1.0).to(I8)
                (codes + at * bits // 8).store(_nibble_pairs(stored) if bits == 4 else stored)


def _nibble_pairs(nibbles: Value) -> Value:
    pairs = nibbles.view(I16)
    return (pairs | pairs >> 4).to(I8)


def _magnitude(x: Value) -> Value:
    return (x.view(I32) & MAGNITUDE_BITS).view(F32)


def _steps(x: Value, step: float) -> Value:
    """The low bits hold `x / step`, rounded: the last bit of the sum is worth one step."""
    return (x + 1.5 * 2**23 * step).view(I32)


def _int8_codes(x: Value) -> Value:
    return _steps(x.at_least(-INT8_LARGEST).at_most(INT8_LARGEST), 1.0).to(I8)


def _e4m3_codes(x: Value) -> Value:
    size = _magnitude(x).at_most(E4M3.largest)
    bits, dropped = size.view(I32), 23 - E4M3.mantissa_bits
    nearest_even = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = nearest_even - ((127 - 7) << E4M3.mantissa_bits)  # the exponents' biases
    subnormal = _steps(size, E4M3.smallest_normal / 2**E4M3.mantissa_bits)
    unsigned = subnormal.where(size.compare("<", E4M3.smallest_normal), normal)
    return (unsigned | (x.view(I32) >> 24) & 0x80).to(I8)


_CODES: dict[str, tuple[Callable[[Value], Value], float]] = {
    "I8": (_int8_codes, INT8_LARGEST),
    "F8_E4M3": (_e4m3_codes, E4M3.largest),
}


def _e2m1_pairs(x: Value) -> Value:
    """Two to a byte. A value that rounds to zero has no sign."""
    size = round_to(_magnitude(x), E2M1)
    index = _steps((size * 2.0).at_most(size + 2.0).at_most(size * 0.5 + 4.0), 1.0) & 7
    nibbles = (index | (x.view(I32) >> 28) & 8).unless(index.compare("==", 0), 0)
    return _nibble_pairs(nibbles.to(I8))


@Kernel
def _encode_nvfp4(
    code: Code, weight: Pointer, count: Value, divisor: Pointer, codes: Pointer, scales: Pointer
) -> None:
    """Works in spans of 16 groups, so that their scales too are computed as one vector."""
    maxima, steps = code.stack(I32, LANES), code.stack(F32, LANES)
    maxima.store(code.constant(I32, 0).repeat(LANES))
    for start in code.range(0, count, _NVFP4_SPAN):
        groups = (count - start).at_most(_NVFP4_SPAN) // NVFP4_GROUP
        for group in code.range(0, groups):
            values = load_floats(weight + (start + group * NVFP4_GROUP), None)
            (maxima + group).store(largest_lane(values.view(I32) & MAGNITUDE_BITS))
        scale = round_to(maxima.load(LANES).view(F32) / E2M1.largest * divisor.load(), E4M3)
        scale = scale.at_least(E4M3.smallest_normal)
        (scales + start // NVFP4_GROUP).store(_e4m3_codes(scale), groups)
        steps.store(scale / divisor.load())
        for group in code.range(0, groups):
            at = start + group * NVFP4_GROUP
            scaled = load_floats(weight + at, None) / (steps + group).load()
            (codes + at // 2).store(_e2m1_pairs(scaled))


@Kernel
def _encode_mx(
    code: Code, code_dtype: str, weight: Pointer, groups: Value, codes: Pointer, scales: Pointer
) -> None:
    element, to_codes, per_byte = (
        (E2M1, _e2m1_pairs, 2) if code_dtype == "U8" else (E4M3, _e4m3_codes, 1)
    )
    for group in code.range(0, groups):
        starts = [group * mx.MX_GROUP + at for at in range(0, mx.MX_GROUP, LANES)]
        halves = [load_floats(weight + at, None) for at in starts]
        first, second = (x.view(I32) & MAGNITUDE_BITS for x in halves)
        amax = largest_lane(first.at_least(second))
        exponent = (((amax + mx.NEAREST_CARRY) >> 23) - mx.LARGEST_EXPONENT[element]).at_least(1)
        is_lost = (amax >> 23).compare("==", mx.E8M0_NAN)
        (scales + group).store(exponent.unless(is_lost, mx.E8M0_NAN).to(I8))
        scale = (exponent << 23).view(F32)
        for at, values in zip(starts, halves, strict=True):
            (codes + at // per_byte).store(to_codes(values * (1.0 / scale)))
