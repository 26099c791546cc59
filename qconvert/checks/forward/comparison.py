"""Runs the checkpoint beside its reference, block by block, loading each block once."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from torch import Tensor

from qconvert import cache
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.sample import context_of
from qconvert.checks import thresholds
from qconvert.checks.forward import layer_error
from qconvert.checks.forward.cases import Case
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.forward.metrics import Scores, joined, score
from qconvert.checks.forward.reference_cache import ReferenceCache, sample_digest
from qconvert.errors import QconvertError
from qconvert.models.layout import Layout
from qconvert.progress import Advance, progress, say
from qconvert.runtime.block import hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.passes import count_steps, run_block, scored_positions
from qconvert.runtime.scheduler import Call, walk


@dataclass
class Comparison:
    """`non_finite` is the first stage that gave NaN or infinity; there are then no scores.

    `last_logits` holds the checkpoint's and the reference's at each probe's end, and
    `reference_states` the reference's final hidden states for the traced cases.
    """

    scores: dict[Case, Scores] = field(default_factory=dict)
    last_logits: dict[Case, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    reference_states: dict[Case, Tensor] = field(default_factory=dict)
    stages: list[StageError] = field(default_factory=list)
    non_finite: str | None = None


@dataclass(frozen=True)
class Reference:
    """`rotation` turns its residual stream into the checkpoint's, where they differ so.

    `ranges` observes `model`, for the yardstick's scales.

    `unrounded` gives the checkpoint with unrounded inputs, if their rounding depends on no stored
    number but much on how channels are balanced, as int8's does. That loss is then no damage.
    """

    model: Model
    ranges: Ranges
    recall: ReferenceCache
    yardstick: Model
    rotation: Tensor | None = None
    unrounded: Callable[[], Model] | None = None


@dataclass(frozen=True)
class _Run:
    subject: Model
    reference: Reference | None
    layout: Layout
    peaks: Ranges
    result: Comparison
    advance: Advance
    twins: dict[Case, int]  # equal for cases of the same tokens and images


def compare(
    subject: Model,
    reference: Reference | None,
    layout: Layout,
    cases: Sequence[Case],
    peaks: Ranges,
) -> Comparison:
    """`peaks` is shown each block's output."""
    left = sorted(cases, key=lambda case: not case.is_blamed)
    samples = [case.sample for case in left]
    label = f"{'Comparing' if reference else 'Running'} {sum(map(len, samples)):,} tokens"
    numbers: dict[str, int] = {}
    twins = {x: numbers.setdefault(sample_digest(x.sample), len(numbers)) for x in cases}
    with progress(label, count_steps(subject, samples) + len(samples)) as advance:
        run = _Run(subject, reference, layout, peaks, Comparison(), advance, twins)
        for wave in subject.waves(samples):
            if run.result.non_finite is None:
                _compare_wave(run, left[: len(wave)])
            left = left[len(wave) :]
    return run.result


def _compare_wave(run: _Run, wave: Sequence[Case]) -> None:
    subject, reference, result = run.subject, run.reference, run.result
    is_first = not result.stages
    known = _recalled(reference, wave) if reference else None
    live = wave if known is None else _looked_into(wave)
    with ExitStack() as stack:
        ours = stack.enter_context(walk([subject.job(case.sample) for case in wave]))
        jobs = [reference.model.job(case.sample) for case in live if reference]
        theirs = stack.enter_context(walk(jobs))
        their_steps = iter(theirs)
        for calls in ours:
            block = subject.blocks[calls[0].block]
            run_block(block, calls)
            if not _all_finite(hidden_of(call.output) for call in calls):
                result.non_finite = block.name
                return
            for call in calls:
                run.peaks(block.name, "output", hidden_of(call.output))
            if reference and calls[0].job < len(live):
                reference_calls = next(their_steps)
                _step_reference(run, reference, wave, calls, reference_calls)
            block.unload()
            run.advance(len(calls))
        expected: Sequence[Tensor | None] = theirs.finish() if reference else [None] * len(wave)
        if known is not None:
            expected = known
        elif reference:
            _keep(reference, wave, theirs.finish())
        if reference and is_first:
            models, last = (subject, reference.model), reference_calls[0].output
            head = layer_error.blame_head(
                run.layout.head, models, wave[0].sample, last, reference.rotation
            )
            result.stages.append(head)
        for case, final, reference_final in zip(wave, ours.finish(), expected, strict=True):
            if not _score(run, case, final, reference_final):
                result.non_finite = run.layout.head
                return
            run.advance(1)


