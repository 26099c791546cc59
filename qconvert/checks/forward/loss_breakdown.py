"""Where the loss comes from, on the first samples: rounding alone, weights, inputs or the cache."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qconvert.calibration.sample import ContinuedSample, Sample, context_of
from qconvert.checks.forward.cases import TRACED_TOKENS, Case
from qconvert.checks.forward.comparison import Comparison, Reference
from qconvert.checks.forward.context import ForwardContext
from qconvert.checks.forward.metrics import score
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.formats.base import is_weight_only
from qconvert.runtime.model import Model
from qconvert.runtime.passes import final_states, scored_positions
from qconvert.runtime.weights import Weights


def find_causes(
    context: ForwardContext, comparison: Comparison, run: ReferenceRun
) -> tuple[dict[str, float], float | None]:
    """The KL that each cause adds to those before it, and the noise floor. Empty without text.

    The floor is the reference's KL from itself, between 16-bit and 32-bit arithmetic.
    """
    contents, serving, reference = context.contents, context.serving, run.model
    texts = [case for case in comparison.reference_states if not case.has_media]
    if not texts:
        return {}, None
    length = TRACED_TOKENS // len(texts) + 1
    samples = [_cut(case.sample, length) for case in texts]
    states = [comparison.reference_states[x][: context_of(x.sample) + length] for x in texts]

    def traced(name: str, model: Model) -> list[Tensor]:
        return list(final_states(model, samples, f"Tracing the loss ({name})"))

    def floor() -> list[Tensor]:
        other_type = torch.bfloat16 if reference.dtype == torch.float32 else torch.float32
        return traced("floor", Model(Weights(reference.checkpoint), other_type, context.machine))

    runs = {"floor": (run.remember(floor, samples, "floor"), reference)}
    gemms = {serving.gemm(scheme) for scheme in set(contents.schemes.values())}
    if serving.cache and contents.schemes:
        runs["no cache"] = traced("no cache", context.served_with(cache=None)), comparison.subject
    if not all(map(is_weight_only, gemms)):
        finals = traced("weights", context.served_with(cache=None, round_inputs=False))
        runs["weights"] = finals, comparison.subject
    kl = _mean_kls(runs, reference, samples, states)

    whole = torch.cat([_kls(comparison, case)[:length] for case in texts]).mean().item()
    no_cache = kl.get("no cache", whole if contents.schemes or not serving.cache else 0.0)
    weights = kl.get("weights", no_cache)
    causes = {"weights": weights, "activations": no_cache - weights, "kv_cache": whole - no_cache}
    if not all(map(math.isfinite, (*causes.values(), kl["floor"]))):
        return {}, None
    return {cause: max(0.0, value) for cause, value in causes.items()}, kl["floor"]


def loss_over_nearest(comparison: Comparison, reference: Reference) -> float:
    """The checkpoint's KL over nearest rounding's, on the first samples. 0 without text."""
    states = {x: state for x, state in comparison.reference_states.items() if not x.has_media}
    if not states:
        return 0.0
    samples = [case.sample for case in states]
    finals = list(final_states(reference.rtn, samples, "Tracing the loss (nearest)"))
    model = reference.run.model
    nearest = _mean_kls({"rtn": (finals, model)}, model, samples, list(states.values()))["rtn"]
    ours = torch.cat([_kls(comparison, case) for case in states]).mean().item()
    return ours / nearest if nearest > 0 else 0.0


def _cut(sample: Sample, length: int) -> Sample:
    return ContinuedSample(sample[: context_of(sample) + length], context_of(sample))


def _kls(comparison: Comparison, case: Case) -> Tensor:
    return comparison.scores[case]["kl"][context_of(case.sample) :]


def _mean_kls(
    runs: Mapping[str, tuple[list[Tensor], Model]],
    reference: Model,
    samples: Sequence[Sample],
    states: Sequence[Tensor],
) -> dict[str, float]:
    """Each run is its final states, and a model with their head that is loaded already."""
    totals = dict.fromkeys(runs, 0.0)
    for number, (sample, state) in enumerate(zip(samples, states, strict=True)):
        context = context_of(sample)
        for own, next_tokens in scored_positions(sample[context:]):
            positions = own + context
            expected = reference.logits(state[positions])
            for name, (finals, head) in runs.items():
                logits = head.logits(finals[number][positions])
                totals[name] += score(logits, expected, next_tokens)["kl"].sum().item()
    tokens = sum(len(x) - context_of(x) for x in samples)
    return {name: total / tokens for name, total in totals.items()}
