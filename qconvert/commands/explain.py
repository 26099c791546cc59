"""`explain`: says what a server's log means, and holds that against the checkpoint's files."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from qconvert import rules
from qconvert.checks.logs.facts import Setup
from qconvert.checks.logs.run import read_log
from qconvert.errors import QconvertError, failing_as
from qconvert.findings import SUBJECT_OF
from qconvert.options import ExplainOptions, VerifyOptions, with_keywords
from qconvert.reports.explanation import Explanation
from qconvert.reports.report import Report
from qconvert.rules import LoggedError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)
_ALIASES = {"half": "float16", "bf16": "bfloat16", "float": "float32"}
# Without the GPU and the tensor-parallel size, the files do not refute these.
_OF_THE_DEPLOYMENT = ("shape-unsupported", "tp-indivisible", "scheme-unsupported")
# No release finds a sound file damaged or missing.
_OF_ONE_FILE = ("file-damaged", "file-missing")
_SAME_COPY = "check that the server reads this very copy, and not another mount, revision or cache"


@with_keywords(ExplainOptions)
def explain(options: ExplainOptions) -> Explanation:
    """Explain the log at `log`. It has no findings if no fault was recognised."""
    checkpoint = None if options.checkpoint is None else str(options.checkpoint)
    hint = "give a file with the server's output, or - to read it from stdin"
    with failing_as(f"cannot read {options.log}", hint, *_READ_ERRORS), _open(options.log) as log:
        explanation, row, setup = read_log(log, model=checkpoint)
    if checkpoint is not None:
        explanation.checkpoint = checkpoint
        _hold_against(explanation, row, setup, checkpoint)
    return explanation


def _open(log: str | Path) -> AbstractContextManager[IO[bytes]]:
    if log == "-":
        return nullcontext(sys.stdin.buffer)
    path = Path(log).expanduser()
    opened: IO[bytes] = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
    return opened


def _hold_against(
    explanation: Explanation, row: LoggedError | None, setup: Setup, checkpoint: str
) -> None:
    report = _static_checks(explanation, row, setup, checkpoint)
    codes = (row.code, *row.confirmed_by) if row else ()
    related = [x for x in report.findings if x.code in codes]
    # A warning confirms only what is the same fault: others are true of many sound checkpoints.
    related = [x for x in related if x.severity == "error" or x.code == codes[0]]
    explanation.unrelated = [
        x for x in report.findings if x.severity == "error" and x not in related
    ]
    if row is None:
        return
    first = explanation.findings[0]
    knows_enough = row.code not in _OF_THE_DEPLOYMENT or (setup.target and setup.tp)
    if related:
        explanation.confirmation = "confirmed"
        if {"checkpoint", "release"} <= set(row.blame):  # only the files tell these apart
            shown = {x.subject for x in related}
            narrowed = [x for x in row.blame if x == "flags" or SUBJECT_OF[x] in shown]
            explanation.at_fault = narrowed or explanation.at_fault
        subject = SUBJECT_OF[explanation.at_fault[0]]
        # If the files overturn the log's likeliest answer, its first cure is the wrong one.
        is_overturned = explanation.at_fault[0] != row.blame[0]
        fix = next((x.fix for x in related if is_overturned and x.subject == subject), first.fix)
        explanation.findings = [replace(first, subject=subject, fix=fix), *related]
    elif row.shows_in_files and knows_enough and report.verdict == "pass":
        explanation.confirmation = "refuted"
        is_other_copy = row.code in _OF_ONE_FILE
        explanation.at_fault = ["machine" if is_other_copy else "release"]
        message = (
            f"the log suggests that {first.message}; but {checkpoint} passes the static checks"
        )
        upgrade = f"upgrade the server: `pip install --upgrade {setup.server or 'vllm'}`"
        fix = f"{_SAME_COPY}; " + ("copy it there again" if is_other_copy else f"if so, {upgrade}")
        subject = SUBJECT_OF[explanation.at_fault[0]]
        explanation.findings = [replace(first, message=message, fix=fix, subject=subject)]
    else:
        explanation.confirmation = "undecided"


def _static_checks(
    explanation: Explanation, row: LoggedError | None, setup: Setup, checkpoint: str
) -> Report:
    """For the log's release, GPU and flags. A folder that does not open has that as its fault."""
    from qconvert.commands.verify import verify

    logged = {"quantization": setup.method, **setup.flags}
    flags: dict[str, Any] = {
        name: value
        for name, about in VerifyOptions.declared().items()
        if name in logged and (value := _ALIASES.get(logged[name], logged[name])) in about.choices
    }
    server = str(setup.release or setup.server.replace("vllm", "")) or None
    target = setup.target.name if setup.target else None
    try:
        report = verify(checkpoint, static=True, target=target, tp=setup.tp, server=server, **flags)
    except QconvertError as error:
        if not (folder := Path(checkpoint).expanduser()).exists():
            raise
        return _unopened(explanation, row, folder, error)
    if report.verdict == "incomplete":
        explanation.skipped.append("some checks of the checkpoint: `qconvert verify` says why")
    return report


def _unopened(
    explanation: Explanation, row: LoggedError | None, folder: Path, error: QconvertError
) -> Report:
    """Weights in another format, such as GGUF, may be sound although qconvert cannot read them."""
    is_foreign = folder.is_file() or any(
        x.suffix in (".bin", ".gguf", ".pt", ".pth") for x in folder.iterdir()
    )
    if is_foreign and not any(folder.glob("*.safetensors")):
        explanation.skipped.append(f"the checks of the checkpoint: {error.message}")
        return Report()
    code = "file-missing" if row and row.code == "file-missing" else "file-damaged"
    found = rules.finding(code, str(folder), error.message, error.hint)
    return Report(verdict="fail", findings=[found])
