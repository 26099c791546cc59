"""Mixed precision: what each unit would add to the KL in each scheme, from one backward pass."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.tensors import read_finite
from qconvert.formats.base import is_weight_only
from qconvert.formats.schemes import FP8_DYNAMIC, INT8, Scheme
from qconvert.formats.weight import input_round_trip, round_trip
from qconvert.methods.calibrate import MethodContext
from qconvert.methods.refine.backward_pass import run_backward_pass
from qconvert.methods.refine.folds import Folds
from qconvert.methods.refine.gradient_stats import GradientStats
from qconvert.methods.refine.smoothing import LEFT_BY_SOLVER
from qconvert.planning.int8_fallback import costly_units, with_finer
from qconvert.planning.mixing import best_mix
from qconvert.planning.plan import Plan
from qconvert.planning.size_budget import Choice, Losses
from qconvert.runtime.linear import dense_linear

# Where the gradient says nothing of the KL, a unit is kept in the finer scheme if there is room.
_IN_TOWER = 1e9
_OF_SEARCHED_SCALES = 0.7  # NVFP4's noise, against that under a scale from the group's maximum


def mix(context: MethodContext) -> Plan:
    """The plan that loses least within `plan.budget`, and that keeps int8 from doing damage."""
    plan, (losses, finer) = context.plan, prices(context)
    return best_mix(plan, losses, finer) if plan.budget else with_finer(plan, finer)


def prices(context: MethodContext) -> tuple[Losses, dict[str, Choice]]:
    """Each unit's loss in each scheme, and the units that must leave int8."""
    plan, priced = context.plan, _priced_schemes(context.plan)

    def summarize(by_matrix: dict[str, GradientStats], folds: Folds) -> dict[str, Tensor]:
        """For each unit, a loss for each of its schemes."""
        found: dict[str, Tensor] = {}
        for stats in by_matrix.values():
            unit, in_tower = stats.linears[0].unit, stats.linears[0].stack.is_tower
            if schemes := priced.get(unit):
                guessed = [_IN_TOWER * x.is_sub_byte for x in schemes]
                own = guessed if in_tower and plan.budget else _losses(plan, stats, folds, schemes)
                found[unit] = torch.tensor(own, dtype=torch.float64) + found.get(unit, 0)
        return found

    # A method of llmcompressor's is measured as if it rounded to nearest.
    backward = run_backward_pass(context, "mix", summarize)
    losses: dict[str, dict[Choice, float]] = defaultdict(lambda: defaultdict(float))
    for block in backward.blocks:
        for unit, own in backward.saved.summary(block).items():
            # A unit loses at each use: blocks may share it, and a block may run again.
            as_kl = own * backward.runs.get(block, 1) / (2 * backward.tokens)
            for scheme, loss in zip(priced[unit], as_kl.tolist(), strict=True):
                losses[unit][scheme] += loss
    in_int8 = {unit: own for unit, own in losses.items() if INT8 in own}
    return losses, costly_units(plan, in_int8) if plan.prices_int8 else {}


def _priced_schemes(plan: Plan) -> dict[str, list[Scheme]]:
    if plan.budget:
        own = {unit: [x for x in sizes if x] for unit, sizes in plan.budget.sizes.items()}
    else:
        in_int8 = (name for name, x in plan.schemes.items() if x == INT8)
        own = {plan.layout.linears[name].unit: [INT8] for name in in_int8}
    return {unit: x + [FP8_DYNAMIC] * (plan.prices_int8 and INT8 in x) for unit, x in own.items()}


def _capped(stats: GradientStats) -> GradientStats:
    """No token's gradient counts for more than the 99th percentile's.

    In the first blocks a few tokens have nearly all of it, and their effect is far from linear:
    taken as it is, it predicts seven times the real KL, and the budget goes to 16 bits there.
    """
    kept = (stats.tokens.quantile(0.99) / stats.tokens).nan_to_num(1.0).clamp(max=1)
    gradients = (stats.gradients * kept.sqrt()[:, None]).bfloat16()
    return replace(stats, gradients=gradients, columns=stats.columns * (kept @ stats.tokens))


def _losses(
    plan: Plan, uncapped: GradientStats, folds: Folds, schemes: Sequence[Scheme]
) -> list[float]:
    """Each rounding error, squared, times the squared gradient where it falls."""
    # Where one token is pooled, it rightly has all of the last block's gradient.
    stats = _capped(uncapped) if plan.layout.generates else uncapped
    first, device = stats.linears[0], stats.inputs.device
    inputs, columns, energy = stats.inputs.float(), stats.columns, stats.energy
    if axis := folds.columns(first.name):
        inputs = axis.apply(inputs, 1, -1)
        columns, energy = axis.apply(columns, 0, 2), axis.apply(energy, 0, -2)
    found = []
    for scheme in schemes:
        # A fleet is priced by the member that rounds most.
        gemms = (x.gemm(scheme, first.expert is not None) for x in plan.deployment.members)
        are_kept = all(map(is_weight_only, gemms))
        errors = (inputs if are_kept else input_round_trip(scheme.format, inputs)) - inputs
        is_unbalanced = scheme.integer_inputs and not plan.method.balances
        at_least = _along_gradients(plan, uncapped, errors) if is_unbalanced else 0
        found.append((stats.tokens @ errors.square_() @ columns).clamp(min=at_least))
    for linear, rows in zip(stats.linears, stats.rows.split(stats.heights), strict=True):
        weight = folds.read(plan.source, f"{linear.name}.weight", device).float()
        rows = axis.apply(rows, 0, -2) if (axis := folds.rows(linear.name, len(rows))) else rows
        for at, scheme in enumerate(schemes):
            errors = round_trip(scheme, weight) - weight
            found[at] += _left(plan, scheme) * (rows @ errors.square_() @ energy)
    return [loss.item() for loss in found]


def _along_gradients(plan: Plan, stats: GradientStats, errors: Tensor) -> float:
    """The loss from these very errors of the inputs, which need not be independent noise.

    Beside a huge channel int8 rounds most others to zero, so their errors add up. In one MLP of
    SmolLM2-1.7B that is nearly all of the model's loss, and as noise it would be a twentieth.
    """
    along, parts = errors.new_zeros(len(errors)), stats.gradients.split(stats.heights, 1)
    for linear, gradients in zip(stats.linears, parts, strict=True):
        weight = read_finite(plan.source, f"{linear.name}.weight").to(errors.device)
        along += dense_linear(errors, weight, None).mul_(gradients).sum(1)
    return along.square().sum().item()


def _left(plan: Plan, scheme: Scheme) -> float:
    if plan.method.name != "refine":
        return 1.0
    return LEFT_BY_SOLVER * (_OF_SEARCHED_SCALES if scheme.searched_group else 1)
