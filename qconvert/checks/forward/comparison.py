"""Runs the checkpoint beside its reference, block by block, loading each block once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from qconvert import thresholds
from qconvert.calibration.ranges import Ranges
from qconvert.calibration.sample import context_of
from qconvert.checks.forward import layer_error
from qconvert.checks.forward.cases import Case
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.forward.metrics import Scores, joined, score
from qconvert.checks.forward.reference_cache import sample_digest
from qconvert.checks.forward.reference_run import ReferenceRun, Trace
from qconvert.models.layout import POOLED, Layout
from qconvert.progress import Advance, progress
from qconvert.runtime.block import hidden_of
from qconvert.runtime.model import Model
from qconvert.runtime.passes import count_steps, scored_positions
from qconvert.runtime.scheduler import Call, schedule


@dataclass(frozen=True)
class Reference:
    """What one checkpoint is held against. `rtn` is the reference, rounded in its schemes.

    `rotation` turns the reference's residual stream into the checkpoint's, where they differ so.

    `unrounded` gives the checkpoint with unrounded inputs, if their rounding depends on no stored
    number but much on how channels are balanced, as int8's does. That loss is then no damage.
    """

    run: ReferenceRun
    rtn: Model
    rotation: Tensor | None
    unrounded: Callable[[], Model] | None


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

    def run(self) -> None:
        left = sorted(self.cases, key=lambda case: not case.is_blamed)
        samples = [case.sample for case in left]
        label = f"{'Comparing' if self.reference else 'Running'} {sum(map(len, samples)):,} tokens"
        with progress(
            label, count_steps(self.subject, samples) + len(samples), "compare"
        ) as advance:
            for wave in self.subject.waves(samples):
                if self.non_finite is None:
                    self._run_wave(left[: len(wave)], advance)
                left = left[len(wave) :]

    def _run_wave(self, wave: Sequence[Case], advance: Advance) -> None:
        subject, reference, is_first = self.subject, self.reference, not self.stages
        with ExitStack() as stack:
            ours = stack.enter_context(schedule([subject.job(case.sample) for case in wave]))
            if reference:
                theirs = reference.run.start(wave)
                stack.enter_context(closing(theirs.traces))
            for calls in ours:
                block = subject.run_block(calls)
                if not all(hidden_of(call.output).isfinite().all() for call in calls):
                    self.non_finite = block.name
                    return
                for call in calls:
                    self.peaks(block.name, "output", hidden_of(call.output))
                if reference and calls[0].job < theirs.live:
                    trace = next(theirs.traces)
                    self.stages += self._blame(reference, wave, calls, trace)
                block.unload()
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
        if reference.unrounded and is_far:
            again = layer_error.blame_block(reference.unrounded().blocks[number], *given)
            pairs = zip(found, again, strict=True)
            found = [replace(stage, error_of_weights=x.error) for stage, x in pairs]
        return stages + found

    @cached_property
    def _numbers(self) -> dict[Case, int]:
        """Equal for cases of the same tokens and images."""
        seen: dict[str, int] = {}
        return {x: seen.setdefault(sample_digest(x.sample), len(seen)) for x in self.cases}

    def _score(self, case: Case, final: Tensor, reference_final: Tensor | None) -> bool:
        """False if a logit is not finite."""
        pieces, parts = list(scored_positions(case.sample)), []
        if case.use == "ending":
            pieces = [(pieces[-1][0][-1:], pieces[-1][1][:0])]
        for positions, next_tokens in pieces:
            logits, expected = self.subject.logits(final[positions]), None
            if not logits.isfinite().all():
                return False
            if self.reference and reference_final is not None:
                expected = self.reference.run.model.logits(reference_final[positions])
            parts.append(score(logits, expected, next_tokens) | {"position": positions})
            parts[-1]["is_context"] = positions < context_of(case.sample)
            parts[-1]["sample"] = positions.new_full(positions.shape, self._numbers[case])
        self.scores[case] = joined(parts)
        if case.use != "evaluation":
            last = None if expected is None else expected[-1].clone()
            self.last_logits[case] = logits[-1].clone(), last
        elif case.is_traced and reference_final is not None:
            self.reference_states[case] = reference_final
        return True
