"""The geometry of the plot of size against loss, in per cent from its lower left corner."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from qconvert.reports.compare.result import Comparison
from qconvert.reports.html_plots import figure, linear_scale, log_scale
from qconvert.reports.text import size

_WIDEST_LINEAR = 30  # beyond this ratio, one broken candidate would flatten the others
_LEAST_PIXELS, _LABEL_PIXELS = 280, 17
_LONGEST_LABEL = 36


@dataclass(frozen=True)
class Point:
    """`low` and `high` end its error bar. Its label is right of the plot, at `label_y`."""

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
    pixels: int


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
    values = [*tops, limit or 0]
    up, y_ticks = log_scale(values, figure) if is_wide else linear_scale(values)
    if is_wide and up(shown[0][1].mean) == 0:  # as the original's own loss is
        y_ticks[0] = 0, f"\u2264{y_ticks[0][1]}"
    pixels = max(_LEAST_PIXELS, _LABEL_PIXELS * len(shown))
    labels = _spread([up(x.mean) for _, x, _ in shown], 100 * _LABEL_PIXELS / pixels)
    points = []
    for (at, loss, nbytes), label_y in zip(shown, labels, strict=True):
        standing, error = result.standings[at], loss.stderr or 0
        x, y = across(nbytes / unit), up(loss.mean)
        name = standing.name
        points.append(
            Point(
                name if len(name) <= _LONGEST_LABEL else f"...{name[3 - _LONGEST_LABEL :]}",
                f"{standing.path}: {size(nbytes)}, {loss.label} {loss}",
                result.candidates[at].verdict,
                at == result.pick,
                *(x, y, up(loss.mean - error), up(loss.mean + error)),
                label_y=label_y,
            )
        )
    label = shown[0][1].label
    caption = f"Size in {unit_name}. Each bar is one standard error either way"
    caption += f", and the scale of {label} is logarithmic." if is_wide else "."
    gate = None if limit is None else up(limit)
    return Scatter(f"{label} against size", caption, points, x_ticks, y_ticks, gate, pixels)


def _spread(heights: Sequence[float], step: float) -> list[float]:
    """Rising `heights`, moved to be at least `step` apart, and at most 100."""
    lifted = accumulate(heights, lambda below, x: max(x, below + step))
    return [min(x, 100 - step * (len(heights) - at)) for at, x in enumerate(lifted, 1)]
