"""Carries out a plan that needs data, by its method."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from qconvert import rules
from qconvert.calibration.key_noise import KEY_NOISE_SAMPLES, check_key_noise
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.output.write import writing
from qconvert.findings import Finding, finding_from
from qconvert.kernels.devices import device_name
from qconvert.methods.calibrate import (
    Calibration,
    Data,
    MethodContext,
    calibrated_scales,
    calibration_samples,
    measure,
)
from qconvert.methods.distill.samples import with_varied_text
from qconvert.methods.mixed import mix
from qconvert.methods.nearest import write_nearest
from qconvert.methods.refine.run import refine
from qconvert.methods.target_kl.run import Judge, meet_target
from qconvert.numerics import pinned_numerics
from qconvert.planning.plan import Plan, with_16_bit_cache
from qconvert.planning.timing.timeline import calibrating_on
from qconvert.runtime.memory import within_memory
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Weights
from qconvert.version import versions

_KEY_NOISE = "key-noise"


def write_calibrated(
    plan: Plan, data: Data, machine: Machine, work: Work, judge: Judge | None = None
) -> tuple[Plan, Calibration]:
    """Writes the shards. The plan that it returns has the mix and the cache that were chosen.

    A plan with a `kl_target` needs a `judge`.
    """
    if plan.method.holds_model:  # whatever the batch
        with redirect_stdout(sys.stderr):  # llmcompressor prints, even as it is imported
            from qconvert.methods.llmcompressor.model import empty_network

            empty_network(plan, plan.source, torch.float32)  # any refusal comes before the work
        with pinned_numerics():
            return _write(plan, data, work, judge, machine)
    return within_memory(machine, partial(_write, plan, data, work, judge))


def check_conditions(work: Work, machine: Machine) -> Iterator[Finding]:
    """Work may go on elsewhere, or after an upgrade. Sums then round otherwise, so that is said."""
    hardware = sorted(set(map(device_name, machine.devices)))
    parts = [f"{name} {version}" for name, version in versions().items()]
    parts += machine.workers.hardware if machine.workers else hardware
    now = ", ".join([*parts, f"{torch.get_num_threads()} threads"])
    for earlier in work.conditions(now):
        message = f"a part of the work was done with {earlier}, and the rest with {now}"
        yield rules.finding("resumed-otherwise", "resume", message)


def _write(
    plan: Plan, data: Data, work: Work, judge: Judge | None, machine: Machine
) -> tuple[Plan, Calibration]:
    result = Calibration()
    samples = calibration_samples(Weights(plan.source), data, machine, result)
    if plan.method.distills:
        samples = with_varied_text(samples, plan, data, machine)
    calibrating_on(len(samples), sum(map(len, samples)))
    context = MethodContext(plan, samples, machine, work, result)
    if plan.method.rounds_alone and not plan.is_mixed:  # its one pass also shows the keys
        _scales(context)
    _choose_cache(context)
    if judge:
        return meet_target(context, _round, judge), result
    if context.plan.is_mixed:
        context.plan = mix(context)
    _round(context)
    return context.plan, result


def _round(context: MethodContext) -> None:
    plan, work, result = context.plan, context.work, context.result
    if plan.method.name == "refine":
        refine(context)
    elif plan.method.holds_model:
        with redirect_stdout(sys.stderr):
            from qconvert.methods.llmcompressor.run import write_by_llmcompressor

            write_by_llmcompressor(context)
    else:
        measured = _scales(context)
        result.findings += map(finding_from, measured["findings"])
        scales = {name: x for name, x in measured["scales"].items() if name in plan.outputs}
        with writing(work, plan.outputs, plan.arrangement) as writer:
            write_nearest(plan, scales, writer)


def _scales(context: MethodContext) -> dict[str, Any]:
    def measured() -> dict[str, Any]:
        plan, samples, seen = context.plan, context.samples, Calibration()
        if points := plan.calibrated_points:
            measure(Weights(plan.source), plan.layout, points, samples, context.machine, seen)
            context.work.remember(_KEY_NOISE, seen.key_noise.by_module)
        found = calibrated_scales(plan, seen.ranges)
        scales = {name: x.squeeze().tolist() for name, x in found.items()}
        return {"scales": scales, "findings": list(map(asdict, seen.findings))}

    return context.work.remember("scales", measured)


def _choose_cache(context: MethodContext) -> None:
    """Under `--kv-cache auto`, the cache stays in 16 bits if fp8 would drown a layer's keys."""
    plan, few = context.plan, context.samples[:KEY_NOISE_SAMPLES]

    def measured() -> dict[str, Any]:
        seen, points = Calibration(), [*plan.kv_scales.values()]
        measure(Weights(plan.source), plan.layout, points, few, context.machine, seen, stage="keys")
        return seen.key_noise.by_module()

    has_choice = plan.kv_scales and plan.deployment.may_keep_16_bit_kv
    if has_choice and (note := check_key_noise(context.work.remember(_KEY_NOISE, measured))):
        context.result.findings.append(note)
        context.plan = with_16_bit_cache(plan)
