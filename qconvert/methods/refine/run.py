"""The second pass of `refine`: runs the balanced model, and writes each block as it is rounded."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from torch import Tensor

from qconvert import rules
from qconvert.checkpoint.output.write import ShardWriter, writing
from qconvert.checkpoint.tensors import TORCH_DTYPES, put_tensor
from qconvert.findings import finding_from
from qconvert.methods.calibrate import MethodContext, input_scales, measure
from qconvert.methods.distill.drift import Drift
from qconvert.methods.distill.rounding import Distiller
from qconvert.methods.meter import Rounder
from qconvert.methods.refine.backward_pass import BackwardPass, run_backward_pass
from qconvert.methods.refine.block_rounding import BlockRounder, Rounded
from qconvert.methods.refine.kept_folds import keep_folds
from qconvert.methods.refine.sensitivity import sensitivities
from qconvert.methods.source import padded, put_weight
from qconvert.models.layout import Linear
from qconvert.models.names import block_of
from qconvert.planning.method import Method
from qconvert.planning.plan import Plan
from qconvert.runtime.memory import batch_bytes
from qconvert.runtime.weights import Weights

_SAVED_STATE, _SINGULAR, _CUT = "study", "singular", "cut"  # names in the work folder
_SPARE_ON_A_CPU = 1 << 30


def study(context: MethodContext) -> BackwardPass:
    return run_backward_pass(context, _SAVED_STATE, sensitivities)


def refine(context: MethodContext) -> None:
    """Writes the shards. Resumed, it runs through the finished blocks without rounding them."""
    plan, work, result = context.plan, context.work, context.result
    backward = study(context)
    result.findings += backward.findings
    keep_folds(backward.folds, plan.source, work.checkpoint)
    with writing(work, plan.outputs, plan.arrangement) as writer:
        for name in filter(writer.lacks, plan.copied):  # first, or no shard would be finished
            dtype = TORCH_DTYPES[plan.source.specs[name].dtype]
            folded = backward.folds.read(plan.source, name).to(dtype)
            put_tensor(writer, name, padded(plan, name, folded))
        machine = context.machine
        room = machine.room / 2 if machine.workers else 0  # else nothing waits for the block
        spare = batch_bytes(machine.devices[0], room, _SPARE_ON_A_CPU)
        rounder: Rounder = (plain := BlockRounder(plan, backward.folds, spare))
        if plan.method.distills:  # each block then waits for the one before
            machine = replace(machine, workers=None)
            rounder = Distiller(plain, machine, Drift(work.notes, _ends_of_shards(plan, writer)))
        hook = _Writing(rounder, backward, context, writer)
        weights, points = Weights(plan.source, fold=backward.folds.apply), plan.calibrated_points
        measure(weights, plan.layout, points, context.samples, machine, result, hook)
    for fused in work.read_note(_SINGULAR) or {}:
        message = f"the Hessian of {fused} is singular, so each of its weights was rounded alone"
        result.findings.append(rules.finding("hessian-singular", fused, message))
    if cut := work.read_note(_CUT):  # perhaps by an earlier run, on a fuller GPU
        result.findings = [x for x in result.findings if x.code != cut["code"]]
        result.findings.append(finding_from(cut))


def _ends_of_shards(plan: Plan, writer: ShardWriter) -> set[str]:
    """The blocks after which an interrupted run may go on."""
    linears = sorted(map(plan.layout.linears.__getitem__, plan.schemes), key=lambda x: x.layer)
    own = (x for x in linears if not x.stack.is_tower)
    last = {writer.shard_name(f"{x.name}.weight_scale"): x.block for x in own}
    return set(list(last.values())[:-1])


@dataclass
class _Writing:
    """A `BlockHook`."""

    rounder: Rounder
    backward: BackwardPass
    context: MethodContext
    writer: ShardWriter
    has_rounded: bool = False

    @property
    def method(self) -> Method:
        return self.context.plan.method

    @property
    def runs(self) -> dict[str, int]:
        return self.backward.runs

    def wants(self, block: str) -> bool:
        """A block that is written in part is rounded whole again, and so in the same batches."""
        return any(self._lacks(x.name) for x in self._quantized(block))

    def known(self, block: str) -> dict[str, Tensor]:
        return self.backward.saved.summary(block)

    def store(self, block: str, results: Iterator[Rounded]) -> None:
        plan, work, seen = self.context.plan, self.context.work, self.context.result
        for name, point in plan.kv_scales.items():
            if block_of(point[0]) == block:
                grid = self.backward.folds.grid(*point)
                put_tensor(self.writer, name, seen.ranges.kv_scale(*point, grid))
        if self.wants(block) and not self.has_rounded:
            self.has_rounded = True
            if cuts := [x for x in seen.findings if x.code == "calibration-cut"]:
                work.note(_CUT, asdict(cuts[-1]))
        static = [x for x in self._quantized(block) if plan.schemes[x.name].static_inputs]
        for name, scale in input_scales(plan.schemes, static, seen.ranges).items():
            if self.writer.lacks(name):
                put_tensor(self.writer, name, scale)
        for rounded in results:
            if rounded.singular:
                earlier = work.read_note(_SINGULAR) or {}
                work.note(_SINGULAR, earlier | dict.fromkeys(rounded.singular, True))
            for module in list(filter(self._lacks, rounded.weights)):
                put_weight(self.writer, module, plan.schemes[module], rounded.weights[module])

    def _quantized(self, block: str) -> list[Linear]:
        plan = self.context.plan
        return [x for x in plan.layout.by_block.get(block, []) if x.name in plan.schemes]

    def _lacks(self, module: str) -> bool:
        return self.writer.lacks(f"{module}.weight_scale")
