"""The candidates side by side, as the terminal and the HTML page show them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.reports.compare.result import Comparison
from qconvert.reports.report import Report
from qconvert.reports.serving import card_label, on_cards, tightest_card
from qconvert.reports.text import size

ORIGINAL = "(original)"
_NONE = "-"
_MOST_PLACES = 7
_WRECKED = 10  # the places of such a loss would only widen the table

Entry = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    """`at` is the candidate's place, and None for the original. `cells` are by their titles."""

    at: int | None
    name: str
    verdict: str
    cells: dict[str, str]
    reason: str = ""


@dataclass(frozen=True)
class Table:
    titles: list[str]
    rows: list[Row]
    caption: str


def headline(result: Comparison) -> str:
    count = len({x.same_as for x in result.standings})
    if result.recommended is not None:
        return f"take {result.recommended}"
    what = "meets every gate" if result.verdict == "fail" else "was checked in full"
    return f"none of the {count} candidates {what}" if count > 1 else f"no candidate {what}"


def table_of(result: Comparison) -> Table:
    """A column in which no candidate has anything is left out."""
    entries = [tightest_card(x.capacity) for x in result.candidates]
    tp, base = _equal_cards(result, entries), _base(result)
    loss = next((x.loss.label for x in result.standings if x.loss), "KL")
    versus = "vs pick" if base == result.pick else "vs best"
    rows = []
    for at, (report, entry) in enumerate(zip(result.candidates, entries, strict=True)):
        standing, speed = result.standings[at], (report.endpoint or {}).get("speed")
        cells = {
            "size": size(report.sizes["checkpoint"]) if report.sizes else _NONE,
            **_room(entry and entry["after"], tp),
            "kernel": _kernel(report),
            loss: _decimal(standing.loss.mean, 2) if standing.loss else _NONE,
            versus: _versus(result, base, at),
            "accuracy": _percent((report.task or {}).get("accuracy")),
            "tokens/s": f"{speed['tokens_per_second']:,.1f}" if speed else _NONE,
        }
        verdict = "pick" if at == result.pick else report.verdict
        rows.append(Row(at, standing.name, verdict, cells, standing.reason))
    titles = [x for x in rows[0].cells if x == "size" or any(y.cells[x] != _NONE for y in rows)]
    card = next(filter(None, entries), None)
    if result.reference_bytes:
        tasks = (x.task["reference_accuracy"] for x in result.candidates if x.task)
        own = {"size": size(result.reference_bytes), "accuracy": _percent(next(tasks, None))}
        cells = dict.fromkeys(titles, "") | own | _room(card and card["before"], tp)
        rows.insert(0, Row(None, ORIGINAL, "", cells))
    caption = list(_caption(titles, card, tp, loss, versus))
    if any(x.targets for x in result.candidates):  # they were judged for no GPU
        caption.append("--target adds the cards needed, the cache and the kernel.")
    return Table(titles, rows, " ".join(caption))


def _caption(titles: list[str], card: Entry | None, tp: int, loss: str, vs: str) -> Iterator[str]:
    if card:
        example = " (an example; name yours in --target)" * card["is_example"]
        cache = f", and the tokens of cache on {on_cards(tp)}" * ("cache" in titles)
        yield f"For {card_label(card)}{example}: the cards needed{cache}. Both are estimates."
    if vs in titles:
        yield f"'{vs}' is the difference in {loss}, with its standard error, paired by sample."
    if "tokens/s" in titles:
        yield "The speed was measured on the real server, for one request at a time."


def _equal_cards(result: Comparison, entries: list[Entry | None]) -> int:
    """The fewest that serve all the candidates, or most of them, from the tp asked for."""
    least = min((x.tp for x in result.candidates if x.capacity), default=1)
    sizes = [int(tp) for x in entries if x for tp in x["after"]["by_tp"] if int(tp) >= least]
    return max(sorted(sizes), key=sizes.count, default=least)


def _room(side: Entry | None, tp: int) -> dict[str, str]:
    if not side:
        return {"cards": _NONE, "cache": _NONE}
    tokens = side["by_tp"].get(str(tp), 0)
    return {
        "cards": str(side["cards"] or "none"),
        "cache": _NONE if tokens is None else _count(tokens) if tokens else "none",
    }


def _count(tokens: int) -> str:
    value = float(f"{tokens:.3g}")
    unit, letter = next(x for x in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")) if value >= x[0])
    return f"{value / unit:.3g}{letter}"


def _kernel(report: Report) -> str:
    """The worst, over a mix's schemes and a fleet's members."""
    kernels = [x for member in report.fleet for x in member["kernels"]] or report.kernels
    if not kernels:
        return "16-bit" if report.target and report.dtype and not report.schemes else _NONE
    modes = {x["mode"] for x in kernels}
    if None in modes:
        return "none"
    if any(x.code == "scheme-fallback" for x in report.findings):
        return "fallback"
    return str(modes.pop()) if len(modes) == 1 else "mixed"


def _base(result: Comparison) -> int | None:
    """What the others are paired with: the pick, or else the one that loses least."""
    losses = {at: x.loss.mean for at, x in enumerate(result.standings) if x.loss}
    return (
        result.pick if result.pick in losses else min(losses, key=losses.__getitem__, default=None)
    )


def _versus(result: Comparison, base: int | None, at: int) -> str:
    pair = None if base is None else result.pair(base, at)
    if pair is None or pair.difference is None:
        return _NONE
    error = "" if pair.stderr is None else f"+-{_decimal(pair.stderr, 1)}"
    return "+" * (pair.difference >= 0) + _decimal(pair.difference, 2) + error


def _decimal(value: float, digits: int) -> str:
    """Four places, or more to show those `digits`: a large model in 8 bits loses very little."""
    if abs(value) >= _WRECKED:
        return f"{value:.3g}"
    places = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{min(max(places, 4), _MOST_PLACES)}f}"


def _percent(share: float | None) -> str:
    return _NONE if share is None else f"{share:.1%}"
