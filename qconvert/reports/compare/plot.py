"""The geometry of the plot of size against loss, in per cent from its lower left corner."""

import math
from dataclasses import dataclass

from qconvert.reports.compare.result import Comparison
from qconvert.reports.html_plots import Scale, figure, linear_scale
from qconvert.reports.text import size

_WIDEST_LINEAR = 30  # beyond this ratio, one broken candidate would flatten the others
_MOST_DECADES = 5
_LABEL_HEIGHT, _LABEL_WIDTH = 6, 30
_LONGEST_LABEL = 36


@dataclass(frozen=True)
class Point:
    """`low` and `high` end its error bar. Its label is at `label_y`, clear of the others."""

    label: str
    tip: str
    verdict: str
    is_pick: bool
    x: float
    y: float
    low: float
    high: float
    label_y: float


@dataclass(frozen=True)
class Scatter:
    title: str
    caption: str
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    gate: float | None


def size_against_loss(result: Comparison) -> Scatter | None:
    shown = [
        (at, x.loss, result.candidates[at].sizes["checkpoint"])
        for at, x in enumerate(result.standings)
        if x.loss and x.same_as == at
    ]
    if not shown:
        return None
    shown.sort(key=lambda x: x[1].mean)
    unit, unit_name = (1e9, "GB") if max(x[2] for x in shown) >= 1e9 else (1e6, "MB")
    across, x_ticks = linear_scale([nbytes / unit for *_, nbytes in shown])
    tops, limit = [x.mean + (x.stderr or 0) for _, x, _ in shown], result.loss_limit
    positive = [x for x in tops if x > 0] or [1]
    is_wide = max(positive) > _WIDEST_LINEAR * min(positive)
    if limit is not None and limit > _WIDEST_LINEAR * max(positive):
        limit = None  # far above all of them
    up, y_ticks = (_decades if is_wide else linear_scale)([*tops, limit or 0])
    points: list[Point] = []
    for at, loss, nbytes in shown:
        standing, error = result.standings[at], loss.stderr or 0
        x, y = across(nbytes / unit), up(loss.mean)
        near = (other.label_y for other in points if abs(other.x - x) < _LABEL_WIDTH)
        name = standing.name
        points.append(
            Point(
                name if len(name) <= _LONGEST_LABEL else f"...{name[3 - _LONGEST_LABEL :]}",
                f"{standing.path}: {size(nbytes)}, {loss.label} {loss}",
                result.candidates[at].verdict,
                at == result.pick,
                *(x, y, up(loss.mean - error), up(loss.mean + error)),
                label_y=max([y, *(below + _LABEL_HEIGHT for below in near)]),
            )
        )
    label = shown[0][1].label
    caption = f"Size in {unit_name}. Each bar is one standard error either way"
    caption += f", and the scale of {label} is logarithmic." if is_wide else "."
    gate = None if limit is None else up(limit)
    return Scatter(f"{label} against size", caption, points, x_ticks, y_ticks, gate)


def _decades(values: list[float]) -> Scale:
    powers = [math.log10(x) for x in values if x > 0]
    high = math.ceil(max(powers))
    low = max(math.floor(min(powers)), high - _MOST_DECADES)

    def height(value: float) -> float:
        return max(100 * (math.log10(value) - low) / (high - low), 0) if value > 0 else 0

    return height, [(height(10.0**n), figure(10.0**n)) for n in range(low, high + 1)]
