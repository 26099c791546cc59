"""How far the checkpoint's predictions are from the reference's, over the whole vocabulary."""

import math
from collections import defaultdict

import torch
from torch import Tensor

CONFIDENT = 0.5  # the reference's top probability, from which its answer counts as confident


class Divergence:
    """Gathers one number of each kind for each position."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self.positions = 0

    def add(self, logits: Tensor, reference_logits: Tensor | None, next_tokens: Tensor) -> None:
        """`next_tokens` is one short at a sample's end, where no token follows."""
        self.positions += len(logits)
        targets = next_tokens.to(logits.device).unsqueeze(1)
        ours = logits.log_softmax(1)
        found = {"loss": -ours[: len(targets)].gather(1, targets)}
        if reference_logits is None:
            found["entropy"] = -(ours.exp() * ours).sum(1, dtype=torch.float64)
            found["flat"] = logits.amax(1) == logits.amin(1)
        else:
            theirs = reference_logits.log_softmax(1)
            best, choice = theirs.max(1)
            found["reference_loss"] = -theirs[: len(targets)].gather(1, targets)
            found["agrees"] = ours.argmax(1) == choice
            found["confident"] = best >= math.log(CONFIDENT)
            found["kl"] = ours.neg_().add_(theirs).mul_(theirs.exp_()).sum(1)
        for kind, values in found.items():
            self._values[kind].append(values.flatten().double().cpu())

    def metrics(self) -> dict[str, float]:
        values = {kind: torch.cat(parts) for kind, parts in self._values.items()}
        metrics = {"perplexity": _perplexity(values["loss"])}
        if "kl" not in values:
            entropy, flat = (values[kind].mean().item() for kind in ("entropy", "flat"))
            return metrics | {"entropy": entropy, "flat_share": flat}
        confident = values["agrees"][values["confident"] > 0]
        metrics |= {
            "reference_perplexity": _perplexity(values["reference_loss"]),
            "kl_mean": values["kl"].mean().item(),
            "kl_max": values["kl"].max().item(),
            "top1_agreement": values["agrees"].mean().item(),
            "confident_tokens": len(confident),
        }
        if len(confident):
            metrics["confident_agreement"] = confident.mean().item()
        return metrics


def _perplexity(losses: Tensor) -> float:
    return losses.mean().clamp(max=700).exp().item()  # JSON has no infinity
