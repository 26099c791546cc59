"""The result of `run`: a report for each job."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from qconvert.reports import serving
from qconvert.reports.accuracy.lines import brief, sentences
from qconvert.reports.figures import cache_trade
from qconvert.reports.fleet import command_lines, report_lines
from qconvert.reports.pooling import grade_of
from qconvert.reports.report import REPORT_FORMAT, Report, Verdict, now
from qconvert.reports.terminal import (
    labelled,
    print_details,
    print_facts,
    print_findings,
    print_table,
    show,
)
from qconvert.reports.text import describe_evidence, size

SUMMARY_FILE = "summary.json"
TEXT_COLUMNS = 4


@dataclass
class JobResult:
    """`steps` were done in this run, or in a dry run would be. `recipe` and `line` define it.

    `candidate` holds the checkpoint of `report`, if that has not taken its place in `output`.
    """

    name: str
    output: str
    report: Report
    seconds: float
    steps: list[str] = field(default_factory=list)
    baseline: dict[str, Any] | None = None
    recipe: str | None = None
    line: int | None = None
    candidate: str | None = None


@dataclass(frozen=True)
class Summary:
    jobs: list[JobResult]
    dry_run: bool = False
    created: str = field(default_factory=now)

    @property
    def verdict(self) -> Verdict:
        return "pass" if all(job.report.verdict == "pass" for job in self.jobs) else "fail"

    @property
    def evidence(self) -> list[str]:
        """What all the jobs have."""
        first, *others = [job.report.evidence for job in self.jobs] or [[]]
        return [kind for kind in first if all(kind in other for other in others)]

    @property
    def reports(self) -> dict[str, Report]:
        return {job.name: job.report for job in self.jobs}

    def to_dict(self) -> dict[str, Any]:
        jobs = [vars(job) | {"report": job.report.to_dict()} for job in self.jobs]
        return {
            "format": REPORT_FORMAT,
            "verdict": self.verdict,
            "dry_run": self.dry_run,  # third, since `files.py` knows a summary by that
            "evidence": self.evidence,
            "created": self.created,
            "jobs": jobs,
        }


def print_summary(summary: Summary, verbose: bool = False) -> None:
    """The verdict, the table and what to serve come first."""
    show(f"{headline(summary)}\n", summary.verdict)
    print_table(*summary_table(summary), TEXT_COLUMNS)
    lines = [held_back(x) for x in summary.jobs if x.candidate]
    lines += [f"{x.name} is at {x.report.published}" for x in summary.jobs if x.report.published]
    reports = summary.reports.values()
    if commands := [line for x in reports for line in _serve_lines(x)]:
        lines += ["Serve what has passed:", "", *commands]
    if lines:
        show("\n".join([*lines, ""]))
    for job in summary.jobs:
        _print_job(job, summary.dry_run, verbose)
    show(f"Evidence: {evidence_of_jobs(summary)}")


def _serve_lines(report: Report) -> list[str]:
    terms = report.serve_terms
    is_told = terms and (terms["release"] or terms["is_doubted"])
    above = [*serving.remarks(terms), *[f"{serving.heading(terms)}:"] * bool(is_told)]
    return [*(f"  # {x}" for x in above), *command_lines(report.fleet, report.serve_command)]


def evidence_of_jobs(summary: Summary) -> str:
    counts = Counter(describe_evidence(job.report.evidence) for job in summary.jobs)
    return "; ".join(f"{x} for {count} job{'s' * (count > 1)}" for x, count in counts.items())


def _print_job(job: JobResult, dry_run: bool, verbose: bool) -> None:
    from qconvert.reports.plan import describe_plan

    report = job.report
    members = [] if dry_run else report_lines(report.fleet, report.plan)
    members += [f"accuracy on {x}\n" for x in sentences(report.task)]
    is_told = report.findings or members or report.verdict != "pass"
    if is_told or (report.plan if dry_run else verbose):
        show("\n".join([f"{job.name}:", *members]))
        if dry_run and report.plan:
            show(f"{describe_plan(report.plan)}\n")
        print_findings(report.findings, verbose)
        for skipped in () if dry_run else report.skipped:
            show(f"skipped {skipped}\n")
        if verbose and not dry_run:
            trade = labelled("cache loss", cache_trade(report))
            print_facts([*serving.capacity_lines(report.capacity), *trade])
            print_details(report)


def held_back(job: JobResult) -> str:
    return f"{job.output} is left as it was; the new checkpoint is in {job.candidate}"


def headline(summary: Summary) -> str:
    passed = f"{sum(job.report.verdict == 'pass' for job in summary.jobs)} of {len(summary.jobs)}"
    if summary.dry_run:
        return f"DRY RUN ({passed} jobs can start; nothing was written)"
    return f"{summary.verdict.upper()} ({passed} jobs passed)"


def summary_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    has_cosine = any("cosine_mean" in job.report.metrics for job in summary.jobs)
    has_task = any(job.report.task for job in summary.jobs)
    rows = [
        _planned(job) if summary.dry_run else _measured(job, has_cosine, has_task)
        for job in summary.jobs
    ]
    return list(rows[0]), [list(row.values()) for row in rows]


def _planned(job: JobResult) -> dict[str, str]:
    plan = job.report.plan
    return {
        "job": job.name,
        "plan": job.report.verdict,
        "to do": ", ".join(job.steps) or "nothing",
        "method": plan["method"] if plan else "-",
        "size": size(plan["output_bytes"]) if plan else "-",
        **{x: size(plan["needs"][x]) if plan else "-" for x in ("memory", "download")},
    }


def _measured(job: JobResult, has_cosine: bool, has_task: bool) -> dict[str, str]:
    report = job.report
    ran = "native" if report.execution["native"] else "emulated"
    return {
        "job": job.name,
        "verdict": report.verdict,
        "ran": ran if report.execution["device"] else "-",
        "did": ", ".join(job.steps) or "nothing",
        "loss": grade_of(report.metrics) or "-",
        "KL": _figure(job, "kl_mean", ".4f"),
        **({"cosine": _figure(job, "cosine_mean", ".4f")} if has_cosine else {}),
        **({"accuracy": brief(report.task)} if has_task else {}),
        "to baseline": _change(job),
        "perplexity": _perplexity(job),
        "top-1": _figure(job, "top1_agreement", ".1%"),
        "size": size(report.sizes["checkpoint"]) if "checkpoint" in report.sizes else "-",
        "time": f"{job.seconds:.0f} s",
    }


def _figure(job: JobResult, key: str, form: str) -> str:
    return format(job.report.metrics[key], form) if key in job.report.metrics else "-"


def _perplexity(job: JobResult) -> str:
    if "perplexity" not in job.report.metrics:
        return "-"
    rise = (job.baseline or {}).get("perplexity_rise")
    return f"{job.report.metrics['perplexity']:.4g}" + (f" ({rise:.3g}x)" if rise else "")


def _change(job: JobResult) -> str:
    baseline = job.baseline
    if not baseline or not baseline["compared"]:
        return "not compared" if baseline else "-"
    change = f"{baseline['kl_change']:+.4f} +- {baseline['kl_change_stderr']:.4f}"
    return change if baseline["job"] == job.name else f"{change} from {baseline['job']}"
