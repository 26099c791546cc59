"""The result of a command. docs/report.md describes its JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from qconvert.findings import Finding, finding_from, has_error, merge

REPORT_FORMAT = 1

Verdict = Literal["pass", "fail", "incomplete"]
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 3}
# Warnings that say nothing against the checkpoint, but leave open whether it is served rightly.
# The first ask only whether the server runs it at all, which a real one shows.
SERVER_CAN_SETTLE = (
    "server-fault-build",
    "server-fault-cpu",
    "architecture-unlisted",
    "names-unpublished",
)
LEAVE_OPEN = (
    *SERVER_CAN_SETTLE,
    "platform-kernel-wrong",
    "server-other-model",
    "draft-unconfirmed",
)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _not_run() -> dict[str, Any]:
    return {"device": None, "native": False, "kernels": "none: no forward pass"}


@dataclass
class Report:
    verdict: Verdict = "incomplete"
    target: str | None = None
    execution: dict[str, Any] = field(default_factory=_not_run)
    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    reference: str | None = None
    tp: int = 1
    schemes: list[str] = field(default_factory=list)
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)
    replies: list[dict[str, str]] = field(default_factory=list)
    targets: dict[str, str] = field(default_factory=dict)
    serve_command: str | None = None
    server: str | None = None
    answers: list[dict[str, Any]] = field(default_factory=list)
    breakdown: dict[str, Any] = field(default_factory=dict)
    endpoint: dict[str, Any] | None = None
    plan: dict[str, Any] | None = None
    repair: dict[str, Any] | None = None
    published: str | None = None
    refine: dict[str, str] | None = None
    oldest_server: str | None = None
    created: str | None = field(default_factory=now, compare=False)
    source: dict[str, str] | None = None
    model_task: str | None = None
    serve_terms: dict[str, Any] | None = None
    fleet: list[dict[str, Any]] = field(default_factory=list)
    task: dict[str, Any] | None = None  # checks/accuracy/tally.py makes it
    kernels: list[dict[str, Any]] = field(default_factory=list)
    capacity: list[dict[str, Any]] = field(default_factory=list)  # planning/gpu_memory.py makes it

    def to_dict(self) -> dict[str, Any]:
        return {"format": REPORT_FORMAT, **asdict(self), "evidence": self.evidence}

    @property
    def evidence(self) -> list[str]:
        """How far the verdict was proved. A server that was not judged in full proves nothing."""
        is_run, is_native = self.execution.get("device"), self.execution.get("native")
        reached = {
            "rules": self.server,
            "emulation": is_run and not is_native,
            "native-kernels": is_run and is_native,
            "real-server": self.endpoint and self.endpoint.get("verdict") in ("pass", "fail"),
        }
        return [kind for kind in reached if reached[kind]]

    @property
    def targets_by_support(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for target, support in self.targets.items():
            found.setdefault(support, []).append(target)
        return found

    @property
    def origin(self) -> dict[str, str]:
        """When it was made and from what, in words."""
        facts = {"made": self.created or "by an earlier run"}
        if self.source:
            facts["source"] = f"{self.source['model']}, digest {self.source['digest']}"
        return facts


def report_from(content: Mapping[str, Any]) -> Report:
    """The inverse of `to_dict`, for a report of this release or an earlier one."""
    fields: dict[str, Any] = {"created": None, **content}
    for derived in ("format", "evidence"):
        fields.pop(derived, None)
    return replace(Report(**fields), findings=list(map(finding_from, content["findings"])))


def conclude(report: Report, complete: bool, strict: bool) -> Report:
    """Merge the findings and give the verdict. Only a pass keeps its serve command."""
    report.findings = merge(report.findings)
    warned = any(finding.severity == "warning" for finding in report.findings)
    if has_error(report.findings) or (strict and warned):
        report.verdict = "fail"
    else:
        is_open = any(finding.code in LEAVE_OPEN for finding in report.findings)
        report.verdict = "pass" if complete and not is_open else "incomplete"
    if report.verdict != "pass":
        report.serve_command = report.serve_terms = None
        report.fleet = [x | {"serve_command": None} for x in report.fleet]
    if has_error(report.findings):
        report.oldest_server = None
    return report
