"""A finding: one thing that is wrong or worth knowing, where it is, and what to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
Subject = Literal["checkpoint", "machine", "server", "qconvert"]
Blame = Literal["checkpoint", "flags", "release", "machine"]  # `explain` tells two more apart

SUBJECT_OF: dict[Blame, Subject] = {
    "checkpoint": "checkpoint",
    "flags": "server",
    "release": "server",
    "machine": "machine",
}
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
MAX_PLACES_LISTED = 20
QUANTIZE_AGAIN = "quantize the original model again"


@dataclass(frozen=True)
class Finding:
    """`code` is stable, and has a rule in rules.toml.

    A fault seen in `count` places is one finding: `where` and `message` describe the first,
    and `also` names the next few.
    """

    code: str
    severity: Severity
    where: str
    message: str
    fix: str
    subject: Subject = "checkpoint"
    count: int = 1
    also: tuple[str, ...] = ()


def finding_from(fields: Mapping[str, Any]) -> Finding:
    """The inverse of `asdict`, after a passage through JSON."""
    return Finding(**{**fields, "also": tuple(fields["also"])})


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each kind of fault, errors first."""
    merged: dict[tuple[str, Severity], Finding] = {}
    for finding in dict.fromkeys(findings):
        key = (finding.code, finding.severity)
        if first := merged.get(key):
            also = (*first.also, finding.where, *finding.also)[:MAX_PLACES_LISTED]
            finding = replace(first, count=first.count + finding.count, also=also)
        merged[key] = finding
    return sorted(merged.values(), key=lambda finding: SEVERITIES.index(finding.severity))


def has_fault(findings: Iterable[Finding]) -> bool:
    """An error, other than that the server does not load a format which can still be judged."""
    return any(x.severity == "error" and x.code != "format-unserved" for x in findings)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)
