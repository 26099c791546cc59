"""The table of findings, which rules.toml holds, and the one way to make a finding."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from qconvert.findings import Finding, Severity, Subject


@dataclass(frozen=True)
class Rule:
    severity: list[Severity]
    meaning: str
    fix: str
    subject: Subject = "checkpoint"
    repairable: bool = False


@cache
def sections() -> list[dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["section"]


def rules_in(section: dict[str, Any]) -> dict[str, Rule]:
    return {code: Rule(**row) for code, row in section.items() if isinstance(row, dict)}


@cache
def table() -> dict[str, Rule]:
    return {code: rule for section in sections() for code, rule in rules_in(section).items()}


def finding(
    code: str,
    where: str,
    message: str,
    fix: str | None = None,
    *,
    severity: Severity | None = None,
    subject: Subject | None = None,
    count: int = 1,
    also: tuple[str, ...] = (),
) -> Finding:
    """What is not given comes from the code's rule."""
    rule = table()[code]
    severity = severity or rule.severity[0]
    if severity not in rule.severity:
        raise ValueError(f"rules.toml does not allow {code} the severity {severity}")
    return Finding(
        code, severity, where, message, fix or rule.fix, subject or rule.subject, count, also
    )
