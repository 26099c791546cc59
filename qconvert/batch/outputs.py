"""What a run writes in its output folder, checked before any work, and the summary's files."""

from collections.abc import Sequence
from pathlib import Path

from qconvert.batch.fingerprints import STATE_FOLDER, job_key, read_state
from qconvert.batch.folders import folders_of
from qconvert.batch.jobs import Job
from qconvert.batch.run_job import REPORT_FILE
from qconvert.checkpoint.json_files import json_bytes
from qconvert.checkpoint.output.destination import check_outside, check_replaceable
from qconvert.errors import QconvertError
from qconvert.reports.files import (
    SUMMARIES,
    check_pages,
    check_report_path,
    recorded_original,
    remove_report,
    write_report,
)
from qconvert.reports.github import summary_markdown
from qconvert.reports.junit import junit_xml
from qconvert.reports.summary import SUMMARY_FILE, Summary


def check_outputs(root: Path, jobs: Sequence[Job], junit: Path | None, html: Path | None) -> None:
    originals = [x.source for x in jobs if x.quantize is not None]
    originals += filter(None, (x.verify.get("reference") for x in jobs))
    originals += filter(None, ((x.quantize or {}).get("tokenizer") for x in jobs))
    verified = list(dict.fromkeys(x.source for x in jobs if x.quantize is None))
    originals = list(dict.fromkeys([*originals, *filter(None, map(recorded_original, verified))]))
    models = [*originals, *verified]
    for model in models:
        check_outside(root, Path(model))
    for kind, name in SUMMARIES.items():
        check_report_path(root / name, kind, models)
    taken = [root / STATE_FOLDER, root / SUMMARY_FILE, root / SUMMARIES["markdown"]]
    for job in jobs:
        served, candidate = folders_of(root, job.name)
        taken += [served.path, candidate.path]
        if job.quantize is None:
            check_report_path(served.path / REPORT_FILE, "report", models)
            continue
        is_begun = job.overwrite or candidate.state_file.exists()
        check_replaceable(served.path, is_begun or served.state_file.exists())
        check_replaceable(candidate.path, is_begun)
        _check_number(root, job, jobs)
    check_pages(junit, html, originals, [*verified, *taken])
    check_pages(root / SUMMARIES["junit"], html, ())


def _check_number(root: Path, job: Job, jobs: Sequence[Job]) -> None:
    """Jobs of one name are numbered in their order, which an edit of the recipes can change."""
    served, _ = folders_of(root, job.name)
    held, own, name = served.read().job, job_key(job), job.shares_name_with or job.name
    if job.overwrite or held in ("", own) or not served.has_checkpoint:
        return
    namesakes = {job_key(x) for x in jobs if name == (x.shares_name_with or x.name)}
    states = (root / STATE_FOLDER).glob(f"{name}-[0-9]*.json")
    if held in namesakes or own in (read_state(x).job for x in states):
        raise QconvertError(
            f"{job.file}, line {job.line}: this job would now take {served.path}, which holds "
            f"the checkpoint of another job called {name}",
            "give one a `name`, or replace it with --overwrite",
        )


def remove_summary(root: Path) -> None:
    for kind, name in SUMMARIES.items():
        remove_report(root / name, kind)


def write_summary(root: Path, summary: Summary) -> None:
    contents = {
        "summary": json_bytes(summary.to_dict()),
        "junit": junit_xml(summary.reports, summary.created),
        "markdown": summary_markdown(summary).encode(),
    }
    for kind, name in SUMMARIES.items():
        write_report(root / name, kind, contents[kind])
