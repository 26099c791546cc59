"""Whose fault it is that a server died or hangs, by its log."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert import rules
from qconvert.checks.logs.run import explain_log
from qconvert.checks.logs.secrets import without_secrets
from qconvert.checks.serve.process import TIMEOUT_VARIABLE
from qconvert.errors import QconvertError
from qconvert.findings import Finding, Subject
from qconvert.reports.text import printable
from qconvert.servers.base import Release
from qconvert.servers.versions import names_version, parse_server

_NOT_RUN = (126, 127)  # as a shell says that it found no program
_SIGNALLED = 128
_LAST_BYTES = 4096
_LONGEST_QUOTE = 300


@dataclass(frozen=True)
class Failure:
    """The finding is an error only if the files cannot be served as the report would say."""

    finding: Finding
    is_explained: bool
    release: Release | None


def diagnose(
    log: Path,
    trouble: str | None,
    status: int | None,
    was_probed: bool,
    checkpoint: str,
    targets: Sequence[str],
) -> Failure:
    """`status` is None for a server that still runs, in spite of its `trouble`."""
    with log.open("rb") as stream:
        told = explain_log(stream, model=checkpoint)
    quoted = told.first_error or _last_line(log)
    if status in _NOT_RUN and not was_probed and not told.findings:
        raise QconvertError(f"the server could not be run: {quoted}", "correct its command")
    what = trouble if status is None else f"{_ending(status)} {_when(was_probed)}"
    code = "server-not-ready" if status is None else "server-died"
    release = parse_server(told.server) if names_version(told.server) else None
    subject: Subject
    if told.findings and not told.is_general:  # a likely cause is no ground for a verdict
        cause, faults = told.findings[0], list(told.at_fault)
        message = f"the server {what}: {cause.message}"
        is_elsewhere = bool(told.target and targets) and told.target not in targets
        if _fails_the_files(faults, is_elsewhere):
            return Failure(replace(cause, message=message), True, release)
        message += f" (on {told.target}, which is not the target)" * is_elsewhere
        subject = "machine" if "machine" in faults or is_elsewhere else "server"
        return Failure(
            rules.finding(code, str(log), message, cause.fix, subject=subject), True, release
        )
    is_killed = status == _SIGNALLED + signal.SIGKILL
    part = "first error" if told.first_error else "last line"
    unknown = f"Its log names no cause that qconvert knows, and its {part} is: {quoted}"
    message = f"the server {what}. {unknown if quoted else 'Its log is empty'}"
    fix = None
    if is_killed:
        fix = "free some memory: the kernel ends a process in this way when none is left"
    elif status is None and not was_probed:
        fix = f"read its log; if it was only slow, raise {TIMEOUT_VARIABLE} (seconds)"
    subject = "machine" if is_killed else "server"
    return Failure(rules.finding(code, str(log), message, fix, subject=subject), is_killed, release)


def _fails_the_files(at_fault: Sequence[str], is_elsewhere: bool) -> bool:
    """The likeliest comes first. On another GPU than the target, only broken files count."""
    if is_elsewhere:
        return at_fault[0] == "checkpoint" and not {"machine", "release"} & set(at_fault)
    if at_fault[0] == "flags":  # such as a tp that its widths do not suit
        return "checkpoint" in at_fault and "machine" not in at_fault
    return at_fault[0] in ("checkpoint", "release")


def _ending(status: int) -> str:
    if status - _SIGNALLED in signal.valid_signals():
        return (
            f"was ended by signal {status - _SIGNALLED} ({signal.strsignal(status - _SIGNALLED)})"
        )
    return f"exited with status {status}"


def _when(was_probed: bool) -> str:
    return "during the probes" if was_probed else "before it could be probed"


def _last_line(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - _LAST_BYTES))
        lines = stream.read().decode(errors="replace").strip().splitlines()
    return printable(without_secrets(lines[-1]))[:_LONGEST_QUOTE] if lines else ""
