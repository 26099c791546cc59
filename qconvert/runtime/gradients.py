"""A backward pass with one block in memory at a time: how the output depends on each layer.

The gradient is that of a random function of the logits, drawn so that for any small change of an
activation, the mean square of the function's change is twice the KL divergence that it causes.
For a pooling model, `random_gradient` says what takes the place of the KL.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from qconvert.calibration.sample import Sample
from qconvert.models.tasks import SCORING
from qconvert.progress import Advance, progress
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.memory import batched
from qconvert.runtime.model import Model
from qconvert.runtime.passes import count_steps, scored_positions
from qconvert.runtime.pooling import random_gradient
from qconvert.runtime.scheduler import Call, schedule
from qconvert.runtime.spread.workers import Pipeline

_ENCODED = "encoder_hidden_states"


class Traced(Protocol):
    """A model whose linears tell their `on_gradient`. Every worker has one."""

    model: Model

    def after_block(self, block: Block, call: Call, verdicts: dict[str, bool]) -> Iterator[Any]:
        """When all the samples have gone back through a block, with one of their calls to it.

        It yields `verdicts` as the next block is to get them, and then its one result.
        """


@dataclass
class BackwardProgress:
    """The blocks that are done, last first, and each job's gradient at the input of the latest.

    `runs` says how often a sample passes each of the decoder's blocks. Only the last is followed.
    """

    blocks: list[str] = field(default_factory=list)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    runs: dict[str, int] = field(default_factory=dict)
    verdicts: dict[str, bool] = field(default_factory=dict)


def backward(
    work: Pipeline[Any],
    samples: Sequence[Sample],
    scratch: Path,
    label: str,
    keep: Callable[[Any, BackwardProgress], None],
    tokens_at_once: int,
    reached: BackwardProgress | None = None,
    stage: str = "",
) -> None:
    """The state of `work` is `Traced`. The blocks' inputs wait in `scratch`.

    `keep` is given each block's result in turn, and the point from which to go on after it.
    """
    model: Model = work.state.model
    reached = reached or BackwardProgress()
    with progress(f"{label}, forward", count_steps(model, samples), f"{stage} forward") as advance:
        steps, gradients = _forward(work, samples, scratch, advance)
    with progress(f"{label}, backward", sum(map(len, steps)), stage) as advance:

        def done(point: BackwardProgress, count: int, results: Iterator[Any]) -> None:
            (result,) = results
            keep(result, point)
            advance(count)

        passed = (model.blocks[calls[0].block] for calls in steps)
        runs = dict(Counter(block.name for block in passed if not block.in_tower))
        blocks, verdicts = reached.blocks, reached.verdicts
        gradients, reached.gradients = reached.gradients if blocks else gradients, {}
        while steps:
            path = scratch / f"inputs-{len(steps)}.safetensors"
            stored, calls = load_file(path), steps.pop()
            for call in calls:
                call.hidden = stored[str(call.job)].clone()
            path.unlink()
            block = model.blocks[calls[0].block]
            if block.name in blocks:  # a tower may be run once for each image
                advance(len(calls), is_skipped=True)
                continue
            point = BackwardProgress(blocks := [*blocks, block.name], runs=runs)
            given = gradients, verdicts, len(blocks), tokens_at_once
            then = partial(done, point, len(calls))
            gradients, verdicts = work.run(_go_back, calls, *given, then=then)
            if steps and model.blocks[steps[-1][0].block].in_tower != block.in_tower:
                gradients = {}
            point.gradients, point.verdicts = gradients, verdicts
        work.finish()


def _go_back(
    traced: Traced,
    calls: Sequence[Call],
    given: dict[int, Tensor],
    verdicts: dict[str, bool],
    seed: int,
    tokens_at_once: int,
) -> Iterator[Any]:
    """First yields the gradients at the block's input."""
    model = traced.model
    block, generator = model.blocks[calls[0].block], torch.Generator(model.device).manual_seed(seed)
    model.read_ahead(calls[0].block - 1)
    calls = [replace(call, hidden=call.hidden.to(model.device, model.dtype)) for call in calls]
    gradients = {job: x.to(model.device) for job, x in given.items()}
    # Experts are read again for each batch, and a batch's graph is held whole.
    room = tokens_at_once if block.experts else 0
    for some in batched(calls, lambda call: call.hidden[..., 0].numel(), room):
        _step_back(block, some, gradients, generator)
    shortest = min(calls, key=lambda call: call.hidden.numel())
    results = traced.after_block(block, shortest, verdicts)
    yield gradients, next(results)
    yield from results
    block.unload()


