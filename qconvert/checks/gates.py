"""The user's own limits, judged from a finished report."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from qconvert import rules
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.accuracy.results import check_drop, ungated
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.models.blueprint import Task
from qconvert.reports.report import Report
from qconvert.reports.text import size
from qconvert.servers.fleet import combined
from qconvert.targets.fleet import fleet_of
from qconvert.thresholds import MAX_PERPLEXITY_RISE


@dataclass(frozen=True)
class Limits:
    max_kl: float | None = None
    min_top1: float | None = None
    max_bytes: int | None = None
    min_cosine: float | None = None
    max_drop: float | None = None
    strict: bool = False
    max_perplexity_rise: float = MAX_PERPLEXITY_RISE


# These need a run of both models.
COMPARING = ("max_kl", "min_top1", "min_cosine", "max_drop")


def limits_in(values: Mapping[str, Any]) -> Limits:
    return Limits(**{x.name: values[x.name] for x in fields(Limits) if x.name in values})


def refuse_unfit(limits: Limits, checkpoint: Checkpoint, task: Task) -> None:
    """Before any work: a gate on a figure that such a model lacks would hold nothing back."""
    gives_vectors = task in ("embed", "token_embed")
    if limits.min_cosine is not None and not gives_vectors:
        message = f"--min-cosine is for embedders, and {checkpoint.name} gives no embeddings"
        raise QconvertError(message, "use --max-kl")
    is_regression = task != "generate" and checkpoint.config.get("problem_type") == "regression"
    if limits.max_kl is not None and (gives_vectors or is_regression):
        message = f"{checkpoint.name} gives no probabilities, so it has no KL for --max-kl"
        raise QconvertError(message, "use --min-cosine" if gives_vectors else "drop --max-kl")


def check_gates(report: Report, limits: Limits) -> Iterator[Finding]:
    """Every member of a fleet must meet them."""
    if not report.fleet:
        return _check_figures(report, limits)
    members = (fleet_of([x["name"]])[0] for x in report.fleet)
    found = (member_gates(report, x, limits) for x in report.fleet)
    return iter(combined(dict(zip(members, found, strict=True))))


def member_gates(report: Report, member: Mapping[str, Any], limits: Limits) -> list[Finding]:
    own = replace(report, metrics=member["metrics"], task=member.get("task"))
    return list(_check_figures(own, limits))


def _check_figures(report: Report, limits: Limits) -> Iterator[Finding]:
    """A report that lacks a figure has not passed anyway."""
    kl, top1 = report.metrics.get("kl_mean"), report.metrics.get("top1_agreement")
    if limits.max_kl is not None and kl is not None and kl > limits.max_kl:
        message = f"KL is {kl:.4g}, above --max-kl {limits.max_kl:g}"
        yield rules.finding("kl-above-limit", "kl_mean", message)
    if limits.min_top1 is not None and top1 is not None and top1 < limits.min_top1:
        message = f"top-1 agreement is {top1:.2%}, below min_top1 {limits.min_top1:.2%}"
        yield rules.finding("top1-below-limit", "top1_agreement", message)
    cosine = report.metrics.get("cosine_mean")
    if limits.min_cosine is not None and cosine is not None and cosine < limits.min_cosine:
        message = f"the mean cosine is {cosine:.5f}, below --min-cosine {limits.min_cosine:g}"
        yield rules.finding("cosine-below-limit", "cosine_mean", message)
    if limits.max_drop is not None and report.task:
        yield from check_drop(report.task, limits.max_drop)
    if limits.max_bytes and (nbytes := report.sizes.get("checkpoint", 0)) > limits.max_bytes:
        excess = nbytes - limits.max_bytes
        message = f"the tensors take {size(nbytes)}, {excess:,} bytes over max_size"
        yield rules.finding("size-above-limit", "size", message)


def unapplied(report: Report, limits: Limits) -> list[str]:
    gates = {
        "max_kl": (limits.max_kl, report.metrics.get("kl_mean")),
        "min_top1": (limits.min_top1, report.metrics.get("top1_agreement")),
        "min_cosine": (limits.min_cosine, report.metrics.get("cosine_mean")),
        "max_drop": (limits.max_drop, (report.task or {}).get("reference_right")),
        "max_size": (limits.max_bytes, report.sizes.get("checkpoint") or None),
    }
    unscored = ungated(report.task) if report.task and limits.max_drop is not None else []
    return unscored + [
        f"the gate {name}: its figure was not measured"
        for name, (limit, figure) in gates.items()
        if limit is not None and figure is None
    ]
