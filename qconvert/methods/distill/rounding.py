"""Rounds a block's matrices one after another, each fitted to what the earlier ones left."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from qconvert.calibration.ranges import Ranges
from qconvert.formats import inputs
from qconvert.formats.padding import unpad_parts
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import decode, input_round_trip, round_trip
from qconvert.methods.distill.drift import Drift
from qconvert.methods.distill.limits import allowed_share
from qconvert.methods.distill.refit import Miss, weight_change
from qconvert.methods.distill.residual import residual_writers
from qconvert.methods.distill.student import Served, Student
from qconvert.methods.refine.block_rounding import BlockRounder, Rounded
from qconvert.planning.plan import Plan
from qconvert.runtime.block import Block, hidden_of, running_place
from qconvert.runtime.model import Machine
from qconvert.runtime.scheduler import Call

_TOKENS_FOR_A_LIMIT = 256


@dataclass
class Distiller:
    """A `Rounder`. What the student cannot reach, such as experts, `plain` rounds as ever.

    It keeps the original's inputs of each matrix on the host, with the sample's place: one that
    needs none of the last experts overtakes the others.
    """

    plain: BlockRounder
    machine: Machine
    drift: Drift
    _student: Student | None = None
    _inputs: dict[str, list[tuple[int, Tensor]]] = field(default_factory=lambda: defaultdict(list))

    def observe(self, module: str, values: Tensor) -> None:
        linear = self.plain.plan.layout.linears[module]
        if linear.expert is not None or linear.stack.is_tower:
            self.plain.observe(module, values)
        elif fused := self.plain.matrix_led_by(module):
            self._inputs[fused].append((running_place(), values.to("cpu", copy=True)))

    def round(
        self,
        block: Block,
        ranges: Ranges,
        known: dict[str, Tensor],
        room: float,
        calls: Sequence[Call] = (),
    ) -> Iterator[Rounded]:
        plan = self.plain.plan
        names = dict.fromkeys(x.fused_name for x in plan.layout.by_block.get(block.name, []))
        own = {x: self._take(x) for x in names if x in self._inputs}
        can_follow = calls and not block.in_tower and all(map(_keeps_its_shape, calls))
        distilled = self._distill(block, calls, own, ranges, known) if can_follow else []
        for fused, seen in own.items():
            for values in seen:
                self.plain.hessians[fused].add(values.to(block.device))
        return chain(distilled, self.plain.round(block, ranges, known, room))

    def _take(self, fused: str) -> list[Tensor]:
        return [x for _, x in sorted(self._inputs.pop(fused), key=itemgetter(0))]

    def _distill(
        self,
        block: Block,
        calls: Sequence[Call],
        original: dict[str, list[Tensor]],
        ranges: Ranges,
        known: dict[str, Tensor],
    ) -> list[Rounded]:
        """It takes the matrices that it rounds out of `original`."""
        plain, dtype = self.plain, calls[0].hidden.dtype
        self._student = self._student or Student(plain.plan, plain.folds, dtype, self.machine)
        copy = self._student.blocks[block.name]
        shortest = min(calls, key=lambda call: call.hidden.numel())
        writers = residual_writers(copy, shortest.cast(dtype))
        drift = self.drift.before(calls)
        own = [
            replace(x.cast(dtype), hidden=x.hidden + y) for x, y in zip(calls, drift, strict=True)
        ]
        fitting = _Fitting(plain, block.device, ranges, known, original, writers, drift)
        once = {name for name, seen in original.items() if len(seen) == len(calls)}
        outputs = self._student.run(copy, own, once, fitting.round_matrix)
        pairs = zip(calls, outputs, strict=True)
        self.drift.after(block.name, calls, [x - hidden_of(call.output) for call, x in pairs])
        return fitting.results


def _keeps_its_shape(call: Call) -> bool:
    return hidden_of(call.output).shape == call.hidden.shape


@dataclass
class _Fitting:
    """One block's. `drift` follows the residual stream from one of the `writers` to the next."""

    plain: BlockRounder
    device: torch.device
    ranges: Ranges
    known: dict[str, Tensor]
    original: dict[str, list[Tensor]]
    writers: list[str]
    drift: list[Tensor]
    results: list[Rounded] = field(default_factory=list)

    def round_matrix(self, fused: str, given: dict[int, Tensor]) -> Served:
        plan, expected = self.plain.plan, self.original.pop(fused)
        group = [x.name for x in plan.layout.fused_groups[fused]]
        scheme = plan.schemes[group[0]]
        round_input = _input_rounding(scheme, self.ranges, group)
        is_writer = group == self.writers[:1]

        found = {}
        for place, x in given.items():  # without an opening that rows share, as the original's
            ours = round_input(x.flatten(0, -2)[-expected[place][..., 0].numel() :]).to(x.dtype)
            self.plain.hessians[fused].add(ours)
            found[place] = ours.cpu()

        def tokens() -> Iterator[tuple[int, Tensor, Tensor]]:
            """The original's inputs, and the student's."""
            for place, ours in found.items():
                theirs = expected[place].flatten(0, -2).to(self.device).float()
                yield place, theirs, ours.to(self.device).float()

        def misses(weight: Tensor) -> Iterator[Miss]:
            for place, theirs, ours in tokens():
                errors = (theirs - ours) @ weight.T
                yield Miss(ours, errors.sub_(self._last(place, errors)) if is_writer else errors)

        def refit(weight: Tensor, hessian: Tensor, anchors: Tensor | None, rows: Tensor) -> None:
            real = weight[:, : len(hessian)]
            change = weight_change(misses(real), hessian, anchors, rows)
            x = _some_tokens(expected).to(self.device)
            rounded = round_input(x)
            heights = [plan.padded.shape_of(name)[0] for name in group]
            for own, original in zip(change.split(heights), real.split(heights), strict=True):
                nearest = round_trip(scheme, original)
                original.addcmul_(own, allowed_share(own, original, nearest, x, rounded))

        rounded = self.plain.round_one(fused, self.ranges, self.known, self.device, refit)
        self.results.append(rounded)
        weights = {x: _decoded(plan, x, rounded, self.device) for x in group}
        if is_writer and len(self.writers) > 1:
            exact = self.plain.folds.read(plan.source, f"{group[0]}.weight", self.device).float()
            for place, theirs, ours in tokens():
                moved = ours @ weights[group[0]].T - theirs @ exact.T
                self._last(place, moved).add_(moved)
        self.writers = self.writers[is_writer:]
        return Served(weights, round_input)

    def _last(self, place: int, like: Tensor) -> Tensor:
        """A view of the drift of as many tokens."""
        self.drift[place] = self.drift[place].to(self.device).contiguous()
        return self.drift[place].flatten(0, -2)[-len(like) :]


