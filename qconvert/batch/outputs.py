"""A run's output folder: its lock, the checks before any work, and the summary's files."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from os.path import realpath
from pathlib import Path

from filelock import FileLock, Timeout

from qconvert.batch.fingerprints import job_key
from qconvert.batch.folders import REPORT_FILE, STATE_FOLDER, folders_of, read_state
from qconvert.batch.jobs import Job
from qconvert.checkpoint.json_files import json_bytes
from qconvert.checkpoint.output.destination import check_outside, check_replaceable
from qconvert.errors import QconvertError
from qconvert.reports.files import (
    SUMMARIES,
    check_pages,
    check_report_path,
    recorded_original,
    remove_report,
    void_pages,
    write_report,
)
from qconvert.reports.github import summary_markdown
from qconvert.reports.junit import junit_xml
from qconvert.reports.summary import SUMMARY_FILE, Summary

_LOCK = Path(STATE_FOLDER, "run.lock")


def locked(root: Path) -> AbstractContextManager[object]:
    (root / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(root / _LOCK, blocking=False).acquire()
    except Timeout as error:
        message = f"another `qconvert run` is writing {root}"
        raise QconvertError(message, "wait for it, or choose another folder with -o") from error


def clear_results(root: Path, junit: Path | None, html: Path | None, baseline: Path | None) -> None:
    """An earlier run's go before anything else, or a run that cannot start would look green.

    Never fails: the checks that follow say what is wrong with a path.
    """
    own = [x for x in (junit, html) if x and Path(realpath(x)).parent == Path(realpath(root))]
    void_pages(None if junit in own else junit, None if html in own else html)
    kept = {realpath(baseline), realpath(baseline / SUMMARY_FILE)} if baseline else set()
    # A folder that no run has locked is not given a lock now.
    with (
        suppress(QconvertError, OSError),
        locked(root) if (root / _LOCK).exists() else nullcontext(),
    ):
        void_pages(junit, html)
        for kind, name in SUMMARIES.items():
            if not (kind == "summary" and realpath(root / name) in kept):
                with suppress(QconvertError):  # the user's own
                    remove_report(root / name, kind)


def check_outputs(root: Path, jobs: Sequence[Job], junit: Path | None, html: Path | None) -> None:
    originals = [x.source for x in jobs if x.quantize is not None]
    originals += filter(None, (x.verify.get("reference") for x in jobs))
    originals += filter(None, ((x.quantize or {}).get("tokenizer") for x in jobs))
    originals += filter(None, ((x.quantize or x.verify).get("adapter") for x in jobs))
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


def write_summary(root: Path, summary: Summary) -> None:
    contents = {
        "summary": json_bytes(summary.to_dict()),
        "junit": junit_xml(summary.reports, summary.created),
        "markdown": summary_markdown(summary).encode(),
    }
    for kind, name in SUMMARIES.items():
        write_report(root / name, kind, contents[kind])
