"""The KL of each sample and nothing else, for a search that measures many checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from qconvert.calibration.held_out import HeldOut
from qconvert.calibration.sample import Sample, context_of
from qconvert.checks.forward.audio import with_transcripts
from qconvert.checks.forward.context import ForwardContext
from qconvert.checks.forward.metrics import score
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.forward.rig import Rig, Steps, rig_for
from qconvert.checks.statistics import one_sided_margin, standard_error
from qconvert.runtime.passes import final_states, scored_positions

_RUN_AGAIN = 1.02  # in other batches, sums round otherwise and so do some inputs


class Confirmed(NamedTuple):
    """`bound` is the least `--target-kl` that a checkpoint meets: the `kl` with a margin.

    If it `is_of_probes`, the bound is instead their higher KL with a margin.
    """

    kl: float
    stderr: float
    bound: float
    tokens: int
    is_of_probes: bool


def confirmed(kls: Sequence[tuple[float, int]], held: HeldOut) -> Confirmed | None:
    """On the user's own samples, if there are any. None if an output was not finite.

    The KL that `verify` then reports, which is that of the probes, must be under the target too.
    """
    if not all(math.isfinite(kl) for kl, _ in kls):
        return None
    counted, probes = kls[-held.own :] if held.own else kls, kls[: held.probes]
    kl, stderr = _mean(counted), standard_error(counted)
    of_probes = _mean(probes) * _RUN_AGAIN if probes else 0
    # The bundled rows are no draw: they were picked to differ, so their spread is large already.
    bound = max(kl + one_sided_margin(stderr, held.own or math.inf), of_probes)
    return Confirmed(kl, stderr, bound, sum(tokens for _, tokens in counted), bound == of_probes)


def _mean(kls: Sequence[tuple[float, int]]) -> float:
    return sum(kl * tokens for kl, tokens in kls) / sum(tokens for _, tokens in kls)


def sample_kls(context: ForwardContext, run: ReferenceRun) -> list[tuple[float, int]]:
    """Each one's mean, and the tokens that count. The mean is not finite if an output is not."""
    if context.contents.layout.is_mla:  # transformers shows attention no latent to round
        context = replace(context, serving=replace(context.serving, cache=None))
    with rig_for(context, run) as rig:
        return rig.compute(_kls, with_transcripts(context, rig).samples)


def _kls(rig: Rig, samples: Sequence[Sample]) -> Steps[list[tuple[float, int]]]:
    assert rig.run
    reference, subject, found = rig.run.model, rig.subject, []
    tokens = f"{sum(map(len, samples)):,} held-out tokens"
    if (states := rig.run.recall(samples, "held out")) is None:
        states = list(final_states(reference, samples, f"Running the original on {tokens}"))
        rig.run.keep(states, samples, "held out")
    finals = list(final_states(subject, samples, f"Running the mix on {tokens}"))
    for sample, final, state in zip(samples, finals, states, strict=True):
        parts = []
        for positions, next_tokens in scored_positions(sample):
            if (counts := positions >= context_of(sample)).any():
                logits = subject.logits(final[positions]), reference.logits(state[positions])
                parts.append(score(*logits, next_tokens)["kl"][counts])
        kl = torch.cat(parts)
        found.append((kl.mean().item(), len(kl)))
    yield found
