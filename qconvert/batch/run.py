"""`run`: the jobs of some recipes, on this machine or a Ray cluster."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from qconvert.batch.baseline import read_baseline
from qconvert.batch.dry_run import dry_run_job
from qconvert.batch.fingerprints import Sources
from qconvert.batch.folders import STATE_FOLDER
from qconvert.batch.jobs import Job, load_jobs
from qconvert.batch.outputs import check_outputs, clear_results, locked, write_summary
from qconvert.batch.run_job import Batch, run_job
from qconvert.batch.same_shards import SameShards
from qconvert.batch.worker import local_worker
from qconvert.checkpoint.output.permissions import restrict, spread_mode
from qconvert.commands.publish import check_push
from qconvert.errors import QconvertError
from qconvert.options import MachineOptions, RunOptions, exclude, listed, with_keywords
from qconvert.progress import say
from qconvert.reports.files import SUMMARIES, remove_report, write_pages
from qconvert.reports.summary import SUMMARY_FILE, JobResult, Summary
from qconvert.runtime.spread.ray_cluster import require_ray

_JOBS_IN_FLIGHT = 128


@with_keywords(RunOptions)
def run(options: RunOptions) -> Summary:
    """Do what has changed of every job, and write the summary's files in `output`.

    A job that fails, crashes or cannot run is reported, and does not stop the others. A faulty
    recipe raises QconvertError before any work. `overrides` are the KEY=VALUE of `--set`.
    """
    dry_run, ray, push_to = options.dry_run, options.ray, options.push_to
    files = options.junit, options.html, options.baseline
    junit, html, baseline = (None if x is None else Path(x).expanduser() for x in files)
    root = Path(options.output).expanduser().resolve()
    if not dry_run:
        clear_results(root, junit, html, baseline)
    paths = [Path(x).expanduser() for x in listed(options.recipes)]
    jobs = [_with_flags(job, options) for job in load_jobs(paths, options.overrides)]
    if not jobs:
        raise QconvertError("no recipe was given", "give a YAML recipe, or a folder of them")
    check_outputs(root, jobs, junit, html)
    _check_names(jobs, baseline is not None or push_to is not None)
    if baseline is not None and baseline.resolve() in (root, (root / SUMMARY_FILE).resolve()):
        message = "--baseline is this run's own summary, so a second try would pass"
        raise QconvertError(message, f"copy {root / SUMMARY_FILE} elsewhere, and give the copy")
    earlier = None if baseline is None else read_baseline(baseline)
    sources, is_local = Sources(), ray is None
    same = SameShards(jobs, sources, is_local)
    batch = Batch(root, jobs, sources, earlier, _repos(jobs, push_to), is_local, same)
    if dry_run:
        return Summary([dry_run_job(job, batch) for job in jobs], dry_run=True)
    if ray is not None:
        require_ray("--ray")

    data = [path for job in jobs for path in job.data]
    with locked(root):
        restrict(root / STATE_FOLDER, data)
        for kind, name in SUMMARIES.items():  # another run may have finished meanwhile
            remove_report(root / name, kind)
        summary = Summary(_run_jobs(batch, ray))
        write_summary(root, summary)
        restrict(root / SUMMARY_FILE, data)
        spread_mode(root / STATE_FOLDER)
        write_pages(summary.reports, junit, html, summary.created)
    return summary


def _with_flags(job: Job, options: RunOptions) -> Job:
    """A flag that was given on the command line wins over the recipes."""
    machine = MachineOptions(**options.shared_with(MachineOptions)).changed()
    quantize = None if job.quantize is None else job.quantize | machine
    overwrite = options.overwrite or job.overwrite
    return replace(job, quantize=quantize, verify=job.verify | machine, overwrite=overwrite)


def _check_names(jobs: Sequence[Job], must_last: bool) -> None:
    """A number goes by the order of the jobs, so a new one may take another's name."""
    for job in (x for x in jobs if x.shares_name_with):
        message = f"{job.file}, line {job.line}: another job is called {job.shares_name_with} too"
        if must_last:
            raise QconvertError(message, "give one a `name`: --baseline and --push-to go by it")
        say(f"{message}, so this is {job.name}")


def _repos(jobs: Sequence[Job], push_to: str | None) -> dict[str, str]:
    if push_to is None:
        return {}
    pushed = [job for job in jobs if job.quantize is not None]
    pattern = push_to if "/" in push_to else f"{push_to}/{{name}}"
    if not pushed:
        raise QconvertError("--push-to: no job quantizes", "use `qconvert verify --push-to`")
    if len(pushed) > 1 and "{name}" not in pattern:
        message = f"--push-to names one repository, for {len(pushed)} checkpoints"
        raise QconvertError(message, "give only the owner, or put {name} in it")
    repos = {job.name: pattern.replace("{name}", job.name) for job in pushed}
    for job in pushed:
        for key in ("static", "no_reference"):
            exclude("--push-to", {f"`{key}`, in {job.name},": job.verify.get(key)})
        check_push(repos[job.name], job.source)
    return repos


def _run_jobs(batch: Batch, ray: str | None) -> list[JobResult]:
    if ray is not None:
        from qconvert.batch.cluster import ray_cluster

        pool = ThreadPoolExecutor(_JOBS_IN_FLIGHT)  # they mostly wait for Ray
        with ray_cluster(ray, batch.root / STATE_FOLDER, pool) as perform:
            return list(pool.map(lambda job: run_job(job, batch, perform), batch.jobs))
    results = []
    with local_worker() as perform:
        for number, job in enumerate(batch.jobs, start=1):
            say(f"[{number}/{len(batch.jobs)}] {job.name}")
            results.append(run_job(job, batch, perform))
    return results
