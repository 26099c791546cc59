"""A job against the same job of an earlier run, sample by sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.checkpoint.json_files import Malformed, loosely, read_table, typed
from qconvert.checks.statistics import standard_error
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.reports.report import REPORT_FORMAT, Report
from qconvert.reports.summary import SUMMARY_FILE

_STANDARD_ERRORS = 2
_LAST_BITS = 1e-9  # of the KL: a mean that was summed in another order is no change
_GIVE_A_SUMMARY = f"give the {SUMMARY_FILE} of an earlier run, or what its --json printed"


@dataclass(frozen=True)
class Measured:
    """`samples` are each one's digest, count of tokens, and mean KL."""

    mode: str
    samples: list[tuple[str, int, float]]

    @property
    def kl(self) -> float:
        return sum(n * kl for _, n, kl in self.samples) / sum(n for _, n, _ in self.samples)


def read_baseline(path: Path) -> dict[str, Measured]:
    """By job."""
    path = path / SUMMARY_FILE if path.is_dir() else path
    if not path.is_file():
        raise QconvertError(f"--baseline: {path} does not exist", _GIVE_A_SUMMARY)
    try:
        content = read_table(path)
        if typed(content, "format", int) > REPORT_FORMAT:
            raise Malformed("a later qconvert wrote it")
        if content.get("dry_run"):
            raise Malformed("it is of a dry run")
        jobs = typed(content, "jobs", list)
        return {typed(job, "name", str): _measured(typed(job, "report", dict)) for job in jobs}
    except (QconvertError, Malformed, AttributeError) as error:
        cause = error.message if isinstance(error, QconvertError) else error
        message = f"--baseline: {path} is not a run's summary: {cause}"
        raise QconvertError(message, _GIVE_A_SUMMARY) from error


def _measured(report: Mapping[str, Any]) -> Measured:
    execution = loosely(report, "execution", dict)
    where = "a CPU" if execution.get("device") == "cpu" else "a GPU"
    samples = [
        (typed(x, "digest", str), typed(x, "tokens", int), typed(x, "kl_mean", float))
        for x in loosely(loosely(report, "breakdown", dict), "samples", list)
    ]
    if any(tokens < 1 for _, tokens, _ in samples):
        raise Malformed("a sample has no tokens")
    return Measured("native" if execution.get("native") else f"emulated on {where}", samples)


def compare(
    name: str, report: Report, baseline: Mapping[str, Measured]
) -> tuple[dict[str, Any], list[Finding]]:
    """A job's `baseline` in the summary, and its findings."""
    now, before = _measured(vars(report)), baseline.get(name)
    if why := _why_not(now, before):
        message, fix = (
            f"not compared with the baseline: {why}",
            "take this run as the next baseline",
        )
        note = Finding("baseline-not-compared", "note", name, message, fix)
        return {"compared": False, "reason": why}, [note]
    assert before
    pairs = zip(now.samples, before.samples, strict=True)
    error = standard_error([(ours - theirs, n) for (_, n, ours), (_, _, theirs) in pairs])
    change = now.kl - before.kl
    facts = {"compared": True, "kl_mean": before.kl, "kl_change": change, "kl_change_stderr": error}
    if change <= _STANDARD_ERRORS * error + _LAST_BITS * before.kl:
        return facts, []
    message = (
        f"KL rose from the baseline's {before.kl:.4g} to {now.kl:.4g}, by more than "
        f"{_STANDARD_ERRORS} paired standard errors of {error:.2g}"
    )
    fix = "undo the change; or, if the loss is meant, take this run as the next baseline"
    return facts, [Finding("kl-regressed", "error", "kl_mean", message, fix)]


def _why_not(now: Measured, before: Measured | None) -> str | None:
    if before is None:
        return "it has no job of this name"
    if not now.samples or not before.samples:
        return f"{'it' if now.samples else 'this run'} has no KL for each sample"
    if [x[:2] for x in now.samples] != [x[:2] for x in before.samples]:
        return "it was measured on different tokens"
    if now.mode != before.mode:
        return f"its hardware mode differs: it was {before.mode}, and this run is {now.mode}"
    return "one sample has no standard error" if len(now.samples) < 2 else None
