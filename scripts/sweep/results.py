"""What came of each type, stored as JSON and summed up."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path

from .entries import entries

LEAST_SHARE = 0.8  # of the weights in the text blocks' matrices
# The share of the built types that must pass.
MARKS = {("text", "vision"): Fraction(137, 144), ("audio", "pooling"): Fraction(29, 36)}
_FAULTS = {
    "failure": "Types that do not pass",
    "damage_missed": "Types that pass, but whose doubled scale was not found",
    "reload_fault": "Types that pass, but whose output transformers does not run",
}


@dataclass
class Failure:
    stage: str
    cause: str
    message: str
    frames: list[str] = field(default_factory=list)


@dataclass
class Result:
    name: str
    kind: str
    passed: bool = False
    not_built: str = ""  # the package that transformers lacks
    lacks: str = ""  # why it could not be given audio
    failure: Failure | None = None
    share: float | None = None
    left: list[str] = field(default_factory=list)
    damaged: str = ""  # the scale that was doubled
    damage_missed: Failure | None = None
    reload_fault: Failure | None = None
    warnings: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    cpu_seconds: float = 0.0


def write(results: Iterable[Result], path: Path) -> None:
    """A line for each type, without its empty fields."""
    rows = ({k: x for k, x in asdict(result).items() if x or k == "passed"} for result in results)
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n", encoding="utf-8")


def read(paths: Iterable[Path]) -> list[Result]:
    """In the order of types.toml. A type's result in a later file replaces an earlier one."""
    found = {}
    for path in paths:
        for row in json.loads(path.read_text("utf-8")):
            faults = {key: Failure(**row[key]) for key in _FAULTS if key in row}
            found[row["name"]] = Result(**row | faults)
    return [found[name] for name in entries() if name in found]


def counts(results: Sequence[Result], kinds: Sequence[str]) -> tuple[int, int]:
    """How many passed, and how many were tried."""
    tried = [x for x in results if x.kind in kinds and not x.not_built]
    return sum(x.passed for x in tried), len(tried)


def meets_marks(results: Sequence[Result]) -> bool:
    scores = [(*counts(results, kinds), mark) for kinds, mark in MARKS.items()]
    enough = all(passed >= mark * tried for passed, tried, mark in scores)
    return enough and any(x.passed for x in results) and not any(x.damage_missed for x in results)


def summary(results: Sequence[Result]) -> Iterator[str]:
    for key, title in _FAULTS.items():
        causes: dict[str, dict[str, Failure]] = {}
        for result in results:
            if fault := getattr(result, key):
                causes.setdefault(f"{fault.stage}, {fault.cause}", {})[result.name] = fault
        if causes:
            yield f"{title}:"
        for cause, faults in sorted(causes.items(), key=lambda item: -len(item[1])):
            name, fault = next(iter(faults.items()))
            yield f"  {cause} ({len(faults)}): {' '.join(faults)}"
            yield f"      {name}: {fault.message[:240]}"
    yield from (f"{x.name} was not built: {x.not_built}" for x in results if x.not_built)
    yield from (f"{x.name} was given no audio: {x.lacks}" for x in results if x.lacks)
    for kinds, mark in MARKS.items():
        passed, tried = counts(results, kinds)
        if tried:
            yield f"{' and '.join(kinds)}: {passed} of {tried} pass; the mark is {mark}"
