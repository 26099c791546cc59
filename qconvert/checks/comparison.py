"""Runs the checkpoint beside its reference, block by block, loading each block once."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, repeat

import torch
from torch import Tensor

from qconvert.checks.blame import StageError, blame_block, blame_head
from qconvert.checks.divergence import Divergence
from qconvert.errors import QconvertError
from qconvert.layout.model import HEAD
from qconvert.progress import Advance, progress
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.passes import run_block
from qconvert.runtime.walk import Call, walk

_BLAME_TOKENS = 512  # the first samples, up to this many tokens, also measure each block alone
_POSITIONS_AT_ONCE = 128  # logits are the largest tensors of a pass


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
                yardstick = reference.yardstick.blocks[calls[0].block]
                result.stages += blame_block(
                    block, yardstick, calls[:blamed], reference_calls[:blamed]
                )
            block.unload()
            advance(len(calls))
        expected: Sequence[Tensor | None] = theirs.finish() if reference else [None] * len(wave)
        if reference and blamed:
            last_output = reference_calls[0].output
            result.stages.append(blame_head(subject, reference.model, wave[0], last_output))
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
