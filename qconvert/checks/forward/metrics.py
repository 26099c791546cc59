"""How far the checkpoint's predictions are from the reference's, over the whole vocabulary."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.calibration.sample import Sample
from qconvert.checks.forward.reference_cache import sample_digest
from qconvert.checks.statistics import standard_error

_FIRST_POSITIONS = 64  # each later range of positions is twice as long
_CACHED_LOGITS = 1 << 19  # so many stay in a CPU's cache from step to step
_KL_EDGES = (0.0, *(10 ** (exponent / 2) for exponent in range(-10, 3)))

# One number of each kind for each scored position of a sample. A comparison adds `position`,
# `is_context`, and `sample`, which is the same for identical samples.
Scores = dict[str, Tensor]


def score(logits: Tensor, reference_logits: Tensor | None, next_tokens: Tensor) -> Scores:
    """`next_tokens` is one short at a sample's end, where no token follows."""
    step = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
    spans = (slice(at, at + step) for at in range(0, len(logits), step))
    theirs = reference_logits
    return joined(
        [_score(logits[x], None if theirs is None else theirs[x], next_tokens[x]) for x in spans]
    )


def _score(logits: Tensor, reference_logits: Tensor | None, next_tokens: Tensor) -> Scores:
    targets = next_tokens.to(logits.device).unsqueeze(1)
    ours = logits.log_softmax(1)
    best, top = ours.max(1)
    found = {"loss": -ours[: len(targets)].gather(1, targets), "top": top, "confidence": best.exp()}
    if reference_logits is None:
        found["entropy"] = -(ours.exp() * ours).sum(1, dtype=torch.float64)
        found["flat"] = logits.amax(1) == logits.amin(1)
    else:
        theirs = reference_logits.log_softmax(1)
        best, choice = theirs.max(1)
        found["reference_loss"] = -theirs[: len(targets)].gather(1, targets)
        found["agrees"] = top == choice
        found["reference_confidence"] = best.exp()
        found["kept"] = ours.gather(1, choice.unsqueeze(1)).exp()
        found["kl"] = ours.neg_().add_(theirs).mul_(theirs.exp_()).sum(1)
    return {kind: values.flatten().double().cpu() for kind, values in found.items()}


def joined(parts: Sequence[Scores]) -> Scores:
    return {kind: torch.cat([part[kind] for part in parts]) for kind in parts[0]}


def _counted(samples: Sequence[Scores]) -> list[Scores]:
    """Without the openings that are only context."""
    starts = (int(x["is_context"].sum()) if "is_context" in x else 0 for x in samples)
    pairs = zip(samples, starts, strict=True)
    return [{kind: values[start:] for kind, values in x.items()} for x, start in pairs]


def metrics(samples: Sequence[Scores]) -> dict[str, float]:
    samples = _counted(samples)
    values = joined(samples)
    found = {"perplexity": _perplexity(values["loss"]), "tokens": len(values["top"])}
    if "kl" not in values:
        entropy, flat = (values[kind].mean().item() for kind in ("entropy", "flat"))
        return found | {"entropy": entropy, "flat_share": flat}
    kl, confidence = values["kl"], values["reference_confidence"]
    confident = values["agrees"][confidence >= thresholds.CONFIDENT_TOKEN]
    sure = values["kept"][confidence >= thresholds.SURE_TOKEN]
    found |= {
        "reference_perplexity": _perplexity(values["reference_loss"]),
        "perplexity_ratio": _perplexity(values["loss"] - values["reference_loss"]),
        "kl_mean": kl.mean().item(),
        "kl_median": kl.quantile(0.5).item(),
        "kl_p99": kl.quantile(0.99).item(),
        "kl_max": kl.max().item(),
        "top1_agreement": values["agrees"].mean().item(),
        "confident_tokens": len(confident),
        "sure_tokens": len(sure),
        "flipped_tokens": int((sure < thresholds.FLIPPED_TOKEN).sum()),
    }
    if len(confident):
        found["confident_agreement"] = confident.mean().item()
    # Identical samples agree with each other, which says nothing of how far others would.
    alike = defaultdict(list)
    for at, x in enumerate(samples):
        alike[int(x["sample"][0]) if "sample" in x else at].append(x["kl"])
    if len(alike) > 1:
        distinct = map(torch.cat, alike.values())
        found["kl_stderr"] = standard_error([(x.mean().item(), len(x)) for x in distinct])
    return found


def _perplexity(losses: Tensor) -> float:
    return losses.mean().clamp(max=700).exp().item()  # JSON has no infinity


def by_sample(
    samples: Sequence[Scores], inputs: Sequence[Sample], key: str
) -> list[dict[str, Any]]:
    """Each one's `kl_mean` or `perplexity`, for a later run to pair its own with.

    Equal digests mean equal tokens and images. A sample of one token has no perplexity.
    """
    rows = []
    for x, given in zip(_counted(samples), inputs, strict=True):
        value = x["kl"].mean().item() if key == "kl_mean" else _perplexity(x["loss"])
        if key == "kl_mean" or math.isfinite(value):
            rows.append({"digest": sample_digest(given)[:16], "tokens": len(x["top"]), key: value})
    return rows


def breakdown(samples: Sequence[Scores], kinds: Sequence[str]) -> dict[str, Any]:
    """By kind of text, by position, and by the size of each token's KL."""
    samples = _counted(samples)
    of_kind = defaultdict(list)
    for sample, kind in zip(samples, kinds, strict=True):
        of_kind[kind].append(sample)
    values = joined(samples)
    kl, positions = values["kl"], values["position"]
    ranges, start, stop = [], 0, _FIRST_POSITIONS
    while start <= positions.max():
        if len(taken := kl[(positions >= start) & (positions < stop)]):
            counts = {"tokens": len(taken), "kl_mean": taken.mean().item()}
            ranges.append({"start": start, "stop": stop, **counts})
        start, stop = stop, 2 * stop
    edges = (*_KL_EDGES, max(_KL_EDGES[-1] * 10**0.5, kl.max().item()))
    bins = torch.bucketize(kl, torch.tensor(edges[1:-1], dtype=kl.dtype))
    counted = bins.bincount(minlength=len(edges) - 1).tolist()
    shown = ("tokens", "kl_mean", "top1_agreement")
    return {
        "kinds": [
            {"name": kind, **{key: value for key, value in metrics(x).items() if key in shown}}
            for kind, x in of_kind.items()
        ],
        "positions": ranges,
        "histogram": [
            {"low": low, "high": high, "tokens": count}
            for low, high, count in zip(edges, edges[1:], counted, strict=False)
        ],
    }