def _some_tokens(samples: Sequence[Tensor]) -> Tensor:
    step = -(-sum(x[..., 0].numel() for x in samples) // _TOKENS_FOR_A_LIMIT)
    return torch.cat([x.flatten(0, -2)[::step] for x in samples]).float()


def _decoded(plan: Plan, module: str, rounded: Rounded, device: torch.device) -> Tensor:
    """Without its padding, which the student does not have."""
    weight = decode(rounded.weights[module].to(device))
    along = plan.padding.tensors.get(f"{module}.weight") if plan.padding else None
    linear = plan.layout.linears[module]
    size = (linear.rows, linear.columns)[along.axis] if along else 0
    return unpad_parts(weight, along.axis, along.parts, size) if along else weight


def _input_rounding(
    scheme: Scheme, ranges: Ranges, modules: list[str]
) -> Callable[[Tensor], Tensor]:
    """As the scheme intends, whatever the target. The result is in fp32."""
    if scheme.inputs is None:
        return Tensor.float
    scales = ranges.input_scales(scheme, *modules)
    if mode := inputs.mode_of(scheme):
        scale = float(scales["input_scale"]) if mode == "static" else None
        zero_point = int(scales.get("input_zero_point", 0))
        how = inputs.InputRounding(scheme.format, scale, zero_point, mode == "tensor")
        return partial(inputs.rounded, how=how)

    def rounded(x: Tensor) -> Tensor:
        tokens, divisor = x.flatten(0, -2).float(), scales.get("input_global_scale")
        return input_round_trip(scheme.format, tokens, divisor).reshape(x.shape)

    return rounded
