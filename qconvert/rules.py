"""The table of findings, which rules.toml holds, and the one way to make a finding."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from qconvert.findings import Blame, Finding, Severity, Subject


@dataclass(frozen=True)
class Rule:
    severity: list[Severity]
    meaning: str
    fix: str
    subject: Subject = "checkpoint"
    repairable: bool = False


@dataclass(frozen=True)
class LoggedError:
    """How a rule's fault shows in a server's log. docs/extending.md describes each key."""

    code: str
    blame: list[Blame]
    texts: dict[str, str]  # each with its source
    cause: str
    cure: list[str]
    sglang_cure: list[str] = field(default_factory=list)
    when: dict[str, str] = field(default_factory=dict)
    unless: dict[str, str] = field(default_factory=dict)
    case: str = ""
    served: list[dict[str, Any]] = field(default_factory=list)
    confirmed_by: list[str] = field(default_factory=list)
    shows_in_files: bool = False
    is_vague: bool = False
    is_general: bool = False
    is_survivable: bool = False
    is_symptom: bool = False
    may_warn: bool = False


@cache
def sections() -> list[dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["section"]


def rules_in(section: dict[str, Any]) -> dict[str, Rule]:
    return {code: Rule(**row) for code, row in section.items() if isinstance(row, dict)}


@cache
def table() -> dict[str, Rule]:
    return {code: rule for section in sections() for code, rule in rules_in(section).items()}


@cache
def error_topics() -> list[dict[str, Any]]:
    """Apart from rules.toml, so that no other command has to parse them."""
    files = sorted(Path(__file__).with_name("error_texts").glob("*.toml"))
    return [tomllib.loads(file.read_text("utf-8")) for file in files]


@cache
def logged_errors() -> list[LoggedError]:
    return [LoggedError(**row) for topic in error_topics() for row in topic["error"]]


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
