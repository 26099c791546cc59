"""The second pass of `refine`: runs the balanced model, and rounds each block as it is passed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

import torch
from torch import Tensor

from qconvert import rules
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.output.write import ShardWriter, writing
from qconvert.checkpoint.tensors import TORCH_DTYPES, put_tensor
from qconvert.findings import finding_from
from qconvert.formats.weight import QuantizedWeight
from qconvert.methods.calibrate import BlockHook, Calibration, MethodContext, input_scales, measure
from qconvert.methods.refine.backward_pass import BackwardPass, run_backward_pass
from qconvert.methods.refine.hessian import Hessian
from qconvert.methods.refine.kept_folds import keep_folds
from qconvert.methods.refine.matrix import column_metric, plain_metric, round_parts, unshrunk
from qconvert.methods.refine.sensitivity import Sensitivity, read_sensitivities, sensitivities
from qconvert.methods.refine.solver import RowMetric
from qconvert.methods.source import padded, put_weight
from qconvert.models.layout import Linear
from qconvert.models.names import block_of
from qconvert.planning.plan import Plan
from qconvert.runtime.block import Block
from qconvert.runtime.weights import Weights

_SAVED_STATE, _SINGULAR, _CUT = "study", "singular", "cut"  # names in the work folder


def refine(context: MethodContext) -> None:
    """Writes the shards. Resumed, it runs through the finished blocks without rounding them."""
    plan, work, result = context.plan, context.work, context.result
    backward = run_backward_pass(context, _SAVED_STATE, sensitivities)
    result.findings += backward.findings
    keep_folds(backward.folds, plan.source, work.checkpoint)
    with writing(work, plan.outputs, plan.arrangement) as writer:
        for name in filter(writer.lacks, plan.copied):  # first, or no shard would be finished
            dtype = TORCH_DTYPES[plan.source.specs[name].dtype]
            folded = backward.folds.read(plan.source, name).to(dtype)
            put_tensor(writer, name, padded(plan, name, folded))
        run = _Run(plan, backward, work, result, writer)
        hook = BlockHook(run.observe, run.round_block, backward.runs)
        weights, points = Weights(plan.source, backward.folds.read), plan.calibrated_points
        measure(weights, plan.layout, points, context.samples, context.machine, result, hook)
    for fused in work.read_note(_SINGULAR) or {}:
        message = f"the Hessian of {fused} is singular, so each of its weights was rounded alone"
        result.findings.append(rules.finding("hessian-singular", fused, message))
    if cut := work.read_note(_CUT):  # perhaps by an earlier run, on a fuller GPU
        result.findings = [x for x in result.findings if x.code != cut["code"]]
        result.findings.append(finding_from(cut))


@dataclass
class _Run:
    plan: Plan
    backward: BackwardPass
    work: Work
    seen: Calibration
    writer: ShardWriter
    hessians: dict[str, Hessian] = field(default_factory=lambda: defaultdict(Hessian))
    has_rounded: bool = False
    passed: set[str] = field(default_factory=set)

    def observe(self, module: str, point: str, values: Tensor) -> None:
        layout = self.plan.layout
        if point == "input" and module in self.plan.schemes and self._lacks(module):
            linear = layout.linears[module]
            is_first = linear is layout.fused_groups[linear.fused_name][0]
            if is_first and linear.block not in self.passed:  # a tower may run for each image
                self.hessians[linear.fused_name].add(values)

    def round_block(self, block: Block) -> None:
        plan, layout = self.plan, self.plan.layout
        for name, point in plan.kv_scales.items():
            if block_of(point[0]) == block.name:
                put_tensor(self.writer, name, self.seen.ranges.kv_scale(*point))
        quantized = [x for x in layout.by_block.get(block.name, []) if x.name in plan.schemes]
        linears = [x for x in quantized if self._lacks(x.name)]
        if linears and not self.has_rounded:
            self.has_rounded = True
            if cuts := [x for x in self.seen.findings if x.code == "calibration-cut"]:
                self.work.note(_CUT, asdict(cuts[-1]))
        static = [x for x in quantized if plan.schemes[x.name].static_inputs]
        for name, scale in input_scales(plan.schemes, static, self.seen.ranges).items():
            if self.writer.lacks(name):
                put_tensor(self.writer, name, scale)
        saved = self.backward.saved.summary(block.name)
        for fused in dict.fromkeys(x.fused_name for x in linears):
            group = layout.fused_groups[fused]
            parts = self._round(group, read_sensitivities(saved, group), block.device)
            for linear, part in zip(group, parts, strict=True):
                put_weight(self.writer, linear.name, plan.schemes[linear.name], part)
        self.passed.add(block.name)

    def _lacks(self, module: str) -> bool:
        """Alike for the parts of a fused matrix, which are in one shard."""
        return self.writer.lacks(f"{module}.weight_scale")

    def _round(
        self, group: list[Linear], known: list[Sensitivity], device: torch.device
    ) -> list[QuantizedWeight]:
        hessian = self.hessians.pop(group[0].fused_name)
        plan, names = self.plan, [f"{x.name}.weight" for x in group]
        scheme, shapes = plan.schemes[group[0].name], [plan.padded.shape_of(x.name) for x in group]
        anchors = known[0].anchors.to(device) if known else None
        columns = column_metric(hessian.mean(), anchors, shapes[0][1], scheme)
        if columns is None:
            earlier = self.work.read_note(_SINGULAR) or {}
            self.work.note(_SINGULAR, earlier | {group[0].fused_name: True})
            columns = plain_metric(shapes[0][1], scheme, device)
        rows = self._row_metric(group, known, device) if known else None
        read = (padded(plan, name, self.backward.folds.read(plan.source, name)) for name in names)
        weight = torch.cat([x.to(device, torch.float32) for x in read])
        parts = list(round_parts(scheme, weight, [x[0] for x in shapes], columns, rows))
        if not scheme.format.has_global_scale:
            return parts
        if scheme.has_input_scale:
            divisor = self.seen.ranges.input_global_scale(*(x.name for x in group)).to(device)
            parts = [replace(part, input_global_scale=divisor) for part in parts]
        return unshrunk(parts, weight, hessian.some_tokens(), rows.diagonal if rows else None)

    def _row_metric(
        self, group: list[Linear], known: list[Sensitivity], device: torch.device
    ) -> RowMetric:
        """Padded rows share no direction with the others, so they stay zero."""

        def stacked(key: str) -> Iterator[Tensor]:
            for linear, own in zip(group, known, strict=True):
                values = getattr(own, key).to(device, torch.float32)
                has_rows = linear.role.split != "columns"
                yield padded(self.plan, f"{linear.name}.weight", values) if has_rows else values

        diagonal = torch.cat(list(stacked("diagonal"))).clamp(min=1e-12)
        return RowMetric(diagonal, torch.cat(list(stacked("factor"))))
