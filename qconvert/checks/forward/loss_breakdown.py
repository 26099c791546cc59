"""Where the loss comes from, on the first samples: rounding alone, weights, inputs or the cache."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.calibration.sample import ContinuedSample, Sample, context_of
from qconvert.checks.forward.cases import TRACED_TOKENS, Case, in_order
from qconvert.checks.forward.comparison import Comparison
from qconvert.checks.forward.metrics import score
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.forward.rig import Pending, Rig, Steps
from qconvert.formats.base import is_weight_only
from qconvert.runtime.model import Model
from qconvert.runtime.passes import final_states, scored_positions
from qconvert.runtime.scheduler import schedule
from qconvert.runtime.weights import Weights


@dataclass(frozen=True)
class Tracing:
    """The passes, by name, that leave out causes. They run `length` tokens of each text."""

    texts: list[Case]
    length: int
    passes: dict[str, Pending[list[Tensor]]]


def start_tracing(rig: Rig, cases: Sequence[Case]) -> Tracing:
    texts = [case for case in in_order(cases) if case.is_traced and not case.has_media]
    if not (texts and rig.run):
        return Tracing([], 0, {})
    length, schemes = TRACED_TOKENS // len(texts) + 1, set(rig.contents.schemes.values())
    samples = [_cut(case.sample, length) for case in texts]
    passes = {"floor": rig.start(_floor, samples)}
    if rig.serving.cache and schemes:
        passes["no cache"] = rig.start(_without_cache, samples, True)
    if not all(is_weight_only(rig.serving.gemm(scheme)) for scheme in schemes):
        passes["weights"] = rig.start(_without_cache, samples, False)
    return Tracing(texts, length, passes)


def find_causes(
    rig: Rig, comparison: Comparison, tracing: Tracing
) -> tuple[dict[str, float], float | None]:
    """The KL that each cause adds to those before it, and the noise floor. Empty without text.

    The floor is the reference's KL from itself, between 16-bit and 32-bit arithmetic.
    """
    texts, length = tracing.texts, tracing.length
    if not texts:
        return {}, None
    samples = [_cut(case.sample, length) for case in texts]
    states = [comparison.reference_states[x][: context_of(x.sample) + length] for x in texts]
    finals = {name: pending.result() for name, pending in tracing.passes.items()}
    kl = rig.compute(_traced_kls, finals, samples, states)

    whole = torch.cat([_kls(comparison, case)[:length] for case in texts]).mean().item()
    no_cache = kl.get("no cache", whole if rig.contents.schemes or not rig.serving.cache else 0.0)
    weights = kl.get("weights", no_cache)
    causes = {"weights": weights, "activations": no_cache - weights, "kv_cache": whole - no_cache}
    if not all(map(math.isfinite, (*causes.values(), kl["floor"]))):
        return {}, None
    return {cause: max(0.0, value) for cause, value in causes.items()}, kl["floor"]


def loss_over_nearest(rig: Rig, comparison: Comparison) -> float:
    """The checkpoint's KL over nearest rounding's, on the first samples. 0 without text."""
    states = {x: state for x, state in comparison.reference_states.items() if not x.has_media}
    if not (states and rig.run):
        return 0.0
    given = [case.sample for case in states], list(states.values()), rig.run.ranges.to_bytes()
    nearest = rig.compute(_nearest_kl, *given)
    ours = torch.cat([_kls(comparison, case) for case in states]).mean().item()
    return ours / nearest if nearest > 0 else 0.0


def _floor(rig: Rig, samples: Sequence[Sample]) -> Steps[list[Tensor]]:
    assert rig.run
    if (finals := rig.run.recall(samples, "floor")) is None:
        other_type = torch.bfloat16 if rig.run.model.dtype == torch.float32 else torch.float32
        model = Model(Weights(rig.run.checkpoint), other_type, rig.machine)
        finals = yield from _by_block(model, samples)
        rig.run.keep(finals, samples, "floor")
    yield finals


def _without_cache(rig: Rig, samples: Sequence[Sample], round_inputs: bool) -> Steps[list[Tensor]]:
    finals = yield from _by_block(rig.served_with(cache=None, round_inputs=round_inputs), samples)
    yield finals


def _by_block(model: Model, samples: Sequence[Sample]) -> Generator[None, None, list[Tensor]]:
    """Returns the final states."""
    finals: list[Tensor] = []
    for wave in model.waves(samples):
        with schedule([model.job(sample) for sample in wave]) as passes:
            for calls in passes:
                model.run_block(calls).unload()
                yield
        finals += passes.finish()
    return finals


def _traced_kls(
    rig: Rig,
    finals: Mapping[str, list[Tensor]],
    samples: Sequence[Sample],
    states: Sequence[Tensor],
) -> Steps[dict[str, float]]:
    assert rig.run
    theirs, ours = rig.run.logits, rig.subject.logits
    runs = {name: (x, theirs if name == "floor" else ours) for name, x in finals.items()}
    yield _mean_kls(runs, rig.run, samples, states)


def _nearest_kl(
    rig: Rig, samples: Sequence[Sample], states: Sequence[Tensor], ranges: bytes
) -> Steps[float]:
    assert rig.run and rig.reference
    rig.run.ranges.add_bytes(ranges)
    finals = list(final_states(rig.reference.rtn, samples, "Tracing the loss (nearest)"))
    yield _mean_kls({"rtn": (finals, rig.run.model.logits)}, rig.run, samples, states)["rtn"]


def _cut(sample: Sample, length: int) -> Sample:
    return ContinuedSample(sample[: context_of(sample) + length], context_of(sample))


def _kls(comparison: Comparison, case: Case) -> Tensor:
    return comparison.scores[case]["kl"][context_of(case.sample) :]


def _mean_kls(
    runs: Mapping[str, tuple[list[Tensor], Callable[[Tensor], Tensor]]],
    reference: ReferenceRun,
    samples: Sequence[Sample],
    states: Sequence[Tensor],
) -> dict[str, float]:
    """Each run is its final states, and their head, which is loaded already."""
    totals, device = dict.fromkeys(runs, 0.0), reference.model.device
    for number, (sample, state) in enumerate(zip(samples, states, strict=True)):
        context = context_of(sample)
        for own, next_tokens in scored_positions(sample[context:]):
            positions = own + context
            expected = reference.logits(state[positions].to(device))
            for name, (finals, head) in runs.items():
                logits = head(finals[number][positions].to(device))
                totals[name] += score(logits, expected, next_tokens)["kl"].sum().item()
    tokens = sum(len(x) - context_of(x) for x in samples)
    return {name: total / tokens for name, total in totals.items()}
