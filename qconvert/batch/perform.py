"""One job: builds and verifies what has changed, then judges, records and publishes."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from qconvert.batch.baseline import Measured, compare
from qconvert.batch.jobs import Job
from qconvert.batch.state import (
    Sources,
    State,
    build_key,
    read_state,
    shards_key,
    verify_key,
    write_state,
)
from qconvert.batch.steps import Perform, Step
from qconvert.checkpoint.card import CARD_FILE, base_model
from qconvert.checkpoint.digests import checksum, digest
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.record import read_record
from qconvert.checks.gates import check_gates
from qconvert.errors import QconvertError, explain
from qconvert.findings import Finding, merge
from qconvert.reports.report import Report, conclude, report_from
from qconvert.reports.summary import JobResult
from qconvert.targets.gpus import parse_target
from qconvert.verbs.publish import publish
from qconvert.verbs.written import record_verdict


@dataclass(frozen=True)
class Batch:
    """`repos` gives the Hub repository of each job that is to be pushed."""

    root: Path
    sources: Sources
    baseline: Mapping[str, Measured] | None
    repos: Mapping[str, str]
    is_local: bool


def perform_job(job: Job, batch: Batch, perform: Perform) -> JobResult:
    """Whatever goes wrong is in the result."""
    started, folder = time.monotonic(), batch.root / job.name
    done: list[str] = []
    against = None
    try:
        state = State() if job.overwrite else read_state(batch.root, job)
        report = _build(job, batch, state, perform, done) if job.quantize is not None else None
        if report is None:
            report = _verify(job, batch, state, perform, done)
            against = _judge(job, report, batch.baseline)
            _record(job, folder, report)
            if job.name in batch.repos and report.verdict == "pass":
                _push(job, batch, state, report, done)
    except Exception as error:
        report = Report(verdict="fail", findings=[could_not_run(job, error)])
    seconds = time.monotonic() - started
    return JobResult(job.name, str(folder), report, seconds, done, against, str(job.file), job.line)


def could_not_run(job: Job, error: Exception) -> Finding:
    problem = explain(error)
    return Finding("job-error", "error", job.name, problem.message, problem.hint, "qconvert")


def is_built(job: Job, batch: Batch, state: State) -> bool:
    if not state.built or state.built != build_key(job, batch.sources):
        return False
    return state.shards == shards_key(batch.root / job.name)


def _build(
    job: Job, batch: Batch, state: State, perform: Perform, done: list[str]
) -> Report | None:
    """The report of a plan that failed, or else None."""
    assert job.quantize is not None
    if is_built(job, batch, state):
        return None
    folder, key = batch.root / job.name, build_key(job, batch.sources)
    owner = Path(state.recipe)
    if state.built and owner.is_file() and owner != job.file.resolve():
        message = f"{folder} holds the checkpoint of another recipe, {owner}"
        raise QconvertError(message, "give one of them a `name`, or replace it with --overwrite")
    state.recipe = str(job.file.resolve())
    write_state(batch.root, job, state)  # from here on, the folder is this job's to replace
    arguments = job.quantize | {"model": batch.sources.pinned(job.source), "overwrite": True}
    arguments["strict"] = job.limits.strict
    arguments["require_native"] = batch.is_local and job.verify.get("require_native", False)
    written = perform(Step(job.name, "quantize", str(folder), None, arguments))
    if written.checkpoint is None:
        return written
    done.append("quantize")
    # The verification finds any error again, if it is still there.
    notes = [asdict(x) for x in written.findings if x.severity != "error"]
    state.making = {
        "source_bytes": written.sizes.get("source", 0),
        "notes": notes,
        "plan": written.plan,
    }
    state.built, state.shards, state.verified = key, shards_key(folder), ""
    write_state(batch.root, job, state)
    return None


def verification(job: Job, batch: Batch, state: State) -> tuple[Step, str]:
    """The step, and the digest of what its result depends on."""
    folder, sources, arguments = batch.root / job.name, batch.sources, dict(job.verify)
    if "endpoint" in arguments:  # the server's own verdict depends on it
        arguments["strict"] = job.limits.strict
    is_compared = not (arguments.get("static") or arguments.get("no_reference"))
    if job.quantize is not None:
        reference = arguments.get("reference") or (job.source if is_compared else None)
        arguments |= state.making | ({"reference": sources.pinned(reference)} if reference else {})
        step = Step(
            job.name, "verify written", str(folder), state.making["plan"]["target"], arguments
        )
        return step, verify_key(job, folder, reference, sources)
    arguments["checkpoint"] = sources.pinned(job.source)
    place = locate(arguments["checkpoint"])
    record, target = read_record(place), None
    with suppress(QconvertError):  # it has none, or `auto`
        target = parse_target(
            arguments.get("target") or (record.options.target if record else "")
        ).name
    if reference := arguments.get("reference"):
        arguments["reference"] = sources.pinned(reference)
    elif is_compared:
        with suppress(QconvertError):  # `verify` says why it has none
            named = str(record.source) if record and record.has_original else base_model(place)
            reference = named and sources.pinned(named)
    step = Step(job.name, "verify", str(folder), target, arguments)
    return step, verify_key(job, folder, reference, sources)


def _verify(job: Job, batch: Batch, state: State, perform: Perform, done: list[str]) -> Report:
    step, key = verification(job, batch, state)
    if key and key == state.verified:
        return report_from(state.report)
    report = perform(step)
    done.append("verify")
    # What was missing for an incomplete one may be there next time.
    state.verified, state.report = key if report.verdict != "incomplete" else "", report.to_dict()
    write_state(batch.root, job, state)
    return report


def _judge(
    job: Job, report: Report, baseline: Mapping[str, Measured] | None
) -> dict[str, Any] | None:
    """Changes `report`. Returns how it compares with the baseline."""
    against, findings = (None, []) if baseline is None else compare(job.name, report, baseline)
    report.findings = merge([*report.findings, *check_gates(report, job.limits), *findings])
    if report.verdict != "fail":
        conclude(report, report.verdict == "pass", job.limits.strict)
    return against


def _record(job: Job, folder: Path, report: Report) -> None:
    if job.quantize is None:
        folder.mkdir(exist_ok=True)
        write_json(folder / "report.json", report.to_dict())
    else:
        record_verdict(folder, report, job.verify.get("static", False))


def _push(job: Job, batch: Batch, state: State, report: Report, done: list[str]) -> None:
    card = batch.root / job.name / CARD_FILE
    key = digest(
        state.built, state.verified, batch.repos[job.name], card.exists() and checksum(card)
    )
    if state.pushed != key or not state.verified:
        try:
            state.url = publish(batch.root / job.name, batch.repos[job.name], report)
        except QconvertError as error:
            report.findings.insert(0, replace(could_not_run(job, error), code="push-failed"))
            report.verdict = "fail"
            return
        state.pushed = key
        done.append("push")
        write_state(batch.root, job, state)
    report.published = state.url
