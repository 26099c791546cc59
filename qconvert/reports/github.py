"""A run's summary as Markdown, and as GitHub Actions' annotations."""

import os
from collections.abc import Iterator
from pathlib import Path

from qconvert.findings import Finding
from qconvert.reports import markdown
from qconvert.reports.accuracy.lines import sentences
from qconvert.reports.summary import (
    TEXT_COLUMNS,
    JobResult,
    Summary,
    headline,
    held_back,
    summary_table,
)
from qconvert.reports.text import describe_evidence, printable

_LARGEST_STEP_SUMMARY = 1 << 20  # GitHub drops a larger one


def summary_markdown(summary: Summary) -> str:
    parts = [
        f"## qconvert: {headline(summary)}",
        markdown.table(*summary_table(summary), TEXT_COLUMNS),
    ]
    if not summary.dry_run:
        parts.append("\n".join([f"- **finished** {summary.created}", *map(_origin, summary.jobs)]))
    for job in summary.jobs:
        lines = [f"- **{x.severity}** {markdown.text(_told(x))}" for x in _shown(job)]
        lines += [f"- **accuracy** {markdown.text(x)}" for x in sentences(job.report.task)]
        if job.report.verdict == "incomplete":
            lines += [f"- **skipped** {markdown.text(x)}" for x in job.report.skipped]
        lines += [f"- **kept** {markdown.text(held_back(job))}"] if job.candidate else []
        parts += [f"### {markdown.text(job.name)}", "\n".join(lines)] if lines else []
    return "\n\n".join(parts) + "\n"


def _origin(job: JobResult) -> str:
    told = job.report.origin | {"evidence": describe_evidence(job.report.evidence)}
    facts = "; ".join(f"{label} {value}" for label, value in told.items())
    return f"- **report** {markdown.text(f'of {job.name}: {facts}')}"


def _shown(job: JobResult) -> list[Finding]:
    return [x for x in job.report.findings if x.severity != "note" or x.code.startswith("baseline")]


def _told(finding: Finding) -> str:
    return f"{finding.code}: {finding.message}. Fix: {finding.fix}"


def is_in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def add_step_summary(summary: Summary) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        content = summary_markdown(summary).encode()[: _LARGEST_STEP_SUMMARY - 1]
        with Path(path).open("ab") as file:
            file.write(content[: content.rindex(b"\n") + 1])


def annotations(summary: Summary) -> Iterator[str]:
    """Workflow commands, each on the line of the recipe that defines the job."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd()).resolve()
    for job in summary.jobs:
        file = os.path.relpath(Path(job.recipe or "").resolve(), workspace)
        told = [(x.severity.replace("note", "notice"), _told(x)) for x in _shown(job)]
        if job.report.verdict != "pass" and not any(level == "error" for level, _ in told):
            why = job.report.skipped if job.report.verdict == "incomplete" else []
            told.append(
                ("error", "; skipped ".join([f"the verdict is {job.report.verdict}", *why]))
            )
        properties = f"file={_property(file)},line={job.line},title={_property(job.name)}"
        yield from (f"::{level} {properties}::{_data(message)}" for level, message in told)


def _data(value: str) -> str:
    return printable(value).replace("%", "%25").replace("\n", "%0A")


def _property(value: str) -> str:
    return _data(value).replace(":", "%3A").replace(",", "%2C")
