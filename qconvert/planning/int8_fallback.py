"""int8 without balancing: which matrices leave it, and for which scheme.

int8 rounds a token's inputs under one scale, so a few huge channels wipe out the rest. That is
ruinous in a few matrices of some models, and harmless in most.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from qconvert import rules
from qconvert.formats.schemes import FP8_DYNAMIC, INT8
from qconvert.models.layout import Linear
from qconvert.planning.gpu_memory import spare_bytes
from qconvert.planning.plan import Plan, reassigned
from qconvert.planning.shapes import kernels_for
from qconvert.planning.size_budget import Choice, Losses

# int8 may lose this many times what fp8 would, or else a KL that is too small to matter.
_TIMES_FP8 = 1.25
_SMALL_KL = 0.005


def costly_units(plan: Plan, losses: Losses) -> dict[str, Choice]:
    """The fewest weights that must leave int8. `losses` prices units in int8 and fp8-dynamic."""
    layout, finer = plan.layout, _finer_schemes(plan, losses)
    weights = dict.fromkeys(losses, 0)
    stacks: dict[bool, dict[str, None]] = {False: {}, True: {}}
    for linear in (x for x in layout.linears.values() if x.unit in losses):
        weights[linear.unit] += linear.rows * linear.columns
        stacks[linear.stack.is_tower][linear.unit] = None

    def saved(unit: str) -> float:
        return losses[unit][INT8] - (losses[unit][finer[unit]] if finer[unit] else 0)

    chosen: dict[str, Choice] = {}
    room = spare_bytes(plan.padded, plan.load, plan.deployment)
    for is_tower, units in stacks.items():  # a tower's losses are no KL, and are weighed apart
        allowed = _TIMES_FP8 * sum(losses[x][FP8_DYNAMIC] for x in units)
        excess = sum(losses[x][INT8] for x in units) - max(allowed, 0 if is_tower else _SMALL_KL)
        for unit in sorted(units, key=lambda x: -saved(x) / weights[x]):
            added = 0 if finer[unit] else weights[unit]
            if excess > 0 and saved(unit) > 0 and added <= room:
                chosen[unit], excess, room = finer[unit], excess - saved(unit), room - added
    return chosen


def with_finer(plan: Plan, units: Mapping[str, Choice]) -> Plan:
    if not units:
        return plan
    if not any(units.get(plan.layout.linears[x].unit, INT8) for x in plan.schemes):
        units = dict(list(units.items())[:-1])  # a checkpoint must quantize something
    mixed = reassigned(plan, units)
    moved = [x for x in plan.schemes if mixed.schemes.get(x) != plan.schemes[x]]
    share = _weights(plan, moved) / _weights(plan, list(plan.schemes))
    others = " or ".join(dict.fromkeys(x.name if x else "16 bits" for x in units.values()))
    message = (
        f"int8 would lose much in {len(units)} fused matrices, which hold {share:.1%} of the "
        f"weights to be quantized, so they are in {others}"
    )
    first, *rest = units
    note = rules.finding("scheme-mixed", first, message, count=len(units), also=tuple(rest[:20]))
    return replace(mixed, findings=[*mixed.findings, note])


def _weights(plan: Plan, modules: list[str]) -> int:
    return sum(math.prod(plan.layout.shape_of(module)) for module in modules)


def _finer_schemes(plan: Plan, losses: Losses) -> dict[str, Choice]:
    """fp8, or else 16 bits. A unit stays in int8 where the server takes neither beside that."""
    known = {(x.code, x.severity) for x in plan.findings} | {("scheme-fallback", "warning")}

    def is_served(linear: Linear, choice: Choice) -> bool:
        if choice:
            kernels = kernels_for(linear, choice, plan.deployment)
            # A kernel that widens the weights at every call is slower than 16 bits.
            if any(not x or x.mode == "dequantized" for x in kernels):
                return False
        elif len(losses) == 1:
            return False
        found = reassigned(plan, {linear.unit: choice}).findings
        return all(x.severity == "note" or (x.code, x.severity) in known for x in found)

    by_kind: dict[tuple[bool, str], Choice] = {}
    finer = {}
    for first, *_ in plan.layout.served_groups.values():
        if first.unit in losses and first.unit not in finer:
            if (kind := (first.stack.is_tower, first.path)) not in by_kind:
                by_kind[kind] = next((x for x in (FP8_DYNAMIC, None) if is_served(first, x)), INT8)
            finer[first.unit] = by_kind[kind]
    return finer
