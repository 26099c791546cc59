"""`run --dry-run`: a job's plan, and what of it is left to do. Nothing is written."""

from qconvert.batch.folders import folders_of
from qconvert.batch.jobs import Job
from qconvert.batch.run_job import Batch, find_built, recording, to_copy_from, verification
from qconvert.checkpoint.location import locate
from qconvert.commands.plan import decide, report_on
from qconvert.reports.report import Report
from qconvert.reports.summary import JobResult


def dry_run_job(job: Job, batch: Batch) -> JobResult:
    with recording(job, batch) as result:
        if job.quantize is None:
            result.report = Report(verdict="pass", checkpoint=locate(job.source).name)
        else:
            result.report = report_on(decide(job.options()), job.options())
        result.steps = _left_to_do(job, batch) if result.report.verdict == "pass" else []
    result.report.skipped.append("all the work: this is a dry run")
    return result


def _left_to_do(job: Job, batch: Batch) -> list[str]:
    if job.quantize is None:
        folder, _ = folders_of(batch.root, job.name)
    elif built := find_built(job, batch):
        folder = built
    else:
        same = batch.same_shards
        is_copied = any(to_copy_from(job, batch)) or same.built & {x.name for x in same.others(job)}
        same.built.add(job.name)  # by then
        return ["copy" if is_copied else "quantize", "verify"]
    state = folder.read()
    if job.overwrite or not state.verified:
        return ["verify"]
    return [] if state.verified == verification(job, batch, folder.path, state)[1] else ["verify"]
