"""Each stage's own error: it is fed the reference's input, so earlier faults do not reach it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from qconvert.calibration.sample import Sample
from qconvert.layout.names import neutral_name
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.experts import Expert
from qconvert.runtime.model import Model
from qconvert.runtime.walk import Call, walk

_HEAD_POSITIONS = 128
_EXPERT_TOKENS = 32

Kind = Literal["embeddings", "block", "expert", "head"]


@dataclass(frozen=True)
class StageError:
    """A stage's relative error, and the yardstick's.

    `gain` is how much stronger than the yardstick's a block's addition to the residual stream
    is, along the reference's. Rounding noise leaves it near 0; a wrong scale does not.
    """

    name: str
    error: float
    yardstick: float = 0.0
    gain: float = 0.0
    kind: Kind = "block"


# By an expert's neutral name: its name on disk, and its output.
ExpertOutputs = dict[str, tuple[str, Tensor]]


@contextmanager
def every_expert_asked(block: Block) -> Iterator[ExpertOutputs]:
    """Shows each expert the first tokens, routed to it or not: text alone misses rare ones."""
    outputs: ExpertOutputs = {}
    for experts in block.experts:
        experts.visitor = partial(_ask, outputs)
    try:
        yield outputs
    finally:
        for experts in block.experts:
            experts.visitor = None


def _ask(outputs: ExpertOutputs, expert: Expert, tokens: Tensor, _: int) -> None:
    outputs[neutral_name(expert.name)] = expert.name, expert(tokens[:_EXPERT_TOKENS]).cpu()


def blame_block(
    block: Block,
    yardstick: Block,
    calls: Sequence[Call],
    reference_calls: Sequence[Call],
    reference_experts: ExpertOutputs,
) -> list[StageError]:
    """The block's error, and each of its experts'."""
    dtype = calls[0].hidden.dtype
    before = _tokens([call.hidden for call in reference_calls])
    after = _tokens([hidden_of(call.output) for call in reference_calls])

    def output_of(candidate: Block, contexts: Sequence[Call]) -> tuple[Tensor, ExpertOutputs]:
        pairs = zip(contexts, reference_calls, strict=True)
        fed = [replace(call, hidden=theirs.hidden.to(dtype)) for call, theirs in pairs]
        with every_expert_asked(candidate) as experts:
            outputs = candidate.run(fed)
        candidate.unload()
        return _tokens([hidden_of(output) for output in outputs]), experts

    ours, our_experts = output_of(block, calls)
    # The yardstick gets the reference's positions and masks, in case the checkpoint's are wrong.
    rounded, rounded_experts = output_of(yardstick, [call.cast(dtype) for call in reference_calls])
    errors = _relative_error(ours, after), _relative_error(rounded, after)
    stages = [StageError(block.name, *errors, _gain(ours - rounded, after - before))]
    for key, (name, output) in our_experts.items():
        three = output, rounded_experts[key][1], reference_experts[key][1][: len(output)]
        stages.append(_expert_error(name, *(x.double() for x in three)))
    return stages


def _expert_error(name: str, ours: Tensor, rounded: Tensor, expected: Tensor) -> StageError:
    """Medians, since a sound expert may clip a token that is never routed to it."""
    error, yardstick = (_token_errors(x, expected).median().item() for x in (ours, rounded))
    return StageError(name, error, yardstick, _gain(ours - rounded, expected), "expert")


def blame_embeddings(name: str, call: Call, reference_call: Call) -> StageError:
    """From the first block's input for a sample of text."""
    error = _relative_error(_tokens([call.hidden]), _tokens([reference_call.hidden]))
    return StageError(name, error, kind="embeddings")


def blame_head(
    name: str, subject: Model, reference: Model, sample: Sample, output: Any
) -> StageError:
    """The final norm and the head alone: every block is skipped, and gives the reference's last."""

    def logits(model: Model) -> Tensor:
        hidden = hidden_of(output).to(model.dtype)
        with walk([model.job(list(sample))]) as passes:  # as a plain list, it has no images
            for (call,) in passes:
                call.output = hidden if isinstance(output, Tensor) else (hidden,)
        return model.logits(passes.finish()[0][-_HEAD_POSITIONS:]).double()

    return StageError(name, _relative_error(logits(subject), logits(reference)), kind="head")


def _tokens(samples: Sequence[Tensor]) -> Tensor:
    return torch.cat([sample.flatten(0, -2) for sample in samples]).double()


def _token_errors(found: Tensor, expected: Tensor) -> Tensor:
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=1e30, posinf=1e30)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """The mean over tokens, so that a few with huge activations cannot hide the rest."""
    return _token_errors(found, expected).mean().item()


def _gain(difference: Tensor, addition: Tensor) -> float:
    along = (difference * addition).sum(1) / addition.square().sum(1).clamp(min=1e-30)
    return along.nan_to_num().median().item()
