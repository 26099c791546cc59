"""Whose fault it is that a server died or hangs, by its log."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert import rules
from qconvert.checks.serve.process import TIMEOUT_VARIABLE
from qconvert.errors import QconvertError
from qconvert.findings import Finding, Subject
from qconvert.reports.text import printable
from qconvert.servers.base import Release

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
    quoted = _last_line(log)
    if status in _NOT_RUN and not was_probed:
        raise QconvertError(f"the server could not be run: {quoted}", "correct its command")
    what = trouble if status is None else f"{_ending(status)} {_when(was_probed)}"
    code = "server-not-ready" if status is None else "server-died"
    release = None
    subject: Subject
    is_killed = status == _SIGNALLED + signal.SIGKILL
    message = f"the server {what}, and its log names no cause that qconvert knows"
    message += f": {quoted}" if quoted else ": it is empty"
    fix = None
    if is_killed:
        fix = "free some memory: the kernel ends a process in this way when none is left"
    elif status is None and not was_probed:
        fix = f"read its log; if it was only slow, raise {TIMEOUT_VARIABLE} (seconds)"
    subject = "machine" if is_killed else "server"
    return Failure(rules.finding(code, str(log), message, fix, subject=subject), is_killed, release)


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
    return printable(lines[-1])[:_LONGEST_QUOTE] if lines else ""
