"""Rounding of inputs: the functions in `formats/`, operation for operation, as one loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qconvert.formats import mx
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.int8 import HIGHEST_INPUT, LOWEST_INPUT
from qconvert.formats.number_types import E2M1, E4M3, E4M3_FNUZ, INT8_LARGEST, Minifloat
from qconvert.formats.nvfp4 import NVFP4_GROUP
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.simd.floats import (
    EXPONENT_BITS,
    MAGNITUDE_BITS,
    largest_lane,
    load_floats,
    round_to,
)
from qconvert.kernels.simd.jit import Kernel
from qconvert.kernels.simd.vectors import F32, I32, LANES, Code, Pointer, Value, Variable

_NVFP4_SPAN = LANES * NVFP4_GROUP
_UNROUNDED = "none"


def padded_width(columns: int) -> int:
    """Whole vectors and a spare one; an odd number, so that rows fall in different cache sets."""
    return (-(-columns // LANES) + 1 | 1) * LANES


def input_operands(gemm: Gemm, weight: QuantizedWeight) -> tuple[str, Tensor | None, Tensor | None]:
    """The last three fields of an `Input`."""
    global_scale = weight.global_scale if weight.format.has_global_scale else None
    if is_weight_only(gemm):
        return _UNROUNDED, global_scale, None
    if (how := weight.inputs) is None:
        return gemm, global_scale, None if global_scale is None else weight.input_global_scale
    given = None
    if how.scale is not None:
        given = torch.tensor([how.scale, how.zero_point], dtype=torch.float32, device="cpu")
    return f"{weight.storage} {how.mode}", global_scale, given


@dataclass(frozen=True)
class RoundedInput:
    """fp32 rows padded with zeros to whole vectors. Each ends with its output row's factor."""

    values: Pointer
    stride: Value

    def row(self, row: Value) -> Pointer:
        return self.values + row * self.stride

    def scale(self, row: Value) -> Pointer:
        return self.row(row) + (self.stride - 1)


@dataclass(frozen=True)
class Input:
    """`given` is what the rounding takes from the checkpoint: a scale, perhaps a zero point."""

    x: Pointer
    columns: Value
    rounding: str
    global_scale: Pointer | None
    given: Pointer | None

    def round_row(self, row: Value, result: RoundedInput, result_row: Value) -> None:
        span = row.code, self.x + row * self.columns, result.row(result_row), self.columns
        scale = _ROUNDERS[self.rounding](*span, *filter(None, [self.given]))
        if self.global_scale is not None:
            scale *= 1.0 / self.global_scale.load()
        result.scale(result_row).store(scale)


@Kernel
def round_input(
    code: Code,
    x: Pointer,
    rounding: str,
    global_scale: Pointer | None,
    given: Pointer | None,
    m: Value,
    k: Value,
    rounded: Pointer,
    stride: Value,
) -> None:
    source = Input(x, k, rounding, global_scale, given)
    for row in code.shared_range(m, batch=16):
        source.round_row(row, RoundedInput(rounded, stride), row)


def _widen(code: Code, source: Pointer, target: Pointer, columns: Value) -> Value:
    for at, available in code.vectors(columns):
        (target + at).store(load_floats(source + at, available))
    return code.constant(F32, 1.0)


def _widen_and_measure(code: Code, source: Pointer, target: Pointer, columns: Value) -> Value:
    """Returns the largest magnitude. Compared as integers, a NaN is the largest of all."""
    largest = Variable(code.constant(I32, 0).repeat(LANES))
    for at, available in code.vectors(columns):
        values = load_floats(source + at, available)
        (target + at).store(values)
        largest.set(largest.get().at_least(values.view(I32) & MAGNITUDE_BITS))
    return largest_lane(largest.get()).view(F32)


def _round_int8(code: Code, source: Pointer, target: Pointer, columns: Value) -> Value:
    amax = _widen_and_measure(code, source, target, columns)
    multiplier = (INT8_LARGEST / amax).where(amax.compare(">", 0.0), 0.0)
    for at, available in code.vectors(columns):
        codes = ((target + at).load(LANES) * multiplier).rounded()
        # The multiplier of a tiny row is infinite, and must not turn the padding into NaN.
        (target + at).store(codes.at_least(-128.0).at_most(127.0), available)
    return amax / INT8_LARGEST


def _round_fp8(
    code: Code, source: Pointer, target: Pointer, columns: Value, kind: Minifloat
) -> Value:
    amax = _widen_and_measure(code, source, target, columns)
    scale = (amax / kind.largest).at_least(1 / (kind.largest * 512))
    multiplier = 1.0 / scale
    for at in code.range(0, columns, LANES):
        (target + at).store(round_to((target + at).load(LANES) * multiplier, kind))
    return scale


def _round_fp8_groups(
    code: Code, source: Pointer, target: Pointer, columns: Value, kind: Minifloat
) -> Value:
    for start in code.range(0, columns, FP8_BLOCK):
        group, length = target + start, (columns - start).at_most(FP8_BLOCK)
        amax = _widen_and_measure(code, source + start, group, length)
        scale = amax.at_least(1e-10) / kind.largest
        for at in code.range(0, length, LANES):
            (group + at).store(round_to((group + at).load(LANES) / scale, kind) * scale)
    return code.constant(F32, 1.0)


