"""From the bytes of a log to its explanation."""

import re
from dataclasses import replace
from functools import cache, partial
from typing import IO, Any

from qconvert import rules
from qconvert.checks.logs.blame import weighed
from qconvert.checks.logs.condense import condense
from qconvert.checks.logs.cures import filled, spelled_for
from qconvert.checks.logs.facts import PHRASES, Setup, facts_in, setup_at
from qconvert.checks.logs.first_cause import FirstError, Match, first_cause
from qconvert.checks.logs.known_faults import known_fault
from qconvert.checks.logs.lines import lines_of
from qconvert.checks.logs.messages import Message, messages_of
from qconvert.checks.logs.patterns import longest_part
from qconvert.checks.logs.secrets import secrets_in, without_secrets
from qconvert.findings import SUBJECT_OF, Severity
from qconvert.options import flag
from qconvert.reports.explanation import Explanation
from qconvert.rules import LoggedError
from qconvert.servers.base import Release
from qconvert.targets.gpus import Target

_ANY_ERROR = ("Traceback", "Error", "Exception")
_QUOTED_CHARACTERS = 240
_CONTEXT_CHARACTERS = 80
_ANNOUNCES = re.compile(r":$|validation errors? for \w+$")
# Backticks would end a command where it is quoted, and a variable is not known here.
_NO_MODEL = re.compile(r"[`\n]|^\$|^\{")


def explain_log(
    stream: IO[bytes],
    model: str | None = None,
    server: Release | None = None,
    target: Target | None = None,
    tp: int | None = None,
) -> Explanation:
    """The keywords are what the caller knows better than the log."""
    return read_log(stream, model, server, target, tp)[0]


def read_log(
    stream: IO[bytes],
    model: str | None = None,
    server: Release | None = None,
    target: Target | None = None,
    tp: int | None = None,
) -> tuple[Explanation, LoggedError | None, Setup]:
    """Also gives the row that was recognised, and how the server was run."""
    texts = (
        longest_part(x) for row in rules.logged_errors() if not row.is_general for x in row.texts
    )
    condensed = condense(stream, (*texts, *_ANY_ERROR, *PHRASES))
    messages = messages_of(lines_of(condensed.passages))
    facts = facts_in(messages)
    secrets = secrets_in("\n".join(dict.fromkeys(x.text for x in messages)))
    hide = partial(without_secrets, known=secrets)
    given: dict[str, Any] = {"model": model, "release": server, "target": target, "tp": tp}
    given["server"] = server and server.name

    @cache
    def setup_of(number: int) -> Setup:
        setup = setup_at(facts, number)
        if _NO_MODEL.search(setup.model) or hide(setup.model) != setup.model:
            setup = replace(setup, model="")
        return replace(setup, **{name: x for name, x in given.items() if x})

    cause = first_cause(messages, setup_of)
    setup = setup_of(cause.message.number if cause else messages[-1].number if messages else 0)
    explanation = Explanation(
        server=str(setup.release or setup.server) or None,
        gpu=hide(setup.gpu) or None,
        target=setup.target.name if setup.target else None,
        tp=setup.tp,
        model=setup.model or None,
        flags={flag(name): hide(x) for name, x in spelled_for(setup.server, setup.flags).items()},
        skipped=["parts of the log's middle: it has too many errors"] * condensed.is_cut,
    )
    if isinstance(cause, FirstError):
        explanation.first_error = _quote(cause.message, 0, secrets)
        explanation.line, explanation.is_cascade = cause.message.number, cause.is_cascade
    if not isinstance(cause, Match):
        return explanation, None, setup

    row = weighed(cause.row, setup, cause.message.innermost)
    line = cause.message.lines[cause.line].number
    explanation.first_error, explanation.line = _quote(cause.message, cause.start, secrets), line
    values = {name: x for name, x in cause.values.items() if hide(x) == x}
    message, fix = known_fault(row, setup) or filled(row, setup, values)
    where, severities = f"line {line}: {explanation.first_error}", rules.table()[row.code].severity
    severity: Severity | None = "error" if "error" in severities else None
    subject = SUBJECT_OF[row.blame[0]]
    finding = rules.finding(row.code, where, message, fix, severity=severity, subject=subject)
    explanation.findings, explanation.at_fault = [finding], list(row.blame)
    explanation.is_general = row.is_general
    return explanation, row, setup


def _quote(message: Message, start: int, secrets: list[str]) -> str:
    """The line in which the error's text starts. Secrets are hidden before it is cut."""
    text = message.text
    line_start = text.rfind("\n", 0, start) + 1
    line, after, *_ = f"{text[line_start:]}\n".split("\n", 2)
    if message.kind == "exception" and _ANNOUNCES.search(line[-_CONTEXT_CHARACTERS:]):
        line = f"{line} {after}"
    skipped = max(0, len(without_secrets(text[line_start:start], secrets)) - _CONTEXT_CHARACTERS)
    line = without_secrets(line, secrets)
    skipped = skipped if len(line) > _QUOTED_CHARACTERS else 0
    quoted = " ".join(line[skipped : skipped + _QUOTED_CHARACTERS].split())
    return "..." * bool(skipped) + quoted + "..." * (len(line) > skipped + _QUOTED_CHARACTERS)
