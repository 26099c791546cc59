"""Runs the checkpoint beside its reference, block by block, loading each block once."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, repeat

import torch
from torch import Tensor

from qconvert.calibration.sample import ImageSample, Sample
from qconvert.checks import blame
from qconvert.checks.blame import StageError
from qconvert.checks.divergence import Divergence
from qconvert.errors import QconvertError
from qconvert.layout.model import Layout
from qconvert.progress import Advance, progress
from qconvert.runtime.block import hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.passes import count_steps, run_block
from qconvert.runtime.walk import Call, walk

_BLAME_TOKENS = 512  # the first samples, up to this many tokens, also measure each block alone
_POSITIONS_AT_ONCE = 128  # logits are the largest tensors of a pass


@dataclass
class Comparison:
    """`non_finite` is the first stage that gave NaN or infinity; there are then no metrics.

    `divergence` is over the evaluation samples, and `images` over all that have images. `answers`
    holds, by a probe's number, the checkpoint's and the reference's logits at its end.
    """

    divergence: Divergence = field(default_factory=Divergence)
    images: Divergence = field(default_factory=Divergence)
    answers: dict[int, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    stages: list[StageError] = field(default_factory=list)
    non_finite: str | None = None


@dataclass(frozen=True)
class Reference:
    model: Model
    yardstick: Model


@dataclass(frozen=True)
class _Case:
    sample: Sample
    is_blamed: bool
    probe: int | None = None


@dataclass(frozen=True)
class _Run:
    subject: Model
    reference: Reference | None
    layout: Layout
    result: Comparison
    advance: Advance


def compare(
    subject: Model,
    reference: Reference | None,
    layout: Layout,
    samples: Sequence[Sample],
    probes: Sequence[ImageSample] = (),
) -> Comparison:
    starts = accumulate(map(len, samples[:-1]), initial=0)
    cases = [_Case(x, at < _BLAME_TOKENS) for x, at in zip(samples, starts, strict=True)]
    # The last probe is not flat, so its patches differ from each other.
    cases += [_Case(x, x is probes[-1], number) for number, x in enumerate(probes)]
    cases.sort(key=lambda case: not case.is_blamed)
    every = [case.sample for case in cases]
    label = f"{'Comparing' if reference else 'Running'} {sum(map(len, every)):,} tokens"
    with progress(label, count_steps(subject, every) + len(every)) as advance:
        run = _Run(subject, reference, layout, Comparison(), advance)
        for wave in subject.waves(every):
            if run.result.non_finite is None:
                _compare_wave(run, cases[: len(wave)])
            cases = cases[len(wave) :]
    return run.result


def _compare_wave(run: _Run, wave: Sequence[_Case]) -> None:
    subject, reference, result = run.subject, run.reference, run.result
    is_first = not result.stages
    with ExitStack() as stack:
        ours = stack.enter_context(walk([subject.job(case.sample) for case in wave]))
        jobs = [reference.model.job(case.sample) for case in wave if reference]
        theirs = stack.enter_context(walk(jobs))
        for calls, reference_calls in zip(ours, theirs if reference else repeat([]), strict=False):
            block = subject.blocks[calls[0].block]
            run_block(block, calls)
            if not _all_finite(hidden_of(call.output) for call in calls):
                result.non_finite = block.name
                return
            if reference:
                _step_reference(run, reference, wave, calls, reference_calls)
            block.unload()
            run.advance(len(calls))
        expected: Sequence[Tensor | None] = theirs.finish() if reference else [None] * len(wave)
        if reference and is_first:
            sample, last_output = wave[0].sample, reference_calls[0].output
            head = blame.blame_head(run.layout.head, subject, reference.model, sample, last_output)
            result.stages.append(head)
        for case, final, reference_final in zip(wave, ours.finish(), expected, strict=True):
            if not _score(run, case, final, reference_final):
                result.non_finite = run.layout.head
                return
            run.advance(1)


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _step_reference(
    run: _Run,
    reference: Reference,
    wave: Sequence[_Case],
    calls: Sequence[Call],
    reference_calls: Sequence[Call],
) -> None:
    """Runs the reference's block, then blames the checkpoint's."""
    number, stages = calls[0].block, run.result.stages
    block, ours = reference.model.blocks[number], run.subject.blocks[number]
    blamed = sum(wave[call.job].is_blamed for call in calls)  # they come first
    with blame.every_expert_asked(block) as experts:
        run_block(block, reference_calls)
    block.unload()
    if not _all_finite(hidden_of(call.output) for call in reference_calls):
        raise QconvertError(
            f"the reference itself gives NaN or infinity in {block.name}",
            "use a sound reference; if it overflows in float16, pass --dtype float32",
        )
    if not blamed:
        return
    if ours.name == f"{run.layout.decoder.prefix}.0" and not isinstance(
        wave[0].sample, ImageSample
    ):
        stages.append(blame.blame_embeddings(run.layout.embeddings, calls[0], reference_calls[0]))
    yardstick = reference.yardstick.blocks[number]
    stages += blame.blame_block(ours, yardstick, calls[:blamed], reference_calls[:blamed], experts)


def _score(run: _Run, case: _Case, final: Tensor, reference_final: Tensor | None) -> bool:
    """False if a logit is not finite."""
    sample, result = case.sample, run.result
    scored = torch.arange(len(sample))
    divergences = [result.divergence] if case.probe is None else []
    if isinstance(sample, ImageSample):
        # No model learns to predict what follows within an image, or what leads into one.
        in_image = torch.tensor(sample.is_image)
        scored = scored[~(in_image | in_image.roll(-1))]
        divergences.append(result.images)
    tokens = torch.tensor(sample)
    for positions in scored.split(_POSITIONS_AT_ONCE):
        logits = run.subject.logits(final[positions])
        if not logits.isfinite().all():
            return False
        expected = None
        if run.reference and reference_final is not None:
            expected = run.reference.model.logits(reference_final[positions])
        for divergence in divergences:
            divergence.add(logits, expected, tokens[positions[positions < len(sample) - 1] + 1])
    if case.probe is not None:
        last = None if expected is None else expected[-1].clone()
        result.answers[case.probe] = logits[-1].clone(), last
    return True
