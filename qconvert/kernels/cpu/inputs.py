"""Rounding of inputs: the functions in `formats/`, operation for operation, as one loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.fp8 import FP8_BLOCK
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


def padded_width(columns: int) -> int:
    """Whole vectors and a spare one; an odd number, so that rows fall in different cache sets."""
    return (-(-columns // LANES) + 1 | 1) * LANES


def divisors(gemm: Gemm, weight: QuantizedWeight) -> tuple[Tensor | None, Tensor | None]:
    """The global scales that `gemm` uses: the weight's and the input's."""
    if not weight.format.has_global_scale:
        return None, None
    return weight.global_scale, None if is_weight_only(gemm) else weight.input_global_scale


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
    """The global scales are NVFP4's; None where the kind has none."""

    gemm: Gemm
    x: Pointer
    columns: Value
    global_scale: Pointer | None
    input_global_scale: Pointer | None

    def round_row(self, row: Value, result: RoundedInput, result_row: Value) -> None:
        span = row.code, self.x + row * self.columns, result.row(result_row), self.columns
        divisor = () if self.input_global_scale is None else (self.input_global_scale.load(),)
        scale = (_widen if is_weight_only(self.gemm) else _ROUNDERS[self.gemm])(*span, *divisor)
        if self.global_scale is not None:
            scale *= 1.0 / self.global_scale.load()
        result.scale(result_row).store(scale)


@Kernel
def round_input(
    code: Code,
    gemm: Gemm,
    x: Pointer,
    global_scale: Pointer | None,
    input_global_scale: Pointer | None,
    m: Value,
    k: Value,
    rounded: Pointer,
    stride: Value,
) -> None:
    source = Input(gemm, x, k, global_scale, input_global_scale)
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
    code: Code, source: Pointer, target: Pointer, columns: Value, divisor: Value
) -> Value:
    """Works in spans of 16 groups, so that their scales too are computed as one vector."""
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
    # Rounding saturates, which would hide an infinity.
    is_finite = largest_lane(largest.get()).compare("<", EXPONENT_BITS)
    return (1.0 / divisor).where(is_finite, float("nan"))


_ROUNDERS: dict[Gemm, Callable[..., Value]] = {
    "int8": _round_int8,
    "fp8": partial(_round_fp8, kind=E4M3),
    "fp8-fnuz": partial(_round_fp8, kind=E4M3_FNUZ),
    "fp8-block": partial(_round_fp8_groups, kind=E4M3),
    "fp8-block-fnuz": partial(_round_fp8_groups, kind=E4M3_FNUZ),
    "nvfp4": _round_nvfp4,
}
