"""A job against the same job of an earlier run, on the samples that both have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qconvert import rules, thresholds
from qconvert.batch.model_quality import (
    ModelQuality,
    Samples,
    check_degeneration,
    check_perplexity,
    perplexities,
    quality_of,
)
from qconvert.checkpoint.json_files import Malformed, loosely, read_table, typed
from qconvert.checks.statistics import standard_error
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.reports.report import REPORT_FORMAT
from qconvert.reports.summary import SUMMARY_FILE

_LAST_BITS = 1e-9  # of the KL: a mean that was summed in another order is no change
# A job that fails only for these has a perplexity that later runs can be held to.
_NOT_OF_THE_MODEL = {
    *("kl-regressed", "kl-above-limit", "top1-below-limit", "size-above-limit", "push-failed"),
    "cosine-below-limit",
}
# What a sample's loss is: by its key, the words for it. Only a pooling model lacks the first.
_LOSSES = {
    "kl_mean": "KL",
    "cosine_distance": "the cosine distance",
    "score_error": "the scores' error",
}
_GIVE_A_SUMMARY = f"give the {SUMMARY_FILE} of an earlier run, or what its --json printed"


@dataclass(frozen=True)
class Measured:
    """`samples` gives the mean `loss`, one of `_LOSSES`, by each one's digest and count of tokens.

    `standard` is what a later run's model is held to. A job that failed passes on its own
    baseline's, or else a second diverged night would pass against the first.

    `members` has the `samples` of each architecture of a fleet.
    """

    name: str
    mode: str
    samples: Samples
    has_passed: bool
    quality: ModelQuality
    standard: ModelQuality | None
    source_digest: str
    # These tell whether a job of another name is the same one.
    recipe: str
    line: int
    reference: str | None
    schemes: list[str]
    sizes: dict[str, int]
    blocks: int
    loss: str = "kl_mean"
    members: dict[str, Samples] = field(default_factory=dict)


def read_baseline(path: Path) -> dict[str, Measured]:
    """By job."""
    path = path / SUMMARY_FILE if path.is_dir() else path
    if not path.is_file():
        raise QconvertError(f"--baseline: {path} does not exist", _GIVE_A_SUMMARY)
    try:
        content = read_table(path)
        if typed(content, "format", int) > REPORT_FORMAT:
            raise Malformed("a later qconvert wrote it")
        if content.get("dry_run"):
            raise Malformed("it is of a dry run")
        jobs = typed(content, "jobs", list)
        return {x.name: x for x in map(measured, jobs)}
    except (QconvertError, Malformed, AttributeError) as error:
        cause = error.message if isinstance(error, QconvertError) else error
        message = f"--baseline: {path} is not a run's summary: {cause}"
        raise QconvertError(message, _GIVE_A_SUMMARY) from error


def measured(job: Mapping[str, Any]) -> Measured:
    """`job` is as a summary holds it."""
    report = typed(job, "report", dict)
    execution = loosely(report, "execution", dict)
    where = "a CPU" if execution.get("device") == "cpu" else "a GPU"
    rows = loosely(loosely(report, "breakdown", dict), "samples", list)
    loss = next((key for key in _LOSSES for x in rows[:1] if key in x.keys()), "kl_mean")  # noqa: SIM118
    samples = _samples(rows, loss)
    members = {
        typed(x, "target", str): _samples(loosely(x, "samples", list), loss)
        for x in loosely(report, "fleet", list)
    }
    sizes = loosely(report, "sizes", dict)
    quality, findings = quality_of(report), loosely(report, "findings", list)
    handed_on = loosely(loosely(job, "baseline", dict), "standard", dict)
    errors = {x.get("code") for x in findings if x.get("severity") == "error"}
    own = None if errors - _NOT_OF_THE_MODEL else quality
    return Measured(
        name=typed(job, "name", str),
        mode="native" if execution.get("native") else f"emulated on {where}",
        samples=samples,
        loss=loss,
        members=members,
        has_passed=report.get("verdict") == "pass",
        quality=quality,
        source_digest=loosely(loosely(report, "source", dict), "digest", str),
        standard=quality_of(handed_on) if handed_on else own,
        recipe=loosely(job, "recipe", str),
        line=loosely(job, "line", int),
        reference=loosely(report, "reference", str) or None,
        schemes=loosely(report, "schemes", list),
        sizes={key: typed(sizes, key, int) for key in sizes},
        # Fewer are listed if the forward pass stopped.
        blocks=sum(x.get("kind") == "block" for x in loosely(report, "layers", list) if samples),
    )


def _samples(rows: Sequence[Mapping[str, Any]], loss: str) -> Samples:
    samples = {
        (typed(x, "digest", str), typed(x, "tokens", int)): typed(x, loss, float) for x in rows
    }
    if any(tokens < 1 for _, tokens in samples):
        raise Malformed("a sample has no tokens")
    return samples


@dataclass(frozen=True)
class Comparison:
    """`facts` are a job's `baseline` in the summary. `skipped` is why a gate was not applied."""

    facts: dict[str, Any]
    findings: list[Finding]
    skipped: str | None = None


