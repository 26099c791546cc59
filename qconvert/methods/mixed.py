"""Mixed precision: what each unit would add to the KL in each scheme, from one backward pass."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from qconvert.calibration.sample import Sample
from qconvert.checkpoint.work import Work
from qconvert.formats import fp8, int8, nvfp4
from qconvert.formats.schemes import NVFP4_GROUP, Gemm, Scheme
from qconvert.formats.weight import decode, encode, largest_magnitude
from qconvert.methods.refine.balance import LEFT_BY_SOLVER
from qconvert.methods.refine.folds import Folds
from qconvert.methods.refine.study import study
from qconvert.methods.refine.traces import Trace
from qconvert.planning.budget import Choice
from qconvert.planning.mixing import best_mix
from qconvert.planning.plan import Plan
from qconvert.runtime.model import Machine
from qconvert.targets.serving import served_gemm

# Where the gradient says nothing of the KL, a unit is kept in the finer scheme if there is room.
_IN_TOWER = 1e9
_OF_SEARCHED_SCALES = 0.7  # NVFP4's noise, against that under a scale from the group's maximum


def mix(plan: Plan, samples: Sequence[Sample], machine: Machine, work: Work) -> Plan:
    """The plan that loses least within `plan.budget`."""
    assert plan.budget
    sizes = plan.budget.sizes

    def learn(traces: dict[str, Trace], folds: Folds) -> dict[str, Tensor]:
        """For each unit, a loss for each of its schemes."""
        found: dict[str, Tensor] = {}
        for trace in traces.values():
            unit, in_tower = trace.linears[0].unit, trace.linears[0].stack.is_tower
            if schemes := [x for x in sizes.get(unit, ()) if x]:
                guessed = [_IN_TOWER * (x.storage == "nvfp4") for x in schemes]
                own = guessed if in_tower else _losses(plan, _capped(trace), folds, schemes)
                found[unit] = torch.tensor(own, dtype=torch.float64) + found.get(unit, 0)
        return found

    # A method of llmcompressor's is measured as if it rounded to nearest.
    studied = study(plan, samples, machine, work, "mix", learn)
    losses: dict[str, dict[Choice, float]] = defaultdict(lambda: defaultdict(float))
    for block in studied.blocks:
        for unit, own in studied.notes.learnt(block).items():
            losses[unit].update(zip(filter(None, sizes[unit]), own.tolist(), strict=True))
    return best_mix(plan, losses)


def _capped(trace: Trace) -> Trace:
    """No token's gradient counts for more than the 99th percentile's.

    In the first blocks a few tokens have nearly all of it, and their effect is far from linear:
    taken as it is, it predicts seven times the real KL, and the budget goes to 16 bits there.
    """
    kept = (trace.tokens.quantile(0.99) / trace.tokens).nan_to_num(1.0).clamp(max=1)
    gradients = (trace.gradients * kept.sqrt()[:, None]).bfloat16()
    return Trace(trace.linears, trace.inputs, gradients, trace.columns * (kept @ trace.tokens))


def _losses(plan: Plan, trace: Trace, folds: Folds, schemes: Sequence[Scheme]) -> list[float]:
    """Each rounding error, squared, times the squared gradient where it falls."""
    first, device = trace.linears[0], trace.inputs.device
    inputs, columns, energy = trace.inputs.float(), trace.columns, trace.energy
    if axis := folds.columns(first.name):
        inputs = axis.apply(inputs, 1, -1)
        columns, energy = axis.apply(columns, 0, 2), axis.apply(energy, 0, -2)
    found = []
    for scheme in schemes:
        gemm = served_gemm(scheme, plan.deployment.target, first.expert is not None)
        found.append(trace.tokens @ (_rounded(gemm, inputs) - inputs).square_() @ columns)
    for linear, rows in zip(trace.linears, trace.rows.split(trace.heights), strict=True):
        weight = folds.read(plan.source, f"{linear.name}.weight").to(device, torch.float32)
        rows = axis.apply(rows, 0, -2) if (axis := folds.rows(linear.name, len(rows))) else rows
        for at, scheme in enumerate(schemes):
            back = decode(encode(scheme.storage, _in_groups(weight)))[:, : weight.shape[1]]
            found[at] += _left(plan, scheme) * (rows @ (back - weight).square_() @ energy)
    return [loss.item() for loss in found]


def _left(plan: Plan, scheme: Scheme) -> float:
    if plan.method.name != "refine":
        return 1.0
    return LEFT_BY_SOLVER * (_OF_SEARCHED_SCALES if scheme.storage == "nvfp4" else 1)


def _in_groups(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % NVFP4_GROUP))


def _rounded(gemm: Gemm, x: Tensor) -> Tensor:
    if gemm.endswith("weight-only"):
        return x
    if gemm == "nvfp4":
        divisor = nvfp4.global_scale(largest_magnitude(x)).to(x.device)
        return nvfp4.through_input(_in_groups(x), divisor)[:, : x.shape[1]]
    codes, scale = (int8 if gemm == "int8" else fp8).round_input(x)
    return codes.mul_(scale)
