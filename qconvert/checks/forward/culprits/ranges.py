"""The stored scales of inputs, queries, keys and values, against the values that they meet.

A floating-point format forgives a scale that is far off, so each is judged by the error that it
causes, beside that of a scale that fits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.calibration.ranges import INPUT_HEADROOM
from qconvert.calibration.sample import Sample
from qconvert.checkpoint.floats import read_floats
from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.checkpoint.quantization.transform_tensors import channel_maps
from qconvert.checks.forward.culprits.watch import run_through
from qconvert.checks.forward.culprits.wording import times
from qconvert.checks.forward.rig import Rig, Steps
from qconvert.checks.weights.balance import Suspect
from qconvert.formats import int8
from qconvert.formats.base import is_weight_only
from qconvert.formats.fp8 import through_cache
from qconvert.formats.inputs import rounded
from qconvert.models.names import block_of
from qconvert.runtime.model import Model
from qconvert.runtime.weights import (
    fused_with,
    input_rounding,
    is_expert,
    load_static_inputs,
    stored_weights,
)
from qconvert.servers.vllm.kv_cache import scale_in_use

Point = tuple[str, str]  # a module, and its `input`, `q`, `k` or `v`

# Between these multiples of the largest value seen, a range is not worth a pass.
_NARROW, _WIDE = 0.75, 16.0


@dataclass(frozen=True)
class Range:
    """The tensor `name` holds `value`, under which values up to `covered` can be stored.

    `rounding` takes values, and a factor by which to widen the range.
    """

    name: str
    value: float
    covered: float
    rounding: Callable[[Tensor, float], Tensor]
    divides: bool = False
    is_integer: bool = False
    zero_point: int | None = None


def doubtful_points(rig: Rig, blocks: Collection[str]) -> list[Point]:
    """All in these blocks, and others whose range is far from what the run has seen."""
    layout, found = rig.contents.layout, []
    linears = [x for x in rig.contents.schemes if fused_with(layout, x)[0] == x]
    points = [(x, "input") for x in linears if not is_expert(layout, x) or block_of(x) in blocks]
    points += [(x, kind) for x in layout.attention_modules for kind in "qkv"]
    for point in points:
        if rig.peaks.saw(*point) and (stored := _range_at(rig, *point)):
            peak = rig.peaks.largest(*point)
            if block_of(point[0]) in blocks or not _NARROW * peak < stored.covered < _WIDE * peak:
                found.append(point)
    return found


def _range_at(rig: Rig, module: str, point: str) -> Range | None:
    return _of_inputs(rig, module) if point == "input" else _of_cache(rig, module, point)


def _of_cache(rig: Rig, attention: str, kind: str) -> Range | None:
    contents, cache = rig.contents, rig.weights.cache(attention)
    name = scale_in_use(contents.checkpoint.specs, attention, kind, contents.dialect)
    if not (name and cache and kind in cache.scales):
        return None
    scale, number = cache.scales[kind].view(-1, 1, 1), cache.kind

    def rounding(x: Tensor, factor: float) -> Tensor:
        return through_cache(x.clone(), scale.to(x.device) * factor, number)

    return Range(name, value := scale.max().item(), value * number.largest, rounding)


def _of_inputs(rig: Rig, module: str) -> Range | None:
    """Of a fused matrix's scales, that which the server keeps."""
    checkpoint, layout, scheme = (
        rig.contents.checkpoint,
        rig.contents.layout,
        rig.contents.schemes[module],
    )
    experts, dialect, format = is_expert(layout, module), dialect_of(scheme), scheme.format
    if not scheme.calibrates_inputs or is_weight_only(rig.serving.gemm(scheme, experts)):
        return None
    suffix = (
        dialect.suffixes(scheme).input_global_scale if scheme.has_input_scale else "input_scale"
    )
    fused = fused_with(layout, module)
    values = {x: read_floats(checkpoint, f"{x}.{suffix}").max().item() for x in fused}
    kept = max(values) if scheme.integer_inputs else max(values, key=values.__getitem__)
    name, value = f"{kept}.{suffix}", values[kept]
    if scheme.has_input_scale:
        divides = not dialect.global_scales_multiply
        divisor = value if divides else 1 / value

        def in_groups(x: Tensor, factor: float) -> Tensor:
            return format.round_input(x, x.new_tensor([divisor / factor]))

        return Range(name, value, format.divisor(1) / divisor, in_groups, divides)
    if input_rounding(scheme, rig.serving, experts) != "static":
        return None
    how = load_static_inputs(checkpoint, scheme, fused)

    def rounding(x: Tensor, factor: float) -> Tensor:
        zero_point = how.zero_point if factor == 1 else 0
        return rounded(x, replace(how, scale=value * factor, zero_point=zero_point))

    zero_point = how.zero_point if scheme.asymmetric_inputs else None
    covered = value * format.largest_code
    return Range(name, value, covered, rounding, False, scheme.integer_inputs, zero_point)


