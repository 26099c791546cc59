"""Whether the model itself has become worse. KL shows only what quantizing it has lost."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert import rules
from qconvert.checkpoint.json_files import Malformed, loosely, typed
from qconvert.checks.replies import reads_as_degenerate
from qconvert.findings import Finding

# What a standard keeps of a report, beside its replies and the lists of samples.
_METRICS = ("perplexity", "tokens", "samples", "degenerate_replies")

Samples = dict[tuple[str, int], float]


@dataclass(frozen=True)
class ModelQuality:
    """`losses` are in nats, by each sample's digest and count of tokens.

    Release 0.2.0 stored none, and no count of `degenerate` replies. `text` is then what is known
    of the tokens behind `perplexity`. `stored` is the part of the report that gives all this again.
    """

    perplexity: float | None
    losses: Samples
    text: tuple[tuple[Any, Any], list[str]]
    replies: list[str]
    degenerate: int | None
    stored: dict[str, Any]


def quality_of(report: Mapping[str, Any]) -> ModelQuality:
    metrics, breakdown = loosely(report, "metrics", dict), loosely(report, "breakdown", dict)
    samples = loosely(breakdown, "perplexities", list)
    if not all(
        _is_perplexity(x.get("perplexity")) and typed(x, "tokens", int) > 0 for x in samples
    ):
        raise Malformed("a sample has no perplexity")
    losses = {(typed(x, "digest", str), x["tokens"]): math.log(x["perplexity"]) for x in samples}
    digests = sorted(typed(x, "digest", str) for x in loosely(breakdown, "samples", list))
    replies = [typed(x, "reply", str) for x in loosely(report, "replies", list)]
    counted = metrics.get("degenerate_replies")
    stored = {key: report.get(key) for key in ("created", "source")} | {
        "metrics": {key: metrics[key] for key in _METRICS if key in metrics},
        "breakdown": {key: breakdown.get(key, []) for key in ("samples", "perplexities")},
        "replies": [{"reply": x} for x in replies],
    }
    return ModelQuality(
        perplexity=metrics["perplexity"] if _is_perplexity(metrics.get("perplexity")) else None,
        losses=losses,
        text=((metrics.get("tokens"), metrics.get("samples")), digests),
        replies=replies,
        degenerate=counted if isinstance(counted, int) else None,
        stored=stored,
    )


def _is_perplexity(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def perplexities(
    now: ModelQuality, before: ModelQuality, limit: float
) -> tuple[float, float] | str:
    """Now and then, on the same tokens; or why they cannot be compared."""
    if now.perplexity is None or before.perplexity is None:
        return f"{'it' if now.perplexity else 'this run'} has no perplexity"
    if now.losses and before.losses:
        if shared := [x for x in now.losses if x in before.losses]:
            return _over(now.losses, shared), _over(before.losses, shared)
        return "it was measured on different tokens"
    (counts, digests), (counts_then, digests_then) = now.text, before.text
    is_same = digests == digests_then if digests and digests_then else counts == counts_then
    # Other rows may be harder, so with only some in common a rise proves nothing.
    overlaps = bool(set(digests) & set(digests_then))
    if is_same or (overlaps and now.perplexity <= limit * before.perplexity):
        return now.perplexity, before.perplexity
    return "its perplexity is of different tokens"


def _over(losses: Samples, shared: list[tuple[str, int]]) -> float:
    return math.exp(sum(losses[x] * x[1] for x in shared) / sum(tokens for _, tokens in shared))


def check_perplexity(now: float, before: float, limit: float, whose: str) -> Iterator[Finding]:
    if now > limit * before:
        message = (
            f"the model itself has become worse: its perplexity rose from {whose} {before:.4g} to "
            f"{now:.4g}, which is {now / before:.3g} times; max_perplexity_rise is {limit:g}"
        )
        yield rules.finding("perplexity-regressed", "perplexity", message)


def check_degeneration(now: ModelQuality, before: ModelQuality, whose: str) -> Iterator[Finding]:
    """A sound model loops on a prompt or two, so a few more are no fault. Needs no equal tokens."""
    if not (now.replies and before.replies):
        return
    count, then = now.degenerate, before.degenerate
    if count is None or then is None:
        count, then = (sum(map(reads_as_degenerate, x.replies)) for x in (now, before))
    share = count / len(now.replies)
    if share > 1 / 2 and round(share - then / len(before.replies), 6) >= 1 / 2:
        message = (
            f"the model's replies have become degenerate: {count} of {len(now.replies)} repeat a "
            f"few tokens or are empty, against {then} of {whose}"
        )
        yield rules.finding("replies-regressed", "generation", message)
