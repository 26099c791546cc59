"""One job: builds and verifies what has changed, then judges, records and publishes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from qconvert import rules
from qconvert.batch.baseline import Measured, compare, inherited_standard, measured
from qconvert.batch.baseline_match import predecessors
from qconvert.batch.copy_checkpoint import NotTheSame, copy_checkpoint
from qconvert.batch.fingerprints import (
    Sources,
    build_key,
    job_key,
    loaded_files,
    shards_key,
    verify_key,
)
from qconvert.batch.folders import (
    REPORT_FILE,
    Folder,
    State,
    as_if_served,
    folders_of,
    promote_candidate,
    recover_folders,
)
from qconvert.batch.jobs import Job
from qconvert.batch.same_shards import SameShards
from qconvert.batch.steps import Perform, Step
from qconvert.checkpoint.card import CARD_FILE, base_model
from qconvert.checkpoint.digests import checksum, digest
from qconvert.checkpoint.json_files import json_bytes
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.output.destination import check_output
from qconvert.checkpoint.output.permissions import restrict
from qconvert.checkpoint.record import read_record
from qconvert.checks.gates import check_gates, member_gates, unapplied
from qconvert.checks.serve.launcher import find_launcher
from qconvert.commands.publish import publish
from qconvert.commands.verify_output import record_verdict
from qconvert.errors import QconvertError, explain
from qconvert.findings import Finding, finding_from, merge
from qconvert.progress import say
from qconvert.reports.files import remove_report, write_report
from qconvert.reports.report import Report, conclude, report_from
from qconvert.reports.summary import JobResult
from qconvert.targets.fleet import target_name


@dataclass(frozen=True)
class Batch:
    """`repos` gives the Hub repository of each job that is to be pushed."""

    root: Path
    jobs: Sequence[Job]
    sources: Sources
    baseline: Mapping[str, Measured] | None
    repos: Mapping[str, str]
    is_local: bool
    same_shards: SameShards


@dataclass(frozen=True)
class _Attempt:
    job: Job
    batch: Batch
    perform: Perform
    result: JobResult


@contextmanager
def recording(job: Job, batch: Batch) -> Iterator[JobResult]:
    """The result holds what the job has got to, and whatever went wrong."""
    started, output = time.monotonic(), str(batch.root / job.name)
    result = JobResult(job.name, output, Report(), 0.0, recipe=str(job.file), line=job.line)
    try:
        yield result
    except Exception as error:
        result.report = Report(verdict="fail", findings=[_could_not_run(job, error)])
    result.seconds = time.monotonic() - started


def run_job(job: Job, batch: Batch, perform: Perform) -> JobResult:
    with recording(job, batch) as result:
        attempt = _Attempt(job, batch, perform, result)
        if job.verify.get("serve") and batch.is_local:  # before the hours of work
            find_launcher(None, job.server)
        result.report = _only_verify(attempt) if job.quantize is None else _make(attempt)
    report = result.report
    with suppress(QconvertError, OSError):  # the report says why it cannot be read
        report.source = report.source or batch.sources.described(job.source)
    if batch.baseline is not None:
        now, earlier = _paired(job, batch, report)
        if standard := inherited_standard(now, earlier, report.verdict == "fail"):
            unjudged = {"compared": False, "reason": "the job did not get that far"}
            result.baseline = (result.baseline or unjudged) | standard
    is_unchanged = not result.steps and report.checkpoint
    say(f"{job.name}: {report.verdict}{', unchanged' if is_unchanged else ''}")
    return result


def _could_not_run(job: Job, error: Exception) -> Finding:
    problem = explain(error)
    return rules.finding("job-error", job.name, problem.message, problem.hint)


def find_built(job: Job, batch: Batch) -> Folder | None:
    """The folder whose checkpoint is what the job would make now."""
    key = build_key(job, batch.sources)
    for folder in () if job.overwrite else folders_of(batch.root, job.name):
        state = folder.read()
        if state.built == key and state.shards == shards_key(folder.path):
            return folder
    return None


def _only_verify(attempt: _Attempt) -> Report:
    folder, _ = folders_of(attempt.batch.root, attempt.job.name)
    remove_report(folder.path / REPORT_FILE, "report")  # or a crash would leave an earlier pass
    report = _judged(attempt, folder, State() if attempt.job.overwrite else folder.read())
    write_report(folder.path / REPORT_FILE, "report", json_bytes(report.to_dict()))
    restrict(folder.path / REPORT_FILE, attempt.job.data)
    return report


def _make(attempt: _Attempt) -> Report:
    job, batch = attempt.job, attempt.batch
    served, candidate = folders_of(batch.root, job.name)
    with batch.same_shards.lock(job):
        recover_folders(served, candidate)
        folder = find_built(job, batch)
        if folder != served:
            _check_own(job, served)
        if folder is None and (failed_plan := _build(attempt, candidate)):
            return failed_plan
    if folder != served:
        attempt.result.candidate, state = str(candidate.path), candidate.read()
        with as_if_served(served, candidate):
            report, judged = _judged(attempt, candidate, state), loaded_files(candidate.path)
        if report.verdict != "pass" and served.has_checkpoint:
            return report
        with batch.same_shards.lock(job):
            state, attempt.result.candidate = promote_candidate(state, served, candidate), None
        is_verified = loaded_files(served.path) == judged  # or the user has added one meanwhile
    else:
        state, is_verified = served.read(), False
    report = _judged(attempt, served, state, is_verified)
    if job.name in batch.repos and report.verdict == "pass":
        _push(attempt, served, state, report)
    return report


def _check_own(job: Job, served: Folder) -> None:
    """Whether the job may replace it, before the hours of work."""
    references = [Path(job.verify["reference"])] if "reference" in job.verify else []
    check_output(served.path, True, Path(job.source), references)
    state = served.read()
    owner = Path(state.recipe)
    if state.built and not job.overwrite and owner.is_file() and owner != job.file.resolve():
        message = f"{served.path} holds the checkpoint of another recipe, {owner}"
        raise QconvertError(message, "give one of them a `name`, or replace it with --overwrite")


def _build(attempt: _Attempt, folder: Folder) -> Report | None:
    """The report of a plan that failed, or else None."""
    job, batch = attempt.job, attempt.batch
    assert job.quantize is not None
    key, state = build_key(job, batch.sources), State(str(job.file.resolve()), job_key(job))
    folder.write(state)  # from here on, the folder is this job's to replace
    arguments: dict[str, Any] = job.quantize | {
        "model": batch.sources.model(job.source).name,
        "strict": job.limits.strict,
        "require_native": batch.is_local and job.verify.get("require_native", False),
    }
    if "tokenizer" in arguments:
        arguments["tokenizer"] = batch.sources.tokenizer(arguments["tokenizer"]).name
    if "adapter" in arguments:
        arguments["adapter"] = batch.sources.adapter(arguments["adapter"]).name
    copied = _copied(job, batch, folder.path)
    step = Step(job.name, "quantize", str(folder.path), None, arguments)
    if (written := copied or attempt.perform(step)).checkpoint is None:
        return written
    attempt.result.steps.append("copy" if copied else "quantize")
    batch.same_shards.built.add(job.name)
    # The verification finds any error again, if it is still there.
    notes = [asdict(x) for x in written.findings if x.severity != "error"]
    source_bytes = written.sizes.get("source", 0)
    state.making = {"source_bytes": source_bytes, "notes": notes, "plan": written.plan}
    state.built, state.shards = key, shards_key(folder.path)
    folder.write(state)
    return None


def to_copy_from(job: Job, batch: Batch) -> Iterator[tuple[Job, Folder, State]]:
    """The jobs with the same shards whose checkpoint is up to date."""
    for other in batch.same_shards.others(job):
        if other.name in batch.same_shards.built or not (job.overwrite or other.overwrite):
            key = None
            with suppress(QconvertError):  # that job says why
                key = build_key(other, batch.sources)
            for folder in reversed(folders_of(batch.root, other.name)):  # the candidate is newer
                if (state := folder.read()).built == key and folder.has_checkpoint:
                    yield other, folder, state


def _copied(job: Job, batch: Batch, output: Path) -> Report | None:
    options = job.options(batch.sources.model(job.source).name)
    for other, folder, state in to_copy_from(job, batch):
        say(f"{job.name}: its shards are those of {other.name}, so they are copied")
        of_its_gpu = batch.same_shards.planned_codes[other.name]
        notes = [finding_from(x) for x in state.making["notes"] if x["code"] not in of_its_gpu]
        try:
            return copy_checkpoint(options, folder.path, notes, output)
        except (NotTheSame, QconvertError) as error:
            say(f"{job.name}: {folder.path} cannot be copied: {error}")
    return None


def verification(job: Job, batch: Batch, folder: Path, state: State) -> tuple[Step, str]:
    """The step, and the digest of what its result depends on."""
    sources, arguments = batch.sources, dict(job.verify)
    if job.asks_a_server:  # the server's own verdict depends on it
        arguments["strict"] = job.limits.strict
    if arguments.get("serve"):
        arguments["server"] = job.server
    is_compared = not (arguments.get("static") or arguments.get("no_reference"))
    reference = arguments.get("reference", job.source if job.quantize and is_compared else None)
    if reference:
        arguments["reference"] = sources.model(reference).name
    if "adapter" in arguments:
        arguments["adapter"] = sources.adapter(arguments["adapter"]).name
    if job.quantize is not None:
        target = state.making["plan"]["target"]
        step = Step(job.name, "verify written", str(folder), target, arguments | state.making)
        return step, verify_key(job, folder, reference, sources)
    arguments["checkpoint"] = sources.model(job.source).name
    place = locate(arguments["checkpoint"])
    record, target = read_record(place), None
    with suppress(QconvertError):  # it has none
        named = arguments.get("target") or (record.options.target if record else "")
        target = target_name(named)
    if is_compared and not reference:
        with suppress(QconvertError):  # `verify` says why it has none
            found = str(record.source) if record and record.has_original else base_model(place)
            reference = found and sources.model(found).name
    step = Step(job.name, "verify", str(folder), target, arguments)
    return step, verify_key(job, folder, reference, sources)


def _judged(attempt: _Attempt, folder: Folder, state: State, is_verified: bool = False) -> Report:
    """`is_verified` says that the stored report is this run's, of the same checkpoint."""
    job, result = attempt.job, attempt.result
    step, key = verification(job, attempt.batch, folder.path, state)
    if not (key and key == state.verified):
        if not is_verified:
            state.report = attempt.perform(step).to_dict()
            result.steps += [] if "verify" in result.steps else ["verify"]
        # What was missing for an incomplete one may be there next time.
        state.verified = key if state.report["verdict"] != "incomplete" else ""
        folder.write(state)
    report = report_from(deepcopy(state.report))
    _apply_gates(attempt, report)
    if job.quantize is not None:
        record_verdict(folder.path, report, job.verify.get("static", False))
    return report


