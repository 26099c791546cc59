"""The result of `compare`: a report for each candidate, and the one to take."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import PurePath
from typing import Any

from qconvert.reports.report import REPORT_FORMAT, Report, Verdict, now

# By a sample's key in a report. Embedders and regressors give no probabilities, and so no KL.
LOSSES = {"kl_mean": "KL", "cosine_distance": "1 - cosine", "score_error": "logit error"}


@dataclass(frozen=True)
class Loss:
    """The true mean lies within `margin` of `mean`, at 95%. One sample gives no error."""

    key: str
    mean: float
    stderr: float | None
    margin: float | None

    @property
    def label(self) -> str:
        return LOSSES[self.key]

    def __str__(self) -> str:
        return f"{self.mean:.3g}" + ("" if self.stderr is None else f" +- {self.stderr:.2g}")


@dataclass
class Standing:
    """`path` is as it was given. `same_as` is the first candidate that is the same checkpoint."""

    path: str
    name: str
    loss: Loss | None
    same_as: int
    reason: str = ""


@dataclass(frozen=True)
class Pair:
    """Two candidates, by their places. Each `difference` is the second's less the first's.

    With no `samples` in common, only their accuracies are paired.
    """

    first: int
    second: int
    samples: int
    difference: float | None
    stderr: float | None
    is_distinct: bool
    accuracy: dict[str, Any] | None


@dataclass
class Comparison:
    """`standings` go with `candidates`, and `pick` is the place of the recommended one."""

    candidates: list[Report]
    standings: list[Standing]
    pick: int | None
    pairs: list[Pair]
    gates: dict[str, float]
    reference: str | None
    reference_bytes: int | None
    notes: list[str] = field(default_factory=list)
    created: str = field(default_factory=now, compare=False)

    @property
    def recommended(self) -> str | None:
        return None if self.pick is None else self.standings[self.pick].path

    @property
    def verdict(self) -> Verdict:
        if self.pick is not None:
            return "pass"
        return "fail" if any(x.verdict == "fail" for x in self.candidates) else "incomplete"

    @property
    def evidence(self) -> list[str]:
        """The pick's, or else what any candidate has."""
        reports = self.candidates if self.pick is None else [self.candidates[self.pick]]
        return list(dict.fromkeys(kind for x in reports for kind in x.evidence))

    @property
    def reports(self) -> dict[str, Report]:
        return {x.path: report for x, report in zip(self.standings, self.candidates, strict=True)}

    @property
    def model_task(self) -> str | None:
        return next((x.model_task for x in self.candidates if x.model_task), None)

    @property
    def loss_limit(self) -> float | None:
        """The gate on the loss, in the terms of `Loss.mean`."""
        least = self.gates.get("min_cosine")
        return self.gates.get("max_kl") if least is None else 1 - least

    def pair(self, first: int, second: int) -> Pair | None:
        """Of their losses, in this order."""
        first, second = self.standings[first].same_as, self.standings[second].same_as
        for x in self.pairs:
            if {x.first, x.second} == {first, second} and x.difference is not None:
                difference = x.difference if x.first == first else -x.difference
                return replace(x, first=first, second=second, difference=difference, accuracy=None)
        return None

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "verdict": self.verdict,
            "recommended": self.recommended,
            "notes": self.notes,
            "standings": list(map(asdict, self.standings)),
            "pairs": list(map(asdict, self.pairs)),
            "gates": self.gates,
            "reference": self.reference,
            "reference_bytes": self.reference_bytes,
            "evidence": self.evidence,
            "created": self.created,
            "candidates": [x.to_dict() for x in self.candidates],
        }


def short_names(paths: Sequence[str]) -> list[str]:
    """As few of each path's last parts as tell it from the others."""

    def end(path: str, count: int) -> str:
        return str(PurePath(*PurePath(path).parts[-count:]))

    def name(path: str) -> str:
        others = [x for x in paths if x != path]
        counts = range(1, len(PurePath(path).parts))
        unique = (n for n in counts if all(end(x, n) != end(path, n) for x in others))
        return end(path, count) if (count := next(unique, 0)) else path

    return list(map(name, paths))