def _looked_into(wave: Sequence[Case]) -> Sequence[Case]:
    """Blame needs the reference's insides, which are too large to keep, and one sample of text."""
    blamed = sum(case.is_blamed for case in wave)  # they come first
    first_text = next((at for at, case in enumerate(wave) if not case.has_images), 0)
    return wave[: max(blamed, first_text + 1) if blamed else 0]


def _key(reference: Reference, wave: Sequence[Case], what: str) -> str:
    samples, blamed = [x.sample for x in wave], [x.is_blamed for x in wave]
    return reference.recall.key(reference.model, samples, blamed, what)


def _recalled(reference: Reference, wave: Sequence[Case]) -> list[Tensor] | None:
    """The reference's final states, if an earlier verification has left them."""
    ranges = cache.read(_key(reference, wave, "ranges"))
    finals = reference.recall.get(_key(reference, wave, "finals"), reference.model.device)
    if ranges is None or finals is None:
        return None
    say(f"  the reference's results for {len(wave)} samples are in the cache")
    reference.ranges.add_bytes(ranges)
    return finals


def _keep(reference: Reference, wave: Sequence[Case], finals: Sequence[Tensor]) -> None:
    reference.recall.put(_key(reference, wave, "finals"), finals)
    cache.write(_key(reference, wave, "ranges"), reference.ranges.to_bytes())


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _step_reference(
    run: _Run,
    reference: Reference,
    wave: Sequence[Case],
    calls: Sequence[Call],
    reference_calls: Sequence[Call],
) -> None:
    """Runs the reference's block, then blames the checkpoint's."""
    number, stages = calls[0].block, run.result.stages
    block, ours = reference.model.blocks[number], run.subject.blocks[number]
    count = sum(wave[call.job].is_blamed for call in calls)  # they come first
    with layer_error.looking_inside(block, count) as inner:
        run_block(block, reference_calls)
    block.unload()
    if not _all_finite(hidden_of(call.output) for call in reference_calls):
        raise QconvertError(
            f"the reference itself gives NaN or infinity in {block.name}",
            "use a sound reference; if it overflows in float16, pass --dtype float32",
        )
    if not count:
        return
    rotation = None if block.in_tower else reference.rotation
    texts = [at for at, call in enumerate(calls) if not wave[call.job].has_images]
    if ours.name == f"{run.layout.decoder.prefix}.0" and texts:
        pair = calls[texts[0]], reference_calls[texts[0]]
        stages.append(layer_error.blame_embeddings(run.layout.embeddings, *pair, rotation))
    yardstick = reference.yardstick.blocks[number]
    blamed = calls[:count], reference_calls[:count]
    found = layer_error.blame_block(ours, yardstick, *blamed, inner, rotation)
    if reference.unrounded and any(
        x.error > thresholds.RTN_ERROR_RATIO * x.yardstick for x in found
    ):
        second = reference.unrounded().blocks[number]
        pairs = zip(
            found, layer_error.blame_block(second, yardstick, *blamed, inner, rotation), strict=True
        )
        found = [replace(stage, error_of_weights=again.error) for stage, again in pairs]
    stages += found


def _score(run: _Run, case: Case, final: Tensor, reference_final: Tensor | None) -> bool:
    """False if a logit is not finite."""
    pieces = list(scored_positions(case.sample))
    if case.use == "ending":
        pieces = [(pieces[-1][0][-1:], pieces[-1][1][:0])]
    parts, twin = [], run.twins[case]
    for positions, next_tokens in pieces:
        logits, expected = run.subject.logits(final[positions]), None
        if not logits.isfinite().all():
            return False
        if run.reference and reference_final is not None:
            expected = run.reference.model.logits(reference_final[positions])
        parts.append(score(logits, expected, next_tokens) | {"position": positions})
        parts[-1]["is_context"] = positions < context_of(case.sample)
        parts[-1]["sample"] = positions.new_full(positions.shape, twin)
    run.result.scores[case] = joined(parts)
    if case.use != "evaluation":
        last = None if expected is None else expected[-1].clone()
        run.result.last_logits[case] = logits[-1].clone(), last
    elif case.is_traced and reference_final is not None:
        run.result.reference_states[case] = reference_final
    return True
