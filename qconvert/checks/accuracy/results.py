"""A report's `task`, from the two models' sheets, and its findings. Imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qconvert import rules
from qconvert.checks.accuracy.requests import Marked, Sheet
from qconvert.checks.accuracy.tally import marks, rows_to_rule_out, tally
from qconvert.findings import Finding, Severity
from qconvert.reports.accuracy.lines import points

_MISSED_ROWS = 5
_KEPT_CHARACTERS = 2000  # of a prompt's end


def task_of(ours: Sequence[Sheet], theirs: Sequence[Sheet] | None, on: str) -> dict[str, Any]:
    """`on` says what answered for the checkpoint. The first figures are over all parts' rows."""
    others = {x.name: x for x in theirs or ()}
    pairs = [_paired(x, others.get(x.name), theirs is not None) for x in ours]
    parts = [_part(*pair) for pair in pairs]
    right, expected = ("".join(x[key] or "" for x in parts) for key in ("right", "reference_right"))
    changed, missed = [], list[dict[str, Any]]()
    for sheet, other in pairs:
        most = len(missed) + _MISSED_ROWS
        for at, row in enumerate(sheet.rows):
            original = other.rows[at] if other else None
            if original and original.is_right != row.is_right:
                change = "gained" if row.is_right else "lost"
                changed.append({"change": change, **_exchange(sheet, row, original)})
            elif not row.is_right and len(missed) < most:
                missed.append(_exchange(sheet, row, original))
    return tally(right, None if theirs is None else expected) | {
        "answered_by": on,
        "parts": parts,
        "changed": sorted(changed, key=lambda x: x["change"] != "lost"),
        "missed": missed,
    }


def _paired(sheet: Sheet, other: Sheet | None, is_compared: bool) -> tuple[Sheet, Sheet | None]:
    """A metric that is 0 or 1 for only one of the models is no accuracy."""
    if not is_compared:
        return sheet, None
    other = other or Sheet(sheet.name, None, [])
    if (other.metric, len(other.rows)) == (sheet.metric, len(sheet.rows)):
        return sheet, other
    return replace(sheet, metric=None, rows=[]), replace(other, metric=None, rows=[])


def _part(sheet: Sheet, other: Sheet | None) -> dict[str, Any]:
    expected = marks([row.is_right for row in other.rows]) if other else None
    return {
        "name": sheet.name,
        "metric": sheet.metric,
        **tally(marks([row.is_right for row in sheet.rows]), expected),
        "replies_cut": sum(row.is_cut for row in sheet.rows),
        "reference_replies_cut": other and sum(row.is_cut for row in other.rows),
        "prompts_cut": sheet.prompts_cut,
        "metrics": sheet.metrics,
        "reference_metrics": other and other.metrics,
    }


def _exchange(sheet: Sheet, row: Marked, original: Marked | None) -> dict[str, Any]:
    return {
        "part": sheet.name,
        "place": row.place,
        "prompt": "..." * (len(row.prompt) > _KEPT_CHARACTERS) + row.prompt[-_KEPT_CHARACTERS:],
        "answer": row.answer,
        "reply": row.reply,
        "reference_reply": original and original.reply,
        "is_cut": row.is_cut or bool(original and original.is_cut),
    }


def check_task(task: Mapping[str, Any]) -> Iterator[Finding]:
    """What makes its figures say less than they seem to. No message quotes the user's rows."""
    for part in task["parts"]:
        name, rows = part["name"], part["rows"]
        if part["reference_accuracy"] == 0:
            message = (
                f"the reference gets none of the {rows:,} rows right, so no loss could have shown"
            )
            yield rules.finding("accuracy-reference-zero", name, message)
        ours, theirs = part["replies_cut"], part["reference_replies_cut"]
        if ours or theirs:
            changed = sum(x["is_cut"] for x in task["changed"] if x["part"] == name)
            message = f"the token limit cut {ours:,} of the {rows:,} replies"
            message += f", and {theirs or 0:,} of the reference's" * (theirs is not None)
            message += f"; that may be why {changed:,} changed" * bool(changed)
            severity: Severity = "warning" if changed else "note"
            yield rules.finding("accuracy-replies-cut", name, message, severity=severity)
        if count := part["prompts_cut"]:
            message = f"{count:,} prompts lost their start, as in the harness, to fit the context"
            yield rules.finding("accuracy-prompts-cut", name, message)


def check_drop(task: Mapping[str, Any], limit: float) -> Iterator[Finding]:
    """Each part must meet the limit, or a large one would hide the loss on a small one."""
    for part in (x for x in task["parts"] if x["interval"]):
        lost, gained, rows = part["lost"], part["gained"], part["rows"]
        least, most = -part["interval"][1], -part["interval"][0]
        gate = f"--max-drop {limit:g} ({points(limit)})"
        if lost - gained > limit * rows * (1 + 1e-9):
            message = (
                f"accuracy fell from {part['reference_accuracy']:.1%} to {part['accuracy']:.1%}, "
                f"by {points(-part['difference'])}, which is more than {gate}"
            )
            message += "; with so few rows, that may be chance" * (least <= limit)
            yield rules.finding("accuracy-below-limit", part["name"], message)
        elif most > limit:
            needed = rows_to_rule_out(limit, lost, gained, rows)
            message = (
                f"these rows meet {gate}, but {rows:,} are too few to tell whether others would: "
                f"the fall may be up to {points(most)}"
            )
            message += f". About {needed:,} rows like these would tell" if needed else ""
            yield rules.finding("accuracy-too-few-rows", part["name"], message)


def ungated(task: Mapping[str, Any]) -> list[str]:
    """Lines for a report's `skipped`, if it was to meet `--max-drop`."""
    return [
        f"the gate max_drop for {part['name']}: "
        + ("the reference gets no row right" if part["rows"] else "its rows are not right or wrong")
        for part in task["parts"]
        if not part["rows"] or part["reference_accuracy"] == 0
    ]