def _apply_gates(attempt: _Attempt, report: Report) -> None:
    """Changes `report`. A gate that cannot be applied makes it incomplete."""
    job, batch = attempt.job, attempt.batch
    findings, skipped = list(check_gates(report, job.limits)), unapplied(report, job.limits)
    for member in report.fleet:
        member["findings"] = [
            *member["findings"],
            *map(asdict, member_gates(report, member, job.limits)),
        ]
        failing = ("error", "warning") if job.limits.strict else ("error",)
        if any(x["severity"] in failing for x in member["findings"]):
            member["verdict"] = "fail"
    if batch.baseline is not None:
        compared = compare(*_paired(job, batch, report), job.limits.max_perplexity_rise)
        attempt.result.baseline = compared.facts
        findings += compared.findings
        skipped += [compared.skipped] if compared.skipped else []
    report.findings = merge([*report.findings, *findings])
    if report.verdict != "fail":
        report.skipped += skipped
        conclude(report, report.verdict == "pass" and not skipped, job.limits.strict)


def _paired(job: Job, batch: Batch, report: Report) -> tuple[Measured, list[Measured]]:
    now = measured({"name": job.name, "report": report.to_dict()})
    return now, predecessors(job, now, batch.jobs, batch.baseline or {})


def _push(attempt: _Attempt, folder: Folder, state: State, report: Report) -> None:
    repo, card = attempt.batch.repos[attempt.job.name], folder.path / CARD_FILE
    key = digest(state.built, state.verified, repo, card.exists() and checksum(card))
    if state.pushed != key or not state.verified:
        try:
            state.url = publish(folder.path, repo, report)
        except QconvertError as error:
            problem = _could_not_run(attempt.job, error)
            report.findings.insert(0, replace(problem, code="push-failed"))
            report.verdict = "fail"
            return
        state.pushed = key
        attempt.result.steps.append("push")
        folder.write(state)
    report.published = state.url
