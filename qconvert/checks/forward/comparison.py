"""Runs the checkpoint beside its reference, block by block, reading each block once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from qconvert import thresholds
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.sample import context_of
from qconvert.checkpoint.tensors import holding
from qconvert.checks.forward import layer_error
from qconvert.checks.forward.cases import Case, in_order
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.forward.metrics import Scores, joined, score
from qconvert.checks.forward.reference_cache import sample_digest
from qconvert.checks.forward.reference_run import ReferenceRun, Trace
from qconvert.models.layout import POOLED, Layout
from qconvert.models.names import block_of
from qconvert.progress import Advance, progress
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.passes import count_steps, scored_positions
from qconvert.runtime.scheduler import Call, schedule

_HELD_BYTES = 2 << 30  # of each model: a block of 70B in 16 bits


@dataclass(frozen=True)
class Reference:
    """What one checkpoint is held against. `rtn` is the reference, rounded in its schemes.

    `rotation` turns the reference's residual stream into the checkpoint's, where they differ so.

    `unrounded` gives the checkpoint with unrounded inputs, if their rounding depends on no stored
    number but much on how channels are balanced, as int8's does. That loss is then no damage.

    `smoothed_like` gives `rtn` with a block's own smoothing, if it has any and that is sound.
    """

    run: ReferenceRun
    rtn: Model
    rotation: Tensor | None
    unrounded: Callable[[], Model] | None
    smoothed_like: Callable[[str], Model | None]


@dataclass
class Comparison:
    """`non_finite` is the first stage that gave NaN or infinity; there are then no scores.

    `peaks` is shown each block's output. `last_logits` holds the checkpoint's and the reference's
    at each probe's end, and `reference_states` the reference's final states for the traced cases.
    """

    subject: Model
    reference: Reference | None
    layout: Layout
    cases: Sequence[Case]
    peaks: Ranges
    scores: dict[Case, Scores] = field(default_factory=dict)
    last_logits: dict[Case, tuple[Tensor, Tensor | None]] = field(default_factory=dict)
    reference_states: dict[Case, Tensor] = field(default_factory=dict)
    stages: list[StageError] = field(default_factory=list)
    non_finite: str | None = None

    @property
    def tables(self) -> list[dict[Case, Any]]:
        return [self.scores, self.last_logits, self.reference_states]

    @property
    def label(self) -> str:
        tokens = sum(len(case.sample) for case in self.cases)
        return f"{'Comparing' if self.reference else 'Running'} {tokens:,} tokens"

    def run(self, after_block: Callable[[Block], None]) -> None:
        """`after_block` is called while the weights of both models' block are still in memory."""
        left = in_order(self.cases)
        samples = [case.sample for case in left]
        steps = count_steps(self.subject, samples) + len(samples)
        with progress(self.label, steps, "compare") as advance:
            for number, wave in enumerate(self.subject.waves(samples)):
                if self.non_finite is None:
                    self.run_wave(left[: len(wave)], not number, advance, after_block)
                left = left[len(wave) :]

    def run_wave(
        self,
        wave: Sequence[Case],
        is_first: bool,
        advance: Advance = lambda _: None,
        after_block: Callable[[Block], None] = lambda _: None,
    ) -> None:
        subject, reference = self.subject, self.reference
        both = [subject, reference.run.model] if reference else []
        held = [(model.checkpoint, _worth_holding(model)) for model in both]
        with ExitStack() as stack:
            ours = stack.enter_context(schedule([subject.job(case.sample) for case in wave]))
            if reference:
                theirs = reference.run.start(wave)
                stack.enter_context(closing(theirs.traces))
            for calls in ours:
                with ExitStack() as in_memory:
                    for checkpoint, names in held:
                        in_memory.enter_context(holding(checkpoint, names[calls[0].block]))
                    block = subject.run_block(calls)
                    if not all(hidden_of(call.output).isfinite().all() for call in calls):
                        self.non_finite = block.name
                        block.unload()
                        return
                    for call in calls:
                        self.peaks(block.name, "output", hidden_of(call.output))
                    if reference and calls[0].job < theirs.live:
                        trace = next(theirs.traces)
                        self.stages += self._blame(reference, wave, calls, trace)
                    block.unload()
                    after_block(block)
                advance(len(calls))
            if reference:
                next(theirs.traces, None)  # it ends, and gives the final states
            if reference and is_first:
                models, last = (subject, reference.rtn, reference.run.model), trace.calls[0].output
                given = models, wave[0].sample, last, reference.rotation
                self.stages.append(layer_error.blame_head(self.layout.head or POOLED, *given))
            expected = theirs.finals if reference else [None] * len(wave)
            for case, final, reference_final in zip(wave, ours.finish(), expected, strict=True):
                if not self._score(case, final, reference_final):
                    self.non_finite = self.layout.head or POOLED
                    return
                advance(1)

    def _blame(
        self, reference: Reference, wave: Sequence[Case], calls: Sequence[Call], trace: Trace
    ) -> list[StageError]:
        """The errors of the block at which `calls` wait, and of its stages."""
        count = sum(wave[call.job].is_blamed for call in calls)  # they come first
        number, stages = calls[0].block, []
        ours, rtn = self.subject.blocks[number], reference.rtn.blocks[number]
        if not count or self.layout.in_copied_tower(ours.name):  # its tensors are compared
            return []
        rotation = None if ours.in_tower else reference.rotation
        texts = [at for at, call in enumerate(calls) if not wave[call.job].has_media]
        if ours.name == f"{self.layout.decoder.prefix}.0" and texts:
            pair = calls[texts[0]], trace.calls[texts[0]]
            stages.append(layer_error.blame_embeddings(self.layout.embeddings, *pair, rotation))
        given = rtn, calls[:count], trace.calls[:count], trace.inner, rotation
        found = layer_error.blame_block(ours, *given)
        is_far = any(x.error > thresholds.RTN_ERROR_RATIO * x.yardstick for x in found)
        is_scaled = any(abs(x.gain) > thresholds.PART_GAIN for x in found)
        if (is_far or is_scaled) and (smoothed := reference.smoothed_like(ours.name)):
            again = layer_error.blame_block(ours, smoothed.blocks[number], *given[1:])
            found = [_kinder(x, y) for x, y in zip(found, again, strict=True)]
        if reference.unrounded and is_far:
            again = layer_error.blame_block(reference.unrounded().blocks[number], *given)
            pairs = zip(found, again, strict=True)
            found = [replace(stage, error_of_weights=x.error) for stage, x in pairs]
        return stages + found

    def _score(self, case: Case, final: Tensor, reference_final: Tensor | None) -> bool:
        """False if a logit is not finite."""
        pieces, parts = list(scored_positions(case.sample)), []
        number = int(sample_digest(case.sample)[:12], 16)  # a float64 holds it
        if case.use == "ending":
            pieces = [(pieces[-1][0][-1:], pieces[-1][1][:0])]
        for positions, next_tokens in pieces:
            logits, expected = self.subject.logits(final[positions]), None
            if not all(x.isfinite() for x in logits.aminmax()):
                return False
            if self.reference and reference_final is not None:
                expected = self.reference.run.logits(reference_final[positions])
            parts.append(score(logits, expected, next_tokens) | {"position": positions})
            parts[-1]["is_context"] = positions < context_of(case.sample)
            parts[-1]["sample"] = positions.new_full(positions.shape, number)
        self.scores[case] = joined(parts)
        if case.use != "evaluation":
            last = None if expected is None else expected[-1].clone()
            self.last_logits[case] = logits[-1].clone(), last
        elif case.is_traced and reference_final is not None:
            self.reference_states[case] = reference_final
        return True


def _kinder(plain: StageError, smoothed: StageError) -> StageError:
    """One stage against two baselines, each of which a sound checkpoint may resemble."""
    wider = max(plain, smoothed, key=lambda x: x.yardstick)
    nearer = min(plain, smoothed, key=lambda x: abs(x.gain))
    is_traded = plain.is_traded or smoothed.is_traded
    return replace(nearer, yardstick=wider.yardstick, is_traded=is_traded)


def _worth_holding(model: Model) -> dict[int, list[str]]:
    """By a block's number, the tensors of its linears. Its experts may be larger than memory."""
    specs, by_block = model.checkpoint.specs, defaultdict[str, list[str]](list)
    for name in specs:
        module, _, suffix = name.rpartition(".")
        linear = model.layout.linears.get(module)
        if linear and linear.expert is None and suffix.startswith("weight"):
            by_block[block_of(name)].append(name)
    held = defaultdict[int, list[str]](list)
    for number, block in enumerate(model.blocks):
        names = by_block[block.name]
        ends = accumulate(specs[name].nbytes for name in names)
        held[number] = [x for x, end in zip(names, ends, strict=True) if end <= _HELD_BYTES]
    return held
