"""`run`: the jobs of some recipes, one after another."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qconvert.batch.jobs import Job, load_jobs
from qconvert.checkpoint.destination import check_outside, check_replaceable
from qconvert.checkpoint.json_files import write_json
from qconvert.errors import QconvertError, explain
from qconvert.findings import Finding
from qconvert.progress import say
from qconvert.reports.junit import write_junit
from qconvert.reports.report import Report
from qconvert.reports.summary import JobResult, Summary
from qconvert.verbs import options
from qconvert.verbs.quantize import quantize
from qconvert.verbs.verify import verify
from qconvert.verbs.written import verify_written


def run(
    recipes: str | Path | Sequence[str | Path],
    *,
    output: str | Path = "qconvert-runs",
    overwrite: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Summary:
    """Run every job, and write summary.json and junit.xml in `output`.

    A job that fails, or cannot run, is reported and does not stop the others. A faulty recipe
    raises QconvertError before any work.
    """
    paths = [recipes] if isinstance(recipes, str | Path) else recipes
    jobs = load_jobs([Path(path).expanduser() for path in paths])
    if not jobs:
        raise QconvertError("no recipe was given", "give a YAML recipe, or a folder of them")
    root = Path(output).expanduser().resolve()
    for job in jobs:
        check_outside(root, Path(job.source))
        if job.quantize is not None:
            check_replaceable(root / job.name, overwrite or job.quantize.get("overwrite", False))
    root.mkdir(parents=True, exist_ok=True)
    for stale in ("summary.json", "junit.xml"):  # an interrupted run must not look like the last
        (root / stale).unlink(missing_ok=True)

    # A flag that was given on the command line wins over the recipes.
    machine: dict[str, Any] = {} if device == "auto" else {"device": device}
    machine |= {"trust_remote_code": True} if trust_remote_code else {}
    results = []
    for number, job in enumerate(jobs, start=1):
        say(f"[{number}/{len(jobs)}] {job.name}")
        started, folder = time.monotonic(), root / job.name
        try:
            report = _run_job(job, folder, machine, overwrite)
        except Exception as error:
            report = _could_not_run(job, error)
        results.append(JobResult(job.name, str(folder), report, time.monotonic() - started))
    summary = Summary(results)
    write_json(root / "summary.json", summary.to_dict())
    write_junit(root / "junit.xml", summary.reports)
    return summary


def _run_job(job: Job, folder: Path, machine: dict[str, Any], overwrite: bool) -> Report:
    checks = job.verify | machine
    if job.quantize is None:
        report = verify(job.source, **checks)
        folder.mkdir(exist_ok=True)
        write_json(folder / "report.json", report.to_dict())
        return report
    settings: dict[str, Any] = job.quantize | machine | ({"overwrite": True} if overwrite else {})
    if checks.get("require_native"):  # before the hours of work, not after
        device = checks.get("device", "auto")
        options.check_machine(device, options.resolve_target(settings["target"], device), True)
    written = quantize(
        job.source, output=folder, no_verify=True, strict=checks.get("strict", False), **settings
    )
    if written.verdict != "pass":
        return written
    return verify_written(folder, written.sizes["source"], written.findings, written.plan, **checks)


def _could_not_run(job: Job, error: Exception) -> Report:
    problem = explain(error)
    finding = Finding("job-error", "error", job.name, problem.message, problem.hint, "qconvert")
    return Report(verdict="fail", findings=[finding])
