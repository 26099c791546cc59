"""The steps in their order, and the writing of the result."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qconvert.checkpoint.header import natural_order
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.output.write import copy_side_files, writing
from qconvert.checkpoint.quantization import config
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.self_test.kernel_choice import check_ahead
from qconvert.findings import Finding
from qconvert.methods.calibrate import Data
from qconvert.models.completeness import check_complete
from qconvert.models.layout import Layout
from qconvert.models.sections import has_vision
from qconvert.options import RepairOptions
from qconvert.planning.audio import needs_audio
from qconvert.planning.ignore_list import describe_quantization
from qconvert.planning.padding import plan_padding
from qconvert.planning.unquantized.output import cache_form, plain_arrangement
from qconvert.progress import progress
from qconvert.repairs import padding, restore, scales, server_workarounds, side_files, weights
from qconvert.repairs.extra_tensors import drop_leftovers
from qconvert.repairs.state import RepairState, counted
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import Serving
from qconvert.servers.deployment import Deployment
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.stored_forms import written_arrangement


@dataclass(frozen=True)
class RepairRequest:
    options: RepairOptions
    deployment: Deployment
    original: tuple[Checkpoint, Layout] | None
    data: Data
    machine: Machine


def repair_files(state: RepairState, request: RepairRequest, work: Work) -> list[Finding]:
    """Writes all but config.json, and returns what the checks of the copy may not find."""
    folder = work.checkpoint
    copy_side_files(state.checkpoint, folder)
    if request.original:
        reference, layout = request.original
        side_files.restore_files(state, reference, folder, request.deployment.server)
        if (has_vision(reference.config) or layout.blueprint.takes_audio) and (
            request.options.restore_vision or restore.is_tower_faulty(state, reference)
        ):
            restore.restore_tower(state, reference)
        restore.restore_mtp(state, reference, layout)
        restore.restore_fixed(state, reference, layout)
    drop_leftovers(state)

    bad = state.bad_tensors()
    incomplete = [x.where for x in check_complete(state.view, state.layout)]
    beyond_data = [
        x for x in bad if not (x.endswith(scales.OF_INPUTS) or scales.is_kv_scale(state.layout, x))
    ]
    if broken := sorted({*incomplete, *beyond_data}, key=natural_order):
        state.left.append(f"missing or damaged, and only quantizing again helps: {counted(broken)}")
    damaged = {name.rpartition(".")[0] for name in broken}
    weights.decode_unservable(state, damaged)
    if weights.unify_schemes(state, damaged):
        bad = state.bad_tensors()
    weights.unify_global_scales(state, bad)
    notes = _repair_scales(state, request, bad, can_run=not broken, folder=folder)
    server_workarounds.suit_release(state, request.deployment, folder)
    if broken:
        state.left.append("padding was not looked at, because of that damage")
    else:
        notes += padding.pad(state, request.deployment)
    weights.store_as_served(state, request.original, request.deployment.target)
    _write_tensors(state, work)
    return [*notes, *state.not_finite.values()]


def _repair_scales(
    state: RepairState, request: RepairRequest, bad: set[str], can_run: bool, folder: Path
) -> list[Finding]:
    kv_cache = server_workarounds.cache_choice(state, request.options.kv_cache, request.deployment)
    wanted = scales.wants_kv_scales(state, kv_cache, request.deployment)
    if not wanted and scales.drop_kv_scales(state):
        state.changed.append("removed the KV scales, so that the cache is 16-bit")
    is_undeclared = wanted and state.kv_strategy is None
    if is_undeclared:
        state.kv_strategy = scales.stored_kv_strategy(state)
    is_sound = bool(state.layout.why_no_kv_scales)  # qconvert could make no better ones
    is_sound = is_sound or scales.are_kv_scales_sound(state, bad, request.deployment)
    if is_undeclared and is_sound:
        state.changed.append("set kv_cache_scheme, so that the stored KV scales are used")
    elif is_undeclared:
        state.kv_strategy = None
    needs_kv = wanted and not is_sound
    inputs = scales.with_bad_inputs(state, bad)
    if request.deployment.audio == "missing":
        if inputs:
            what = f"the input scale of {counted(inputs)} must be calibrated"
            raise needs_audio(
                what, "quantize the original with a weight-only --scheme", state.layout
            )
        if needs_kv and kv_cache == "fp8":
            what = "an fp8 KV cache needs calibrated scales"
            raise needs_audio(what, "use --kv-cache none", state.layout)
        if needs_kv:
            scales.drop_kv_scales(state)
            state.changed.append("turned the fp8 cache off: new scales would need audio")
        return []
    if not (needs_kv or inputs):
        return []
    if not can_run:
        state.left.append("no scale was calibrated, because the checkpoint cannot run")
        return []
    if needs_kv:
        scales.drop_kv_scales(state)
    if not request.options.no_verify:
        _self_test(state, request)
    return scales.calibrate_scales(
        state, inputs, kv_cache if needs_kv else "none", request.data, request.machine, folder
    )


def _self_test(state: RepairState, request: RepairRequest) -> None:
    """Of the shapes that the copy will have, before calibration takes the GPU."""
    deployment, source = request.deployment, state.view
    padded = plan_padding(state.layout, source, state.schemes, deployment)
    layout = state.layout.with_widths(padded.padded_widths) if padded else state.layout
    contents = Contents(source, layout, state.schemes, None)
    for target in dict.fromkeys(x.target for x in deployment.members):
        serving = Serving(target, deployment.server, deployment.tp, None)
        dtype = getattr(torch, server_of(deployment.server).dtype(source.config, target))
        check_ahead(contents, serving, request.machine.devices, dtype)


def _write_tensors(state: RepairState, work: Work) -> None:
    checkpoint = state.checkpoint
    total = sum(spec.nbytes for spec in checkpoint.specs.values())
    arrange = written_arrangement if state.schemes else partial(plain_arrangement, checkpoint)
    arrangement = arrange(state.layout, checkpoint.specs)
    with (
        writing(work, checkpoint.specs, arrangement) as writer,
        progress("Writing", total) as advance,
    ):
        for name, spec in writer.specs.items():
            writer.put(name, checkpoint.read(name))
            advance(spec.nbytes)


def repaired_config(state: RepairState, deployment: Deployment) -> dict[str, Any]:
    """The quantization config is written anew, from what the files now hold."""
    rest, has_scales = config.without(state.checkpoint.config), bool(state.kv_strategy)
    if state.schemes:
        described = describe_quantization(
            state.layout, state.schemes, state.main_scheme, has_scales, state.server
        )
    elif has_scales:
        described = cache_form(rest, state.layout, deployment).described
    else:
        return rest
    if has_scales:
        described["kv_cache_scheme"]["strategy"] = state.kv_strategy
    return rest | {"quantization_config": described}
