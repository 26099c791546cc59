"""Each stage's own error: it is fed the reference's input, so earlier faults do not reach it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qconvert import thresholds
from qconvert.calibration.sample import Sample
from qconvert.checks.weights.transforms import centered
from qconvert.runtime.attention import tap_of
from qconvert.runtime.block import Block, hidden_of, running_place
from qconvert.runtime.experts import Expert
from qconvert.runtime.model import Model
from qconvert.runtime.scheduler import Call, schedule

_HEAD_POSITIONS = 128
_EXPERT_TOKENS = 32
_SCORED_TOKENS = 64

Kind = Literal["embeddings", "block", "part", "scores", "gate", "expert", "head"]


@dataclass(frozen=True)
class StageError:
    """A stage's relative error. A part is a block's attention, or its MLP.

    The fields are keys of a report: `yardstick` is the error of nearest rounding (RTN) there.
    `gain` is how much stronger than RTN's the stage's output is, along the reference's, and
    `yardstick_gain` the same of RTN against the reference: rounding shrinks a little.
    `error_of_weights` is the error with unrounded inputs, where that was measured.
    `is_traded` says that a huge token is served better than by RTN. A solver seeks that, even at
    the cost of the other tokens.
    """

    name: str
    error: float
    yardstick: float = 0.0
    gain: float = 0.0
    kind: Kind = "block"
    yardstick_gain: float = 0.0
    error_of_weights: float | None = None
    is_traded: bool = False


@dataclass
class Inner:
    """The outputs of a block's parts and experts, by call. The keys suit any spelling on disk."""

    outputs: dict[str, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    stages: dict[str, tuple[str, Kind]] = field(default_factory=dict)


@contextmanager
def looking_inside(block: Block, calls: int) -> Iterator[Inner]:
    """For the first `calls`. Each expert is shown the first tokens, routed to it or not."""
    inner = Inner()

    places = {module: place for place, module in block.module.named_modules()}

    def keep(module: nn.Module, name: str, kind: Kind, output: Tensor) -> None:
        key, call = f"{places[module]} {kind}", 0 if kind == "expert" else running_place()
        if call < calls and call not in inner.outputs[key]:
            inner.stages[key] = name, kind
            inner.outputs[key][call] = output.flatten(0, -2).cpu()

    def after(name: str, kind: Kind, module: nn.Module, inputs: object, output: Any) -> None:
        # A router also gives its choices.
        values = (x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
        if (first := next(values, None)) is not None and first.numel():
            keep(module, name, kind, first)

    def peek(module: nn.Module, name: str, queries: Tensor, keys: Tensor) -> None:
        keep(module, name, "scores", _scores(queries, keys))

    def ask(expert: Expert, tokens: Tensor, _: int) -> None:
        keep(expert, expert.name, "expert", expert(tokens[:_EXPERT_TOKENS]))

    with ExitStack() as undo:
        hooked: dict[Kind, dict[str, nn.Module]] = {"part": block.parts, "gate": block.gates}
        for kind, modules in hooked.items() if calls else ():
            for name, module in modules.items():
                undo.enter_context(module.register_forward_hook(partial(after, name, kind)))
        for module in places if calls else ():
            if tap := tap_of(module):
                tap.peek = partial(peek, module, tap.name)
                undo.callback(setattr, tap, "peek", None)
        for experts in block.experts if calls else ():
            experts.visitor = ask
            undo.callback(setattr, experts, "visitor", None)
        yield inner


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """For each of the first tokens, its scores in all heads, less what the softmax ignores.

    Where attention is even, or all on one token, its output hardly shows a fault in q or k.
    """
    queries, keys = (x[0, :, :_SCORED_TOKENS].float() for x in (queries, keys))
    scores = queries @ keys.repeat_interleave(len(queries) // len(keys), dim=0).mT
    return (scores - scores.mean(2, keepdim=True)).transpose(0, 1).flatten(1)


def blame_block(
    block: Block,
    rtn: Block,
    calls: Sequence[Call],
    reference_calls: Sequence[Call],
    reference_inner: Inner,
    rotation: Tensor | None,
) -> list[StageError]:
    """The block's error, then its parts' and experts'."""
    dtype = calls[0].hidden.dtype

    def outputs_of(
        candidate: Block, contexts: Sequence[Call], turn: Tensor | None
    ) -> tuple[Tensor, Inner]:
        pairs = zip(contexts, reference_calls, strict=True)
        fed = [_fed(own, theirs, turn, dtype) for own, theirs in pairs]
        with looking_inside(candidate, len(fed)) as inner:
            outputs = candidate.run(fed)
        candidate.unload()
        return _tokens([hidden_of(output) for output in outputs]), inner

    back = None if rotation is None else rotation.T
    ours, our_inner = outputs_of(block, calls, rotation)
    # RTN gets the reference's positions and masks, in case the checkpoint's are wrong.
    rounded, rounded_inner = outputs_of(rtn, [x.cast(dtype) for x in reference_calls], None)
    before = _tokens([call.hidden for call in reference_calls])
    after = _tokens([hidden_of(call.output) for call in reference_calls])
    stages = [_stage(block.name, "block", rotated(ours, back), rounded, after, after - before)]
    for key, (name, kind) in our_inner.stages.items():
        sides = our_inner, rounded_inner, reference_inner
        count = 1 if kind == "scores" else None  # their width depends on the sample's length
        taken = sorted(our_inner.outputs[key])[:count]
        found, nearest, expected = (_tokens([x.outputs[key][at] for at in taken]) for x in sides)
        found = found if kind in ("scores", "gate") else rotated(found, back)
        expected = expected[: len(found)]
        stages.append(_stage(name, kind, found, nearest, expected, expected))
    return stages


def _fed(own: Call, theirs: Call, turn: Tensor | None, dtype: torch.dtype) -> Call:
    """The reference's activations, with the block's own positions and masks."""
    kept = {key: x for key, x in own.kwargs.items() if "position" in key or "mask" in key}
    kwargs = own.kwargs | theirs.cast(dtype).kwargs | kept
    return replace(own, hidden=rotated(theirs.hidden, turn).to(dtype), kwargs=kwargs)


def _stage(
    name: str, kind: Kind, ours: Tensor, rounded: Tensor, expected: Tensor, added: Tensor
) -> StageError:
    """A block's error is the mean over tokens, so that a few with huge values cannot hide the rest.

    Inside it, the median: a token may be routed otherwise, or be given next to nothing.
    """
    average = torch.mean if kind == "block" else torch.median
    error, rtn_error = (average(_token_errors(x, expected)).item() for x in (ours, rounded))
    gains = _gain(ours - rounded, added), _gain(rounded - expected, added)
    is_traded = is_trade(ours, rounded, expected)
    return StageError(name, error, rtn_error, gains[0], kind, gains[1], is_traded=is_traded)


def is_trade(ours: Tensor, rounded: Tensor, expected: Tensor) -> bool:
    lengths = expected.norm(dim=1)
    is_closer = (ours - expected).norm() < thresholds.TRADED_GAIN * (rounded - expected).norm()
    return bool(is_closer and lengths.max() > thresholds.HUGE_TOKEN * lengths.median())


def blame_embeddings(
    name: str, call: Call, reference_call: Call, rotation: Tensor | None
) -> StageError:
    """From the first block's input for a sample of text."""
    ours, theirs = _tokens([call.hidden]), _tokens([reference_call.hidden])
    choices = [theirs] if rotation is None else [theirs, centered(theirs)]  # as SpinQuant does
    error = min(_token_errors(ours, rotated(x, rotation)).mean().item() for x in choices)
    return StageError(name, error, kind="embeddings")


def blame_head(
    name: str, models: Sequence[Model], sample: Sample, output: Any, rotation: Tensor | None
) -> StageError:
    """The final norm and the head alone: every block is skipped, and gives the reference's last.

    `models` are the checkpoint, RTN and the reference.
    """

    def logits(model: Model, turn: Tensor | None) -> Tensor:
        hidden = rotated(hidden_of(output), turn).to(model.dtype)
        with schedule([model.job(list(sample))]) as passes:  # as a plain list, it has no images
            for (call,) in passes:
                call.output = hidden if isinstance(output, Tensor) else (hidden, *output[1:])
        final = passes.finish()[0][-_HEAD_POSITIONS:]
        return final if model.pooler else model.logits(final)

    subject, rtn, reference = models
    expected = logits(reference, None)
    error = _token_errors(logits(subject, rotation), expected).mean().item()
    # A lone logit may be near 0, where even a cast to 16 bits is a large part of it.
    of_cast = _token_errors(logits(rtn, None), expected).mean().item() if subject.pooler else 0.0
    return StageError(name, error, of_cast, kind="head")


def rotated(values: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return values
    return (values.float() @ rotation.to(values.device)).to(values.dtype)


def _tokens(samples: Sequence[Tensor]) -> Tensor:
    return torch.cat([sample.flatten(0, -2) for sample in samples]).double()


def _token_errors(found: Tensor, expected: Tensor) -> Tensor:
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(nan=1e30).clamp(max=1e30)


def _gain(difference: Tensor, addition: Tensor) -> float:
    along = (difference * addition).sum(1) / addition.square().sum(1).clamp(min=1e-30)
    return along.nan_to_num(posinf=1e30, neginf=-1e30).median().item()
