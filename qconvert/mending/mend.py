"""The steps in their order, and the writing of the result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qconvert.checkpoint import quantization_config
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.work import Work
from qconvert.checkpoint.write import copy_side_files, writing
from qconvert.checks.contents import Contents
from qconvert.checks.execution import check_ahead
from qconvert.findings import Finding
from qconvert.layout.completeness import check_complete
from qconvert.layout.families import has_vision
from qconvert.layout.model import Layout
from qconvert.layout.names import natural_order
from qconvert.mending import release, restore, scales, side_files, weights
from qconvert.mending.leftovers import drop_leftovers
from qconvert.mending.narrowing import store_as_served
from qconvert.mending.patient import Patient, counted
from qconvert.methods.calibrate import Data
from qconvert.planning.deployment import Deployment
from qconvert.planning.entries import describe_quantization
from qconvert.planning.padding import plan_padding
from qconvert.progress import progress
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Serving
from qconvert.targets.dtypes import serving_dtype


@dataclass(frozen=True)
class Treatment:
    deployment: Deployment
    kv_cache: str
    original: tuple[Checkpoint, Layout] | None
    restore_vision: bool
    data: Data
    machine: Machine
    is_verified: bool = False


def mend(patient: Patient, treatment: Treatment, work: Work) -> list[Finding]:
    """Writes all but config.json, and returns what the checks of the copy may not find."""
    folder = work.checkpoint
    copy_side_files(patient.checkpoint, folder)
    if treatment.original:
        reference, layout = treatment.original
        side_files.restore_files(patient, reference, folder, treatment.deployment.server)
        if has_vision(reference.config) and (
            treatment.restore_vision or restore.is_tower_faulty(patient, reference)
        ):
            restore.restore_tower(patient, reference)
        restore.restore_mtp(patient, reference, layout)
        restore.restore_steering(patient, reference)
    drop_leftovers(patient)

    bad, checkpoint = patient.bad_tensors(), patient.checkpoint
    incomplete = [
        x.where for x in check_complete(checkpoint.config, checkpoint.specs, patient.layout)
    ]
    beyond_data = [
        x for x in bad if not (x.endswith("input_global_scale") or scales.KV_SCALE.search(x))
    ]
    if broken := sorted({*incomplete, *beyond_data}, key=natural_order):
        patient.left.append(
            f"missing or damaged, and only quantizing again helps: {counted(broken)}"
        )
    damaged = {name.rpartition(".")[0] for name in broken}
    weights.decode_unservable(patient, damaged)
    if weights.even_out(patient, damaged):
        bad = patient.bad_tensors()
    weights.unify_global_scales(patient, bad)
    notes = _mend_scales(patient, treatment, bad, can_run=not broken, folder=folder)
    release.suit_release(patient, treatment.deployment, folder)
    if broken:
        patient.left.append("padding was not looked at, because of that damage")
    else:
        notes += weights.pad(patient, treatment.deployment)
    store_as_served(patient, treatment.original, treatment.deployment.target)
    _write_tensors(patient.checkpoint, work)
    return [*notes, *patient.not_finite.values()]


def _mend_scales(
    patient: Patient, treatment: Treatment, bad: set[str], can_run: bool, folder: Path
) -> list[Finding]:
    kv_cache = release.cache_choice(patient, treatment.kv_cache, treatment.deployment)
    wanted = scales.wants_kv_scales(patient, kv_cache, treatment.deployment)
    if not wanted and scales.drop_kv_scales(patient):
        patient.changed.append("removed the KV scales, so that the cache is 16-bit")
    is_undeclared = wanted and patient.kv_strategy is None
    if is_undeclared:
        patient.kv_strategy = scales.stored_kv_strategy(patient)
    is_sound = patient.layout.is_mla or scales.are_kv_scales_sound(
        patient, bad, treatment.deployment
    )
    if is_undeclared and is_sound:
        patient.changed.append("set kv_cache_scheme, so that the stored KV scales are used")
    elif is_undeclared:
        patient.kv_strategy = None
    needs_kv = wanted and not is_sound
    inputs = [x for x in patient.schemes if f"{x}.input_global_scale" in bad]
    if not (needs_kv or inputs):
        return []
    if not can_run:
        patient.left.append("no scale was calibrated, because the checkpoint cannot run")
        return []
    if needs_kv:
        scales.drop_kv_scales(patient)
    if treatment.is_verified:
        _self_test(patient, treatment)
    return scales.calibrate_scales(
        patient, inputs, kv_cache if needs_kv else "none", treatment.data, treatment.machine, folder
    )


def _self_test(patient: Patient, treatment: Treatment) -> None:
    """Of the shapes that the copy will have, before calibration takes the GPU."""
    deployment, source = treatment.deployment, patient.checkpoint
    padding = plan_padding(patient.layout, source, patient.schemes, deployment)
    layout = patient.layout.with_widths(padding.padded_widths) if padding else patient.layout
    serving = Serving(deployment.target, deployment.tp, None)
    dtype = getattr(torch, serving_dtype(source.config, deployment.target))
    contents = Contents(source, layout, patient.schemes, None)
    check_ahead(contents, serving, treatment.machine.devices, dtype)


def _write_tensors(checkpoint: Checkpoint, work: Work) -> None:
    total = sum(spec.nbytes for spec in checkpoint.specs.values())
    with writing(work, checkpoint.specs) as writer, progress("Writing", total) as advance:
        for name, spec in writer.specs.items():
            writer.put(name, checkpoint.read(name))
            advance(spec.nbytes)


def mended_config(patient: Patient) -> dict[str, Any]:
    """The quantization config is written anew, from what the files now hold."""
    described = describe_quantization(
        patient.layout, patient.schemes, patient.main_scheme, bool(patient.kv_strategy)
    )
    if patient.kv_strategy:
        described["kv_cache_scheme"]["strategy"] = patient.kv_strategy
    return quantization_config.without(patient.checkpoint.config) | {
        "quantization_config": described
    }