def compare(now: Measured, earlier: Sequence[Measured], max_rise: float) -> Comparison:
    """`earlier` are the jobs of the baseline that this one may continue."""
    if not earlier:
        return _not_compared(now, "the job is new", is_due=False)
    if len(earlier) > 1:
        doubt = f"the job may be any of its {', '.join(x.name for x in earlier)}"
        return _not_compared(now, doubt, fix="give the job its earlier `name`")
    (before,) = earlier
    loss, model = _compare_members(now, before), _compare_model(now, before, max_rise)
    if loss.skipped and model.skipped:  # one reason is enough
        model = Comparison({}, [x for x in model.findings if x.severity == "error"])
    if not loss.facts["compared"] and not loss.skipped and (model.facts or model.skipped):
        loss = Comparison(loss.facts, [])  # the perplexity is all that there is to compare
    return Comparison(
        model.facts | loss.facts, [*model.findings, *loss.findings], loss.skipped or model.skipped
    )


def inherited_standard(
    now: Measured, earlier: Sequence[Measured], has_failed: bool
) -> dict[str, Any]:
    """For the `baseline` of a job that gives the next run no standard of its own."""
    standard = earlier[0].standard if len(earlier) == 1 else None
    is_unfit = has_failed or (now.quality.perplexity is None and not now.has_passed)
    return {"standard": standard.stored} if is_unfit and standard and standard.perplexity else {}


def _compare_model(now: Measured, before: Measured, limit: float) -> Comparison:
    """In any hardware mode: that moves a perplexity by far less than a limit allows."""
    standard = before.standard or before.quality
    if now.quality.perplexity is None and standard.perplexity is None:
        return Comparison({}, [])
    whose = "the baseline's" if standard is before.quality else "the last sound baseline's"
    findings = list(check_degeneration(now.quality, standard, whose))
    found = perplexities(now.quality, standard, limit)
    facts = {}
    if not isinstance(found, str):
        findings[:0] = check_perplexity(*found, limit, whose)
        facts = {"job": before.name, "perplexity": found[1], "perplexity_rise": found[0] / found[1]}
        if before.standard or findings:
            return Comparison(facts, findings)
        found = "it failed, so its perplexity is no standard"
    doubt = _not_compared(now, found)
    return Comparison(facts | doubt.facts, [*findings, *doubt.findings], doubt.skipped)


def _compare_members(now: Measured, before: Measured) -> Comparison:
    """Each of a fleet against itself. Otherwise only the worst would be held to the baseline."""
    whole = _compare_kl(now, before)
    if whole.findings:
        return whole
    for name, samples in now.members.items():
        then = replace(before, samples=before.members.get(name, {}))
        own = _compare_kl(replace(now, samples=samples), then)
        if own.facts["compared"] and own.findings:
            told = [replace(x, message=f"for {name}, {x.message}") for x in own.findings]
            return replace(own, findings=told)
    return whole


def _compare_kl(now: Measured, before: Measured) -> Comparison:
    if not now.samples and not before.samples and now.has_passed and before.has_passed:
        return _not_compared(now, "the recipe asks for no KL, then as now", is_due=False)
    shared = [x for x in now.samples if x in before.samples]
    if why := _why_not(now, before, len(shared)):
        return _not_compared(now, why)
    tokens = sum(n for _, n in shared)
    kl, then = (sum(job.samples[x] * x[1] for x in shared) / tokens for job in (now, before))
    error = standard_error([(now.samples[x] - before.samples[x], x[1]) for x in shared])
    facts = {"compared": True, "job": before.name, "samples": len(shared), now.loss: then}
    facts |= {"kl_change": kl - then, "kl_change_stderr": error}
    errors = thresholds.KL_STANDARD_ERRORS
    margin = errors * error + _LAST_BITS * then
    if _has_other_weights(now, before):  # no standard error of samples shows what that does
        margin = max(margin, thresholds.OTHER_WEIGHTS_KL_RISE * then, thresholds.NEGLIGIBLE_KL_RISE)
    if kl - then <= margin:
        return Comparison(facts, [])
    whose = "the baseline's" if before.name == now.name else f"{before.name}'s"
    message = (
        f"on the {len(shared)} samples that both have, {_LOSSES[now.loss]} rose from {whose} "
        f"{then:.4g} to {kl:.4g}, by more than {errors:g} paired standard errors of {error:.2g}"
    )
    return Comparison(facts, [rules.finding("kl-regressed", now.loss, message)])


def _has_other_weights(now: Measured, before: Measured) -> bool:
    if now.source_digest and before.source_digest:
        return now.source_digest != before.source_digest
    return now.reference != before.reference  # all that release 0.2.0 has stored


def _not_compared(
    now: Measured, why: str, fix: str | None = None, is_due: bool = True
) -> Comparison:
    message = f"not compared with the baseline: {why}"
    note = rules.finding("baseline-not-compared", now.name, message, fix)
    skipped = f"the comparison with the baseline: {why}" if is_due else None
    return Comparison({"compared": False, "reason": why}, [note], skipped)


def _why_not(now: Measured, before: Measured, shared: int) -> str | None:
    if not now.samples or not before.samples:
        return f"{'it' if now.samples else 'this run'} has no KL for each sample"
    if now.loss != before.loss:
        return "it is a model for another task"
    if not shared:
        return "it was measured on different tokens"
    if now.mode != before.mode:
        return f"its hardware mode differs: it was {before.mode}, and this run is {now.mode}"
    return "only one sample is in both, and one has no standard error" if shared < 2 else None