def _go_forward(traced: Traced, calls: Sequence[Call]) -> Iterator[None]:
    traced.model.run_block(calls).unload()
    yield None


def _forward(
    work: Pipeline[Any], samples: Sequence[Sample], scratch: Path, advance: Advance
) -> tuple[list[list[Call]], dict[int, Tensor]]:
    """Each block's calls without their tensors, and each job's gradient at the last output."""
    model: Model = work.state.model
    generator = torch.Generator(model.device).manual_seed(0)
    steps: list[list[Call]] = []
    last: dict[int, Tensor] = {}
    # Where several runs of blocks take turns, any of them may be the last.
    ends = {block.name.rpartition(".")[0]: block for block in model.decoder}.values()
    with schedule([torch.enable_grad()(model.job(sample)) for sample in samples]) as passes:
        for calls in passes:
            for call in calls:
                call.hidden = call.hidden.detach()
            if not model.layout.in_copied_tower(model.blocks[calls[0].block].name):
                steps.append([replace(call, hidden=call.hidden.to("meta")) for call in calls])
                narrow = {
                    str(x.job): x.hidden.to("cpu", torch.bfloat16).contiguous() for x in calls
                }
                (scratch / f"inputs-{len(steps)}.safetensors").write_bytes(save(narrow))
            block = model.blocks[calls[0].block]
            work.run_in_shares(_go_forward, calls, may_split=not block.experts)
            if block in ends:
                last = {call.job: hidden_of(call.output).requires_grad_() for call in calls}
            advance(len(calls))
        finals = passes.finish()
    with torch.enable_grad():
        for sample, final in zip(samples, finals, strict=True):
            final.backward(_from_logits(model, sample, final.detach(), generator))
    model.unload_head()
    return steps, {job: x.grad for job, x in last.items() if x.grad is not None}


def _from_logits(model: Model, sample: Sample, final: Tensor, generator: torch.Generator) -> Tensor:
    if model.pooler:
        signs = torch.empty_like(final).bernoulli_(generator=generator).mul_(2).sub_(1)
        return random_gradient(final, len(sample), model.layout.task in SCORING, signs)
    gradient = torch.zeros_like(final)
    for positions, _ in scored_positions(sample):
        some = final[positions].requires_grad_()
        logits = model.logits(some)
        # Its covariance is diag(p) - p p', the Fisher information of the softmax.
        chances = logits.detach().softmax(1)
        noise = _random_signs(chances, generator).mul_(chances.sqrt())
        noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1)
        (gradient[positions],) = torch.autograd.grad(logits, some, noise)
    return gradient


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Each row is a window of one sequence: drawing them all would cost as much as the head."""
    rows, width = like.shape
    signs = like.new_empty(2 * width).bernoulli_(generator=generator).mul_(2).sub_(1)
    starts = torch.randint(width, (rows,), generator=generator, device=like.device)
    return signs.unfold(0, width, 1).index_select(0, starts)


def _step_back(
    block: Block, calls: Sequence[Call], gradients: dict[int, Tensor], generator: torch.Generator
) -> None:
    """Replaces the jobs' gradients at the block's output by those at its input."""
    inputs = [call.hidden.detach().requires_grad_() for call in calls]
    traced = [replace(call, hidden=x) for call, x in zip(calls, inputs, strict=True)]
    for call in (x for x in traced if x.kwargs.get(_ENCODED) is not None):
        # Only so does the gradient pass through the keys and values of cross-attention.
        inputs.append(call.kwargs[_ENCODED].detach().requires_grad_())
        call.kwargs = call.kwargs | {_ENCODED: inputs[-1]}
    outputs = [hidden_of(output) for output in block.run(traced)]
    given = []
    for call, output in zip(calls, outputs, strict=True):
        gradient = gradients.get(call.job)
        if gradient is None or gradient.shape != output.shape:
            # At the end of a tower: every direction counts alike.
            gradient = torch.empty_like(output).normal_(generator=generator)
            gradient /= output.detach().norm(dim=-1, keepdim=True).clamp(min=1e-12)
        given.append(gradient)
    found = torch.autograd.grad(outputs, inputs, given)[: len(calls)]
    gradients.update({call.job: x for call, x in zip(calls, found, strict=True)})
