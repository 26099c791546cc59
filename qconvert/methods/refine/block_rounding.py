"""Rounds a block's matrices. Those that are alike, as a layer's experts are, go in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qconvert.calibration.ranges import Ranges
from qconvert.formats.weight import QuantizedWeight
from qconvert.methods.refine.folds import Folds
from qconvert.methods.refine.hessian import Hessian
from qconvert.methods.refine.matrix import can_stack, column_metric, round_parts, unshrunk
from qconvert.methods.refine.sensitivity import Sensitivity, read_sensitivities
from qconvert.methods.refine.solver import RowMetric, solving_bytes
from qconvert.methods.source import padded
from qconvert.models.layout import Linear
from qconvert.planning.plan import Plan
from qconvert.runtime.block import Block
from qconvert.runtime.memory import batch_bytes
from qconvert.runtime.scheduler import Call

# Changes a padded weight in place, given its Hessian, any anchors, and each row's importance.
Refit = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]


@dataclass(frozen=True)
class Rounded:
    """One batch, on the CPU and by module. `singular` names the fused matrices without a metric."""

    weights: dict[str, QuantizedWeight]
    singular: list[str]


@dataclass(frozen=True)
class _Matrix:
    """The parts of a fused matrix, and their sensitivities if it has any."""

    linears: list[Linear]
    known: list[Sensitivity]


@dataclass
class BlockRounder:
    """A `Rounder`. It may hold `spare_bytes` of a block's inputs, so that the block ends sooner."""

    plan: Plan
    folds: Folds
    spare_bytes: int = 0
    seen_bytes: int = 0
    hessians: dict[str, Hessian] = field(default_factory=lambda: defaultdict(Hessian))

    def matrix_led_by(self, module: str) -> str | None:
        """The parts of a quantized, fused matrix share their input, so only the first's counts."""
        layout = self.plan.layout
        fused = layout.linears[module].fused_name
        is_first = module == layout.fused_groups[fused][0].name
        return fused if is_first and module in self.plan.schemes else None

    def observe(self, module: str, values: Tensor) -> None:
        if fused := self.matrix_led_by(module):
            self.seen_bytes += values.nbytes
            self.hessians[fused].add(values, may_defer=self.seen_bytes <= self.spare_bytes)

    def round(
        self,
        block: Block,
        ranges: Ranges,
        known: dict[str, Tensor],
        room: float,
        calls: Sequence[Call] = (),
    ) -> Iterator[Rounded]:
        """The matrices that were observed, and are not rounded yet."""
        plan, layout, self.seen_bytes = self.plan, self.plan.layout, 0
        names = dict.fromkeys(x.fused_name for x in layout.by_block.get(block.name, []))
        alike = defaultdict(list)
        for fused in filter(self.hessians.__contains__, names):
            group = layout.fused_groups[fused]
            matrix = _Matrix(group, read_sensitivities(known, group))
            shapes = tuple(plan.padded.shape_of(x.name) for x in group)
            kind = plan.schemes[group[0].name], shapes, group[0].columns, bool(matrix.known)
            alike[kind].append(matrix)
        budget = batch_bytes(block.device, room)
        for (scheme, shapes, *_), matrices in alike.items():
            heights = [x[0] for x in shapes]
            size = solving_bytes(sum(heights), shapes[0][1], scheme.searched_group)
            most = max(1, budget // size) if can_stack(scheme, heights) else 1
            for at in range(0, len(matrices), most):
                yield self._round(matrices[at : at + most], heights, ranges, block.device)

    def round_one(
        self,
        fused: str,
        ranges: Ranges,
        known: dict[str, Tensor],
        device: torch.device,
        refit: Refit,
    ) -> Rounded:
        group = self.plan.layout.fused_groups[fused]
        matrix = _Matrix(group, read_sensitivities(known, group))
        heights = [self.plan.padded.shape_of(x.name)[0] for x in group]
        return self._round([matrix], heights, ranges, device, refit)

    def _round(
        self,
        batch: Sequence[_Matrix],
        heights: list[int],
        ranges: Ranges,
        device: torch.device,
        refit: Refit | None = None,
    ) -> Rounded:
        first, is_known = batch[0].linears[0].name, bool(batch[0].known)
        scheme, width = self.plan.schemes[first], self.plan.padded.shape_of(first)[1]
        names = [x.linears[0].fused_name for x in batch]
        hessians = [self.hessians.pop(name) for name in names]
        anchors = _stacked([x.known[0].anchors for x in batch]).to(device) if is_known else None
        means = _stacked([x.mean() for x in hessians])
        rows = self._row_metric(batch, device) if is_known else None
        if refit:
            weight = self._weights(batch, heights, width, device)
            importance = rows.importance[0] if rows else weight.new_ones(sum(heights))
            refit(weight[0], means[0], None if anchors is None else anchors[0], importance)
        columns = column_metric(means, anchors, width, scheme)
        del means
        if not refit:  # not before, since the factorization takes the most memory
            weight = self._weights(batch, heights, width, device)
        parts = round_parts(scheme, weight, heights, columns, rows)
        inputs = None
        if scheme.has_input_scale:
            sharing = ([x.name for x in matrix.linears] for matrix in batch)
            inputs = torch.cat([ranges.input_global_scale(*modules) for modules in sharing])
        if scheme.format.has_global_scale:
            tokens = _stacked([x.some_tokens() for x in hessians])
            divisors = None if inputs is None else inputs.to(device)
            parts = unshrunk(parts, weight, tokens, divisors, rows.diagonal if rows else None)
        parts = [replace(part.to("cpu"), input_global_scale=inputs) for part in parts]
        weights = {
            linear.name: _one_of(part, at, height)
            for at, matrix in enumerate(batch)
            for linear, part, height in zip(matrix.linears, parts, heights, strict=True)
        }
        singular = [x for x, is_so in zip(names, columns.is_singular, strict=True) if is_so]
        return Rounded(weights, singular)

    def _weights(
        self, batch: Sequence[_Matrix], heights: list[int], width: int, device: torch.device
    ) -> Tensor:
        plan, stack = self.plan, torch.empty(len(batch), sum(heights), width, device=device)
        for matrix, whole in zip(batch, stack, strict=True):
            for linear, rows in zip(matrix.linears, whole.split(heights), strict=True):
                name = f"{linear.name}.weight"
                rows.copy_(padded(plan, name, self.folds.read(plan.source, name, device)))
        return stack

    def _row_metric(self, batch: Sequence[_Matrix], device: torch.device) -> RowMetric:
        """Padded rows share no direction with the others, so they stay zero."""

        def joined(matrix: _Matrix, key: str) -> Tensor:
            parts = []
            for linear, own in zip(matrix.linears, matrix.known, strict=True):
                values, has_rows = getattr(own, key), linear.role.split != "columns"
                parts += [
                    padded(self.plan, f"{linear.name}.weight", values) if has_rows else values
                ]
            return torch.cat(parts)

        diagonal = _stacked([joined(x, "diagonal") for x in batch]).to(device, torch.float32)
        factor = _stacked([joined(x, "factor").T for x in batch]).to(device)
        return RowMetric(diagonal.clamp(min=1e-12), factor.mT.contiguous().float())


def _one_of(batch: QuantizedWeight, at: int, height: int) -> QuantizedWeight:
    both = batch.global_scale, batch.input_global_scale
    of_weight, of_input = (None if x is None else x[at : at + 1] for x in both)
    rows = batch.rows(at * height, (at + 1) * height)
    return replace(rows, global_scale=of_weight, input_global_scale=of_input)


def _stacked(tensors: list[Tensor]) -> Tensor:
    """The short ones end in zeros. One alone is not copied: it may take several GB."""
    if len(tensors) == 1:
        return tensors[0][None]
    is_even = len(set(map(len, tensors))) == 1
    return torch.stack(tensors) if is_even else pad_sequence(tensors, batch_first=True)
