"""Carries out a plan that needs data, by its method."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from qconvert.calibration.sample import Sample
from qconvert.checkpoint.work import Work
from qconvert.checkpoint.write import writing
from qconvert.findings import Finding, finding_from
from qconvert.kernels.devices import device_name
from qconvert.methods.calibrate import (
    Calibration,
    Data,
    calibrated_scales,
    calibration_samples,
    measure,
)
from qconvert.methods.mixed import mix
from qconvert.methods.nearest import write_nearest
from qconvert.methods.refine.run import refine
from qconvert.planning.plan import Plan
from qconvert.runtime.memory import within_memory
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Weights
from qconvert.version import versions


def write_calibrated(
    plan: Plan, data: Data, machine: Machine, work: Work
) -> tuple[Plan, Calibration]:
    """Writes the shards. Under a budget, the plan that it returns has the mix that was chosen."""
    if plan.method.is_peer:  # it holds the whole model, whatever the batch
        return _write(plan, data, work, machine)
    return within_memory(machine, partial(_write, plan, data, work))


def check_conditions(work: Work, machine: Machine) -> Iterator[Finding]:
    """Work may go on elsewhere, or after an upgrade. Sums then round otherwise, so that is said."""
    parts = [f"{name} {version}" for name, version in versions().items()]
    parts += map(device_name, machine.devices)
    now = ", ".join([*parts, f"{torch.get_num_threads()} threads"])
    for earlier in work.conditions(now):
        message = f"a part of the work was done with {earlier}, and the rest with {now}"
        fix = "nothing; only an unbroken run gives bytes that can be reproduced"
        yield Finding("resumed-otherwise", "note", "resume", message, fix)


def _write(plan: Plan, data: Data, work: Work, machine: Machine) -> tuple[Plan, Calibration]:
    result = Calibration()
    samples = calibration_samples(plan.source, data, machine.trust_remote_code, result)
    if plan.budget:
        plan = mix(plan, samples, machine, work)
    if plan.method.name == "refine":
        refine(plan, samples, machine, work, result)
    elif plan.method.is_peer:
        with redirect_stdout(sys.stderr):  # llmcompressor prints, even as it is imported
            from qconvert.methods.peer.run import write_by_peer

            write_by_peer(plan, samples, machine, work, result)
    else:
        measured = work.remember("scales", partial(_measured, plan, samples, machine))
        result.findings += map(finding_from, measured["findings"])
        with writing(work, plan.outputs) as writer:
            write_nearest(plan, measured["scales"], writer)
    return plan, result


def _measured(plan: Plan, samples: Sequence[Sample], machine: Machine) -> dict[str, Any]:
    seen = Calibration()
    if points := plan.calibrated_points:
        measure(Weights(plan.source), plan.layout, points, samples, machine, seen)
    scales = {name: scale.item() for name, scale in calibrated_scales(plan, seen.ranges).items()}
    return {"scales": scales, "findings": list(map(asdict, seen.findings))}
