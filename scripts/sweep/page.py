"""The table of types in docs/models.md, from the results that are stored beside this file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import results
from .results import Failure, Result

PAGE = Path(__file__).parents[2] / "docs/models.md"
STORED = Path(__file__).with_name("results.json")
START = "<!-- scripts/sweep writes from here to the next comment. -->"
END = "<!-- The end of what scripts/sweep writes. -->"
_KINDS = {
    "text": "Text",
    "vision": "Vision",
    "audio": "Audio",
    "pooling": "Embedders, rerankers and classifiers",
}


def table(found: Sequence[Result]) -> str:
    lines = ["| Kind | Pass | The types that pass |", "|---|---|---|"]
    for kind, title in _KINDS.items():
        passed, tried = results.counts(found, [kind])
        names = ", ".join(f"`{x.name}`" for x in found if x.kind == kind and x.passed)
        lines.append(f"| {title} | {passed} of {tried} | {names} |")
    limits: dict[str, list[str]] = {}
    for result in found:
        for limit in _limits(result):
            limits.setdefault(limit, []).append(f"`{result.name}`")
    if limits:
        lines += ["", "| Limit | Types |", "|---|---|"]
        lines += [f"| {limit} | {', '.join(names)} |" for limit, names in sorted(limits.items())]
    return "\n".join(lines)


def _limits(result: Result) -> list[str]:
    stage = result.failure.stage if result.failure else ""
    limits = {
        "Not tried, because transformers needs a further package to build it": result.not_built,
        f"Does not pass: it stops at {stage}": result.failure,
        "Passes, but was tried without audio only": result.passed and result.lacks,
        "Passes, but a doubled scale was not found": result.damage_missed,
        "Passes, but transformers cannot run the output": result.reload_fault,
    }
    return [limit for limit, holds in limits.items() if holds]


def with_table(text: str, found: Sequence[Result]) -> str:
    before, start, rest = text.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the page needs the lines {START} and {END}")
    return f"{before}{START}\n\n{table(found)}\n\n{END}{after}"


def store_and_write(found: Sequence[Result]) -> None:
    text = with_table(PAGE.read_text("utf-8"), found)
    results.write(map(_lasting, found), STORED)
    PAGE.write_text(text, encoding="utf-8")


def _lasting(result: Result) -> Result:
    """Without the paths and the figures that differ from one machine to the next."""

    def bare(fault: Failure | None) -> Failure | None:
        return Failure(fault.stage, fault.cause, "") if fault else None

    return replace(
        result,
        failure=bare(result.failure),
        damage_missed=bare(result.damage_missed),
        reload_fault=bare(result.reload_fault),
        left=[],
        warnings={},
        skipped=[],
        metrics={},
        cpu_seconds=0.0,
    )
