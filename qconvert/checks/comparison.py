"""Runs the checkpoint beside its reference, block by block, loading each block once."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, repeat

import torch
from torch import Tensor

from qconvert.checks.divergence import Divergence
from qconvert.errors import QconvertError
from qconvert.layout.model import EMBEDDINGS, HEAD
from qconvert.progress import Advance, progress
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.passes import run_block
from qconvert.runtime.walk import Call, walk

_BLAME_TOKENS = 512  # the first samples, up to this many tokens, also measure each block alone
_POSITIONS_AT_ONCE = 128  # logits are the largest tensors of a pass


@dataclass(frozen=True)
class StageError:
    """The relative error of one stage when it is fed the reference's input, and the yardstick's."""

    name: str
    error: float
    yardstick: float = 0.0


@dataclass
class Comparison:
    """`non_finite` is the first stage that gave NaN or infinity; there are then no metrics."""

    divergence: Divergence = field(default_factory=Divergence)
    stages: list[StageError] = field(default_factory=list)
    non_finite: str | None = None


@dataclass(frozen=True)
class Reference:
    model: Model
    yardstick: Model


def compare(
    subject: Model, reference: Reference | None, samples: Sequence[list[int]]
) -> Comparison:
    result = Comparison()
    label = f"{'Comparing' if reference else 'Running'} {sum(map(len, samples)):,} tokens"
    with progress(label, len(samples) * (len(subject.blocks) + 1)) as advance:
        for wave in subject.waves(samples):
            if result.non_finite is None:
                _compare_wave(subject, reference, wave, result, advance)
    return result


def _compare_wave(
    subject: Model,
    reference: Reference | None,
    wave: Sequence[list[int]],
    result: Comparison,
    advance: Advance,
) -> None:
    starts = accumulate(map(len, wave[:-1]), initial=0)
    blamed = 0 if result.stages else sum(start < _BLAME_TOKENS for start in starts)
    with ExitStack() as stack:
        ours = stack.enter_context(walk([subject.job(sample) for sample in wave]))
        theirs = stack.enter_context(walk([reference.model.job(s) for s in wave if reference]))
        for calls, reference_calls in zip(ours, theirs if reference else repeat([]), strict=False):
            block = subject.blocks[calls[0].block]
            run_block(block, calls)
            if not _all_finite(hidden_of(call.output) for call in calls):
                result.non_finite = block.name
                return
            if reference:
                _run_reference(reference.model.blocks[calls[0].block], reference_calls)
            if reference and blamed:
                result.stages += _blame(block, reference, calls[:blamed], reference_calls[:blamed])
            block.unload()
            advance(len(calls))
        expected: Sequence[Tensor | None] = theirs.finish() if reference else [None] * len(wave)
        if reference and blamed:
            last_output = reference_calls[0].output
            result.stages.append(_blame_head(subject, reference.model, wave[0], last_output))
        for sample, final, reference_final in zip(wave, ours.finish(), expected, strict=True):
            if not _score(subject, reference, sample, final, reference_final, result.divergence):
                result.non_finite = HEAD
                return
            advance(1)


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _run_reference(block: Block, calls: Sequence[Call]) -> None:
    run_block(block, calls)
    block.unload()
    if not _all_finite(hidden_of(call.output) for call in calls):
        raise QconvertError(
            f"the reference itself gives NaN or infinity in {block.name}",
            "use a sound reference; if it overflows in float16, pass --dtype float32",
        )


def _relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The mean over tokens, so that a few with huge activations cannot hide the rest."""
    ours, theirs = (
        torch.cat([x.flatten(0, -2) for x in side]).double() for side in (found, expected)
    )
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    return errors.mean().nan_to_num(nan=torch.finfo(errors.dtype).max).item()


def _blame(
    block: Block, reference: Reference, calls: Sequence[Call], reference_calls: Sequence[Call]
) -> list[StageError]:
    index = calls[0].block
    inputs = [call.hidden for call in reference_calls]
    expected = [hidden_of(call.output) for call in reference_calls]

    def error_of(candidate: Block, contexts: Sequence[Call]) -> float:
        pairs = zip(contexts, inputs, strict=True)
        outputs = [candidate.run(call, x.to(calls[0].hidden.dtype)) for call, x in pairs]
        candidate.unload()
        return _relative_error([hidden_of(output) for output in outputs], expected)

    # The yardstick gets the reference's positions and masks, in case the checkpoint's are wrong.
    retyped = [call.cast(calls[0].hidden.dtype) for call in reference_calls]
    yardstick = reference.yardstick.blocks[index]
    stage = StageError(block.name, error_of(block, calls), error_of(yardstick, retyped))
    if index > 0:
        return [stage]
    return [StageError(EMBEDDINGS, _relative_error([c.hidden for c in calls], inputs)), stage]


def _blame_head(subject: Model, reference: Model, sample: list[int], output: Tensor) -> StageError:
    """The final norm and the head alone: every block is skipped, and gives the reference's last."""

    def logits(model: Model) -> Tensor:
        with walk([model.job(sample)]) as passes:
            for (call,) in passes:
                is_bare = isinstance(output, Tensor)
                call.output = output.to(model.dtype) if is_bare else (output[0].to(model.dtype),)
        return model.logits(passes.finish()[0][-_POSITIONS_AT_ONCE:])

    return StageError(HEAD, _relative_error([logits(subject)], [logits(reference)]))


def _score(
    subject: Model,
    reference: Reference | None,
    sample: list[int],
    final: Tensor,
    reference_final: Tensor | None,
    divergence: Divergence,
) -> bool:
    """False if a logit is not finite."""
    next_tokens = torch.tensor(sample[1:])
    for start in range(0, len(sample), _POSITIONS_AT_ONCE):
        positions = slice(start, start + _POSITIONS_AT_ONCE)
        logits = subject.logits(final[positions])
        if not logits.isfinite().all():
            return False
        expected = None
        if reference and reference_final is not None:
            expected = reference.model.logits(reference_final[positions])
        divergence.add(logits, expected, next_tokens[positions])
    return True