def _round_nvfp4(
    code: Code, source: Pointer, target: Pointer, columns: Value, given: Pointer
) -> Value:
    """Works in spans of 16 groups, so that their scales too are computed as one vector."""
    divisor = given.load()
    maxima, scales, multipliers = (code.stack(element, LANES) for element in (I32, F32, F32))
    maxima.store(code.constant(I32, 0).repeat(LANES))
    largest = Variable(maxima.load(LANES))
    for start in code.range(0, columns, _NVFP4_SPAN):
        groups = (columns - start).at_most(_NVFP4_SPAN) // LANES
        for group in code.range(0, groups):
            values = load_floats(source + start + group * LANES, None)
            (maxima + group).store(largest_lane(values.view(I32) & MAGNITUDE_BITS))
        largest.set(largest.get().at_least(maxima.load(LANES)))
        scale = round_to(divisor * (maxima.load(LANES).view(F32) * (1 / E2M1.largest)), E4M3)
        scales.store(scale)
        multipliers.store((1.0 / (scale * (1.0 / divisor))).unless(scale.compare("==", 0.0), 0.0))
        for group in code.range(0, groups):
            at = start + group * LANES
            scaled = load_floats(source + at, None) * (multipliers + group).load()
            (target + at).store(round_to(scaled, E2M1) * (scales + group).load())
    return _if_finite(largest_lane(largest.get()), 1.0 / divisor)


def _round_mx(code: Code, source: Pointer, target: Pointer, columns: Value, gemm: Gemm) -> Value:
    kind, carry = mx.input_rule(gemm)
    largest = Variable(code.constant(I32, 0))
    for start in code.range(0, columns, mx.MX_GROUP):
        places = [start + at for at in range(0, mx.MX_GROUP, LANES)]
        vectors = [load_floats(source + at, None) for at in places]
        amax = largest_lane(Value.at_least(*(x.view(I32) & MAGNITUDE_BITS for x in vectors)))
        largest.set(largest.get().at_least(amax))
        exponent = (((amax + carry) >> 23) - mx.LARGEST_EXPONENT[kind]).at_least(1)
        scale, inverse = ((x << 23).view(F32) for x in (exponent, exponent * -1 + 254))
        for at, values in zip(places, vectors, strict=True):
            (target + at).store(round_to(values * inverse, kind) * scale)
    return _if_finite(largest.get(), code.constant(F32, 1.0))


def _round_static_fp8(
    code: Code, source: Pointer, target: Pointer, columns: Value, given: Pointer
) -> Value:
    amax, scale = _widen_and_measure(code, source, target, columns), given.load()
    multiplier = 1.0 / scale
    for at, available in code.vectors(columns):
        (target + at).store(round_to((target + at).load(LANES) * multiplier, E4M3), available)
    return _if_finite(amax.view(I32), scale)


def _round_static_int8(
    code: Code, source: Pointer, target: Pointer, columns: Value, given: Pointer
) -> Value:
    amax, scale = _widen_and_measure(code, source, target, columns), given.load()
    _shifted_codes(target, columns, scale, (given + 1).load())
    return _if_finite(amax.view(I32), scale)


def _round_asymmetric(code: Code, source: Pointer, target: Pointer, columns: Value) -> Value:
    amax = _widen_and_measure(code, source, target, columns)
    first = target.load().repeat(LANES)
    highest, lowest = Variable(first), Variable(first)
    for at, available in code.vectors(columns):
        values = (target + at).load(LANES)
        if available is not None:
            lanes = code.constant(I32, *range(LANES))
            values = values.where(lanes.compare("<", available.to(I32)), first)
        highest.set(highest.get().at_least(values))
        lowest.set(lowest.get().at_most(values))
    high, low = largest_lane(highest.get()), largest_lane(lowest.get() * -1.0) * -1.0
    is_flat = high.compare("==", low)
    high, low = high.at_least(0.0).where(is_flat, high), low.at_most(0.0).where(is_flat, low)
    scale = (high - low) / float(HIGHEST_INPUT - LOWEST_INPUT)
    scale = scale.unless(scale.compare("==", 0.0), 1.0)
    _shifted_codes(target, columns, scale, (low / scale * -1.0 + float(LOWEST_INPUT)).rounded())
    return _if_finite(amax.view(I32), scale)


def _shifted_codes(row: Pointer, columns: Value, scale: Value, zero_point: Value) -> None:
    """Overwrites values with their int8 codes, less the zero point."""
    for at, available in row.code.vectors(columns):
        codes = ((row + at).load(LANES) / scale).rounded() + zero_point
        codes = codes.at_least(float(LOWEST_INPUT)).at_most(float(HIGHEST_INPUT))
        (row + at).store(codes - zero_point, available)


def _if_finite(largest_bits: Value, scale: Value) -> Value:
    """Rounding saturates, which would hide an infinity."""
    return scale.where(largest_bits.compare("<", EXPONENT_BITS), float("nan"))


_ROUNDERS: dict[str, Callable[..., Value]] = {
    _UNROUNDED: _widen,
    "int8": _round_int8,
    "int8 static": _round_static_int8,
    "int8 asymmetric": _round_asymmetric,
    "fp8 static": _round_static_fp8,
    "fp8": partial(_round_fp8, kind=E4M3),
    "fp8-fnuz": partial(_round_fp8, kind=E4M3_FNUZ),
    "fp8-block": partial(_round_fp8_groups, kind=E4M3),
    "fp8-block-fnuz": partial(_round_fp8_groups, kind=E4M3_FNUZ),
    "nvfp4": _round_nvfp4,
    **{x: partial(_round_mx, gemm=x) for x in ("mxfp4", mx.AMD_FP4, mx.FP4_BY_FP8, "mxfp8")},
}
