"""The result of `run`: a report for each job."""

from dataclasses import dataclass
from typing import Any

from qconvert.reports.report import REPORT_FORMAT, Report, Verdict
from qconvert.reports.terminal import print_findings, print_table, show
from qconvert.reports.text import size


@dataclass(frozen=True)
class JobResult:
    name: str
    output: str
    report: Report
    seconds: float


@dataclass(frozen=True)
class Summary:
    jobs: list[JobResult]

    @property
    def verdict(self) -> Verdict:
        return "pass" if all(job.report.verdict == "pass" for job in self.jobs) else "fail"

    @property
    def reports(self) -> dict[str, Report]:
        return {job.name: job.report for job in self.jobs}

    def to_dict(self) -> dict[str, Any]:
        jobs = [vars(job) | {"report": job.report.to_dict()} for job in self.jobs]
        return {"format": REPORT_FORMAT, "verdict": self.verdict, "jobs": jobs}


def print_summary(summary: Summary) -> None:
    for job in summary.jobs:
        if job.report.findings or job.report.verdict != "pass":
            show(f"{job.name}:")
            print_findings(job.report.findings)
            for skipped in job.report.skipped:
                show(f"skipped {skipped}\n")
    titles = ("job", "verdict", "ran", "KL", "top-1", "size", "time")
    print_table(titles, [_row(job) for job in summary.jobs], 3)
    passed = sum(job.report.verdict == "pass" for job in summary.jobs)
    show(
        f"{summary.verdict.upper()} ({passed} of {len(summary.jobs)} jobs passed)",
        summary.verdict,
    )


def _row(job: JobResult) -> tuple[str, ...]:
    report, compared = job.report, "kl_mean" in job.report.metrics
    ran = "native" if report.execution["native"] else "emulated"
    return (
        job.name,
        report.verdict,
        ran if report.execution["device"] else "-",
        f"{report.metrics['kl_mean']:.4f}" if compared else "-",
        f"{report.metrics['top1_agreement']:.1%}" if compared else "-",
        size(report.sizes["checkpoint"]) if report.sizes else "-",
        f"{job.seconds:.0f} s",
    )
