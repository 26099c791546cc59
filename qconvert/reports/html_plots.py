"""The geometry of the HTML page's plots, in per cent. The template draws them and escapes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MOST_LABELS = 12
_MOST_DECADES = 6


@dataclass(frozen=True)
class Column:
    """`mark` is the height of a line across it: the error of nearest rounding."""

    tip: str
    height: float
    label: str = ""
    mark: float | None = None
    is_bad: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    columns: list[Column]
    ticks: list[tuple[float, str]]
    labels_at_edges: bool = False  # a label names where its column starts, not the column


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def figure(value: Any) -> str:
    if not is_number(value):
        return "-" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 and abs(value) < 1e12 else f"{value:.3g}"


def percent(value: Any) -> str:
    return f"{figure(100 * value)}%" if is_number(value) else figure(value)


Scale = tuple[Callable[[Any], float], list[tuple[float, str]]]


def linear_scale(values: Sequence[Any]) -> Scale:
    largest = max((x for x in values if is_number(x) and x > 1e-12), default=1)
    unit = 10 ** math.floor(math.log10(largest / 4))
    step = next(unit * x for x in (1, 2, 5, 10, 20) if largest / (unit * x) <= 4)
    count = math.ceil(largest / step)
    ticks = [(100 * n / count, figure(n * step)) for n in range(count + 1)]
    return lambda x: 100 * max(x, 0) / (count * step) if is_number(x) else 100, ticks


def log_scale(values: Sequence[Any], label: Callable[[float], str]) -> Scale:
    """One wrecked value would flatten all the others on a linear scale."""
    powers = [math.log10(x) for x in values if is_number(x) and x > 0] or [-2]
    high = min(math.floor(max(powers)) + 1, 3)
    low = min(max(math.ceil(min(powers) - 0.15) - 1, high - _MOST_DECADES), high - 1)

    def height(value: Any) -> float:
        if not is_number(value):
            return 100
        return min(max(100 * (math.log10(value) - low) / (high - low), 0), 100) if value > 0 else 0

    return height, [(height(10.0**n), label(10.0**n)) for n in range(low, high + 1)]


def _thinned(labels: Sequence[str], most: int = _MOST_LABELS) -> list[str]:
    step = math.ceil(len(labels) / most)
    return [label if index % step == 0 else "" for index, label in enumerate(labels)]


def _last_number(name: str) -> str:
    return next((part for part in reversed(name.split(".")) if part.isdigit()), "")[:4]


def layer_plots(layers: Sequence[Mapping[str, Any]]) -> list[Plot]:
    """One for the blocks of each stack, then one for each kind of their parts."""
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for layer in sorted(layers, key=lambda layer: layer.get("kind") != "block"):
        if layer.get("kind", "block") in ("block", "part", "expert"):
            name = ".".join("*" if x.isdigit() else x for x in layer["name"].split("."))
            groups.setdefault(name, []).append(layer)
    return [_layer_plot(name, members) for name, members in groups.items()]


def _layer_plot(name: str, layers: Sequence[Mapping[str, Any]]) -> Plot:
    errors = [x.get(key) for x in layers for key in ("error", "yardstick")]
    height, ticks = log_scale(errors, percent)
    # An expert is placed by its block.
    places = [
        x["name"].rsplit(".", 1)[0] if x.get("kind") == "expert" else x["name"] for x in layers
    ]
    columns = [
        Column(
            f"{x['name']}: {percent(x.get('error'))}, nearest {percent(x.get('yardstick'))}",
            height(x.get("error")),
            label,
            height(x["yardstick"]) if x.get("yardstick") else None,
            bool(x.get("damaged")),
        )
        for x, label in zip(layers, _thinned(list(map(_last_number, places))), strict=True)
    ]
    return Plot(name, "", columns, ticks)


def kl_plots(breakdown: Mapping[str, Any]) -> Iterator[Plot]:
    if bins := breakdown.get("histogram"):
        height, ticks = linear_scale([x["tokens"] for x in bins])
        edges = [_edge(x["low"]) for x in bins]
        decades = [x if x.lstrip("0.").partition("e")[0] in ("1", "10") else "" for x in edges]
        labels = decades if 1 < sum(map(bool, decades)) <= 8 else _thinned(edges, 7)
        columns = []
        for x, label in zip(bins, labels, strict=True):
            tip = f"KL {figure(x['low'])} to {figure(x['high'])}: {figure(x['tokens'])} tokens"
            columns.append(Column(tip, height(x["tokens"]), label))
        yield Plot("Tokens by KL", "KL of one token, in nats", columns, ticks, True)
    if spans := breakdown.get("positions"):
        height, ticks = linear_scale([x["kl_mean"] for x in spans])
        columns = []
        for x, label in zip(spans, _thinned([figure(x["start"]) for x in spans], 8), strict=True):
            kl = f"KL {figure(x['kl_mean'])}, over {figure(x['tokens'])} tokens"
            tip = f"tokens {x['start']} to {x['stop']}: {kl}"
            columns.append(Column(tip, height(x["kl_mean"]), label))
        yield Plot("KL by position", "position in the text", columns, ticks, True)


def _edge(value: Any) -> str:
    return f"{value:.2g}".replace("e-0", "e-") if is_number(value) else ""
