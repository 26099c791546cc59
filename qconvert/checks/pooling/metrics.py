"""How far a pooling model's vectors, scores or labels are from the reference's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qconvert import thresholds
from qconvert.calibration.sample import PairSample, Sample
from qconvert.checks.forward.reference_cache import sample_digest
from qconvert.checks.statistics import standard_error
from qconvert.models.tasks import SCORING

_MOST_RANKED = 256  # texts, whose ranks take the cube of this to compare


class Outputs(NamedTuple):
    """Of one sample. Each has a row for the sample, or one for each of its tokens."""

    sample: Sample
    ours: Tensor
    theirs: Tensor


def measure(
    outputs: Sequence[Outputs], task: str, config: Mapping[str, Any]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The report's metrics, and each sample's loss, for a later run to pair its own with."""
    if task in SCORING:
        found, key, losses = _of_logits(outputs, config.get("problem_type"))
    else:
        cosines = [functional.cosine_similarity(x.ours, x.theirs, eps=1e-30) for x in outputs]
        every = torch.cat(cosines).clamp(max=1)
        found = {"cosine_mean": every.mean().item(), "cosine_min": every.min().item()}
        key, losses = "cosine_distance", [(1 - x).clamp(min=0) for x in cosines]
    # The run stops short of the pooling if a step before that is not known.
    if task == "embed" and all(len(x.ours) == 1 for x in outputs):
        found |= _ranks(_neighbours(outputs))
    elif task == "rerank":
        found |= _ranks(_by_query(outputs))
    rows = [
        {"digest": sample_digest(x.sample)[:16], "tokens": len(loss), key: loss.mean().item()}
        for x, loss in zip(outputs, losses, strict=True)
    ]
    distinct: list[Any] = list({row["digest"]: (row[key], row["tokens"]) for row in rows}.values())
    if len(distinct) > 1 and key == "kl_mean":
        found["kl_stderr"] = standard_error(distinct)
    return found, rows


def _of_logits(
    outputs: Sequence[Outputs], problem: object
) -> tuple[dict[str, float], str, list[Tensor]]:
    ours, theirs = torch.cat([x.ours for x in outputs]), torch.cat([x.theirs for x in outputs])
    errors, lengths = (ours - theirs).abs(), [len(x.ours) for x in outputs]
    found = {"score_error": errors.mean().item(), "score_error_max": errors.max().item()}
    found["score_spread"] = (theirs - theirs.mean(0)).abs().mean().item()
    if problem == "regression":  # its scores stand for no probabilities
        return found, "score_error", list(errors.mean(1).split(lengths))
    if problem == "multi_label_classification" or ours.shape[1] == 1:  # each label is yes or no
        ours, theirs = (torch.stack([x, torch.zeros_like(x)], 2) for x in (ours, theirs))
    else:
        ours, theirs = ours[:, None], theirs[:, None]
    ours, theirs = ours.log_softmax(2), theirs.log_softmax(2)
    kl = (theirs.exp() * (theirs - ours)).sum(2).mean(1).clamp(min=0)
    found |= {"kl_mean": kl.mean().item(), "kl_max": kl.max().item()}
    if errors.shape[1] > 1:
        found["top1_agreement"] = (ours.argmax(2) == theirs.argmax(2)).all(1).double().mean().item()
    return found, "kl_mean", list(kl.split(lengths))


def _neighbours(outputs: Sequence[Outputs]) -> list[tuple[Tensor, Tensor]]:
    """For each text, its cosine to each other one: by the checkpoint, and by the reference."""
    distinct = list({sample_digest(x.sample): x for x in outputs}.values())[:_MOST_RANKED]
    sides = torch.cat([x.ours for x in distinct]), torch.cat([x.theirs for x in distinct])
    ours, theirs = (x @ x.T for x in map(functional.normalize, sides))
    others = ~torch.eye(len(distinct), dtype=torch.bool)
    return [(ours[at, mask], theirs[at, mask]) for at, mask in enumerate(others)]


def _by_query(outputs: Sequence[Outputs]) -> list[tuple[Tensor, Tensor]]:
    """For each query its documents' scores. If none has two, all the pairs are ranked together."""
    groups = defaultdict(list)
    for x in outputs:
        groups[x.sample.query if isinstance(x.sample, PairSample) else ""].append(x)
    lists = [x for x in groups.values() if len(x) > 1] or [list(outputs)]
    return [
        (torch.stack([x.ours[0, -1] for x in own]), torch.stack([x.theirs[0, -1] for x in own]))
        for own in lists
    ]


def _ranks(lists: Sequence[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """`rank_agreement` is the share of the pairs in a list that keep the reference's order."""
    kept = counted = 0
    lists = [x for x in lists if len(x[0]) > 1]
    for ours, theirs in lists:
        is_above = theirs[:, None] > theirs
        counted += int(is_above.sum())
        kept += int((is_above & (ours[:, None] > ours)).sum())
    if not counted:
        return {}
    firsts = [bool(theirs[ours.argmax()] == theirs.max()) for ours, theirs in lists]
    return {"rank_agreement": kept / counted, "top1_agreement": sum(firsts) / len(firsts)}


def has_collapsed(found: Mapping[str, float]) -> bool:
    if "cosine_mean" in found:
        return found["cosine_mean"] < thresholds.COLLAPSE_COSINE
    return found.get("kl_mean", 0) > thresholds.COLLAPSE_KL