def try_ranges(
    rig: Rig, samples: Sequence[Sample], points: Sequence[Point]
) -> Steps[list[Suspect]]:
    """On the checkpoint's own values, which may be smoothed. No stored range touches them."""
    contents, serving = rig.contents, replace(rig.serving, round_inputs=False, cache=None)
    ranges = {point: x for point in points if (x := _range_at(rig, *point))}
    seen = defaultdict[Point, list[Tensor]](list)

    def observe(module: str, point: str, values: Tensor) -> None:
        if (stored := ranges.get((module, point))) and values.numel():
            if point == "input":
                maps = channel_maps(contents.checkpoint, module, values.device)
                values = maps.before(values).flatten(0, -2)
            seen[module, point].append(measure_range(stored, values.float()))

    weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
    run_through(Model(weights, rig.dtype, rig.machine, observe), samples, [x for x, _ in ranges])
    yield [
        replace(x, is_certain=x.is_certain and not is_expert(contents.layout, point[0]))
        for point, parts in seen.items()
        for x in judge_range(ranges[point], torch.cat(parts), point[1])
    ]


def measure_range(stored: Range, x: Tensor) -> Tensor:
    """For each token: its error as stored, that under a range that fits, its least and greatest."""

    def by_token(values: Tensor) -> Tensor:
        return values.transpose(1, 2).flatten(2).flatten(0, 1) if values.ndim == 4 else values

    peak = x.abs().max().item() or stored.covered
    factors = 1.0, peak * (1 if stored.is_integer else INPUT_HEADROOM) / stored.covered
    lengths = by_token(x).norm(dim=1).clamp(min=1e-30)
    errors = [by_token(stored.rounding(x, k) - x).norm(dim=1) / lengths for k in factors]
    return torch.stack([*errors, *by_token(x).aminmax(dim=1)], 1).cpu()


def judge_range(stored: Range, measured: Tensor, point: str) -> Iterator[Suspect]:
    error, least = measured[:, :2].nan_to_num(1, 1, 1).mean(0).tolist()
    low, high = measured[:, 2].min().item(), measured[:, 3].max().item()
    peak, name = max(-low, high), stored.name
    if error <= max(thresholds.RANGE_ERROR_RATIO * least, thresholds.RANGE_ERROR) or not peak:
        return
    wanted = stored.value * (stored.covered / peak) ** (1 if stored.divides else -1)
    fault = f"about {times(stored.value / wanted)}"
    if _is_near(1 / stored.value, wanted, 2 * INPUT_HEADROOM) and not _is_near(
        stored.value, wanted, _WIDE**2
    ):
        fault = f"inverted: it is {stored.value:.3g}, where about {wanted:.2g} would fit"
    is_wide = stored.covered > peak
    if stored.zero_point is not None:
        scale, zero_point = int8.static_range(low, high)
        if _is_near(stored.value, scale, INPUT_HEADROOM):
            name, is_wide = name.replace("input_scale", "input_zero_point"), False
            fault = f"{stored.zero_point}, where about {zero_point} would fit"
    what = {"input": "inputs", "q": "queries", "k": "keys", "v": "values"}[point]
    message = (
        f"{name} is {fault}: the {what} run from {low:.3g} to {high:.3g}, and it rounds them "
        f"{error:.0%} off, where {least:.0%} is possible"
    )
    # More text than this may well need a wider range of integers. And 1.0 is the servers' default.
    is_certain = not (stored.is_integer and is_wide) and stored.value != 1
    yield Suspect(name, message, min(1.0, error - least), is_certain)


def _is_near(found: float, wanted: float, factor: float) -> bool:
    return abs(math.log(found / wanted)) < math.log(factor)
