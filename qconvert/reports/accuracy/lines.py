"""The accuracy in a few lines, and the changed answers side by side."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells, set_cell_size

from qconvert.reports.text import printable
from qconvert.thresholds import ACCURACY_CONFIDENCE, TELLING_DROP

Task = Mapping[str, Any]

_ROWS_SHOWN, _ROWS_SHOWN_VERBOSE = 3, 50
_WIDTH = 100
_COLUMN = (_WIDTH - 5) // 2
_REPLY_LINES = 4


def points(share: float) -> str:
    figure = f"{100 * share:.3g}"
    return f"{figure} point{'s' * (figure != '1')}"


def accuracy_lines(task: Task | None) -> Iterator[str]:
    for first, *others in _told(task):
        yield from (first, *(f"  {x}" for x in others))


def sentences(task: Task | None) -> Iterator[str]:
    """The same, as one line for each part."""
    return map("; ".join, _told(task))


def _told(task: Task | None) -> Iterator[list[str]]:
    who = " on the server" * bool(task and task["answered_by"] == "server")
    for part in task["parts"] if task else ():
        title = f"{part['name']}{who}"
        if not part["rows"]:
            yield [f"{title}: none, since its rows are not right or wrong", other_metrics(part)]
            continue
        line = f"{title}: {part['accuracy']:.1%} of {part['rows']:,} rows by {part['metric']}"
        if part["interval"] is None:
            yield [f"{line}; no original was asked"]
            continue
        moved = f"{part['lost']:,} lost, {part['gained']:,} gained: {change(part)}"
        yield [f"{line}, and the original {part['reference_accuracy']:.1%}", moved, meaning(part)]


def change(part: Task) -> str:
    low, high = (100 * x for x in part["interval"])
    interval = f"{ACCURACY_CONFIDENCE:.0%} interval {low:+.1f} to {high:+.1f}"
    return f"{100 * part['difference']:+.1f} points ({interval})"


def meaning(part: Task) -> str:
    if not part["reference_accuracy"]:
        return "this tells nothing of the loss, since the original gets no row right"
    if part["interval"][1] < 0:
        return "the fall is more than chance"
    if not part["too_few_rows"]:
        return f"any fall is under {points(TELLING_DROP)}"
    needed = part["rows_needed"]
    return f"too few rows to tell a fall of {points(TELLING_DROP)}; that takes about {needed:,}"


def other_metrics(part: Task) -> str:
    theirs = part["reference_metrics"] or {}
    return ", ".join(
        f"{key} {value:.5g}" + (f" (original {theirs[key]:.5g})" if key in theirs else "")
        for key, value in part["metrics"].items()
    )


def brief(task: Task | None) -> str:
    """For a table's cell."""
    if not (task and task["rows"]):
        return "-"
    moved = "" if task["difference"] is None else f" ({100 * task['difference']:+.1f})"
    return f"{task['accuracy']:.1%}{moved}"


def exchange_lines(task: Task, verbose: bool) -> Iterator[str]:
    """Rows that both get wrong tell whether the scorer suits the replies."""
    count = _ROWS_SHOWN_VERBOSE if verbose else _ROWS_SHOWN
    rows = task["changed"][:count]
    for part in task["parts"]:
        is_zero = 0 in (part["accuracy"], part["reference_accuracy"])
        missed = [x for x in task["missed"] if x["part"] == part["name"]]
        rows += missed if verbose else missed[: int(is_zero)]
    who = "server" if task["answered_by"] == "server" else "checkpoint"
    for row in rows:
        yield _line(f"{row.get('change', 'wrong')}: {place(task, row)}", row["prompt"])
        yield _line("  answer", row["answer"])
        sides = {"original": row["reference_reply"], who: row["reply"]}
        yield from _side_by_side([[x, *_wrapped(y)] for x, y in sides.items() if y is not None])
        yield ""
    if (more := len(task["changed"]) - count) > 0:
        yield f"{more:,} more changed; --json has them all, and --html shows them.\n"


def place(task: Task, row: Task) -> str:
    is_alone = len(task["parts"]) == 1
    return row["place"] if is_alone else f"{row['part']}, {row['place']}"


def _flat(text: str) -> str:
    return " ".join(printable(text).split())


def _line(label: str, text: str) -> str:
    return f"{label}: {_shortened(_flat(text), max(_COLUMN, _WIDTH - len(label) - 2))}"


def _shortened(text: str, width: int) -> str:
    """Both ends stay, since a question and a result are often last."""
    half = (width - 5) // 2
    return text if len(text) <= width else f"{text[:half]} ... {text[-half:]}"


def _wrapped(reply: str) -> list[str]:
    lines = textwrap.wrap(_shortened(_flat(reply), (_COLUMN - 5) * _REPLY_LINES), _COLUMN)
    return [x for line in lines for x in chop_cells(line, _COLUMN)] or ["(no answer)"]


def _side_by_side(columns: Sequence[Sequence[str]]) -> Iterator[str]:
    width = max(map(cell_len, columns[0]))
    for first, *others in zip_longest(*columns, fillvalue=""):
        yield ("  | " + " | ".join([set_cell_size(first, width), *others])).rstrip()
