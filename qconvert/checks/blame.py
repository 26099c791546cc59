"""Each stage's own error: it is fed the reference's input, so earlier faults do not reach it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.layout.model import EMBEDDINGS, HEAD
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.walk import Call, walk

_HEAD_POSITIONS = 128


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


def blame_block(
    block: Block, yardstick: Block, calls: Sequence[Call], reference_calls: Sequence[Call]
) -> list[StageError]:
    """The block's error, after that of the embeddings if it is the first."""
    dtype = calls[0].hidden.dtype
    before = _tokens([call.hidden for call in reference_calls])
    after = _tokens([hidden_of(call.output) for call in reference_calls])

    def output_of(candidate: Block, contexts: Sequence[Call]) -> Tensor:
        pairs = zip(contexts, reference_calls, strict=True)
        outputs = [candidate.run(call, theirs.hidden.to(dtype)) for call, theirs in pairs]
        candidate.unload()
        return _tokens([hidden_of(output) for output in outputs])

    ours = output_of(block, calls)
    # The yardstick gets the reference's positions and masks, in case the checkpoint's are wrong.
    rounded = output_of(yardstick, [call.cast(dtype) for call in reference_calls])
    errors = _relative_error(ours, after), _relative_error(rounded, after)
    stage = StageError(block.name, *errors, _gain(ours - rounded, after - before))
    if calls[0].block > 0:
        return [stage]
    embedded = _tokens([call.hidden for call in calls])
    return [StageError(EMBEDDINGS, _relative_error(embedded, before)), stage]


def blame_head(subject: Model, reference: Model, sample: list[int], output: Tensor) -> StageError:
    """The final norm and the head alone: every block is skipped, and gives the reference's last."""

    def logits(model: Model) -> Tensor:
        with walk([model.job(sample)]) as passes:
            for (call,) in passes:
                is_bare = isinstance(output, Tensor)
                call.output = output.to(model.dtype) if is_bare else (output[0].to(model.dtype),)
        return model.logits(passes.finish()[0][-_HEAD_POSITIONS:])

    return StageError(HEAD, _relative_error(logits(subject).double(), logits(reference).double()))


def _tokens(samples: Sequence[Tensor]) -> Tensor:
    return torch.cat([sample.flatten(0, -2) for sample in samples]).double()


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """The mean over tokens, so that a few with huge activations cannot hide the rest."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.mean().nan_to_num(nan=torch.finfo(errors.dtype).max).item()


def _gain(difference: Tensor, addition: Tensor) -> float:
    along = (difference * addition).sum(1) / addition.square().sum(1).clamp(min=1e-30)
    return along.nan_to_num().median().item()
