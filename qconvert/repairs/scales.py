"""Scales that depend on data, measured on the quantized checkpoint itself.

The original would not do: a smoothed checkpoint has other values, and other inputs to its linears.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from qconvert.calibration.key_noise import check_key_noise
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.location import Location, list_files
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.static.kv_cache import check_kv_scales
from qconvert.findings import Finding
from qconvert.formats.schemes import SCALAR, TensorSpec
from qconvert.methods.calibrate import Data, calibrate, sharing_inputs
from qconvert.models.layout import Layout
from qconvert.repairs.state import RepairState, counted, derived
from qconvert.runtime.memory import within_memory
from qconvert.runtime.model import Machine
from qconvert.runtime.weights import AS_INTENDED, stored_weights
from qconvert.servers.cache_faults import fp8_cache_support, takes_per_head_scales
from qconvert.servers.deployment import Deployment
from qconvert.servers.loaders.tensors import takes_stored_scales, written_scales
from qconvert.servers.served_model import attention_of
from qconvert.servers.vllm.kv_cache import KINDS, find_scale, why_no_kv_scales

OF_INPUTS = (".input_global_scale", ".input_scale", ".input_zero_point")
_ZERO_POINT = TensorSpec("I8", (1,))
_KV_SCALE = re.compile(r"\.(([qkv]|kv|prob|key|value)_|(q|[kv]_cache)\.)scale$")


def is_kv_scale(layout: Layout, name: str) -> bool:
    """A model may have a parameter of its own with such a name."""
    return bool(_KV_SCALE.search(name)) and not layout.naming.place(name)


def wants_kv_scales(state: RepairState, kv_cache: str, deployment: Deployment) -> bool:
    """Whether the output has an fp8 cache. `auto` gives none to a checkpoint made without one."""
    if kv_cache != "auto":
        return kv_cache == "fp8"
    supports = {fp8_cache_support(x.target, x.server) for x in deployment.members}
    if ("unconfirmed" in supports and "no" not in supports) or why_no_kv_scales(
        state.layout, deployment.server
    ):
        return state.kv_strategy is not None
    was_meant = state.kv_strategy is not None or stored_kv_strategy(state) is not None
    return was_meant and supports == {"yes"}


def stored_kv_strategy(state: RepairState) -> str | None:
    """What the keys' scales imply. None if there are none, or only the placeholder 1.0."""
    checkpoint = state.checkpoint
    names = (find_scale(checkpoint.specs, x, "k") for x in state.layout.attention_modules)
    values = [read_tensor(checkpoint, name).float() for name in names if name]
    if all((x == 1).all() for x in values):
        return None
    return "attn_head" if values[0].numel() > 1 else "tensor"


def are_kv_scales_sound(state: RepairState, bad: Collection[str], deployment: Deployment) -> bool:
    layers = attention_of(state.checkpoint.config, state.layout)
    takes_each_head = all(
        takes_per_head_scales(x.target, x.server, layers) for x in deployment.members
    )
    strategies = ("tensor", *(["attn_head"] * takes_each_head))
    return (
        state.kv_strategy in strategies
        and not any(check_kv_scales(state.contents, "auto"))
        and takes_stored_scales(state.checkpoint, state.layout, deployment.server)
        and not any(is_kv_scale(state.layout, name) for name in bad)
    )


def drop_kv_scales(state: RepairState) -> bool:
    """False if there was nothing to drop."""
    names = [name for name in state.checkpoint.specs if is_kv_scale(state.layout, name)]
    had_any = bool(names or state.kv_strategy)
    state.change({}, names)
    state.kv_strategy = None
    return had_any


def with_bad_inputs(state: RepairState, bad: Collection[str]) -> list[str]:
    """The modules whose input scale is bad, or is static and not that of its whole fused matrix."""
    found = [x for x in state.schemes if any(x + suffix in bad for suffix in OF_INPUTS)]
    for group in state.layout.fused_groups.values():
        modules = [x.name for x in group if x.name in state.schemes and x.name not in found]
        static = (f"{x}.input_scale" for x in modules if state.schemes[x].static_inputs)
        if len({read_tensor(state.checkpoint, name).item() for name in static}) > 1:
            found += modules
    return found


def calibrate_scales(
    state: RepairState,
    inputs: list[str],
    kv_cache: str,
    data: Data,
    machine: Machine,
    folder: Path,
) -> list[Finding]:
    """`inputs` are modules whose input scale is bad. `folder` holds the side files.

    A `kv_cache` of `none` leaves the cache as it is.
    """
    layout = state.layout
    sharing, wanted = sharing_inputs(state.schemes, layout.linears.values()), set(inputs)
    groups = [x for x in sharing if wanted.intersection(x)]
    groups += [[x] for x in inputs if x not in layout.linears]
    kinds = () if kv_cache == "none" else KINDS
    cached = written_scales(layout, kinds, state.server)
    points = [*((module, "input") for group in groups for module in group), *cached.values()]
    # Inputs stay unrounded, so that a bad scale cannot spoil what the next layer sees.
    schemes = {x: s.without_input_scale() for x, s in state.schemes.items()}
    if machine.devices[0].type == "cpu":
        from qconvert.kernels import cpu

        machine = replace(machine, kernel=cpu.linear)
    write_json(folder / "config.json", state.checkpoint.config)
    try:
        location = Location(state.checkpoint.name, folder, list_files(folder))
        checkpoint = replace(state.view.with_tensors({}), location=location)
        weights = stored_weights(checkpoint, layout, schemes, AS_INTENDED)
        result = within_memory(machine, partial(calibrate, weights, layout, points, data))
    finally:
        (folder / "config.json").unlink()  # it is written last, when the folder is whole

    if kv_cache == "auto" and (note := check_key_noise(result.key_noise.by_module())):
        cached = {}
        result.findings.append(note)
        state.changed.append("turned the fp8 cache off, since it would drown a layer's keys")
    added = {x: derived(SCALAR, partial(result.ranges.kv_scale, *at)) for x, at in cached.items()}
    for group in groups:
        for suffix, value in result.ranges.input_scales(state.schemes[group[0]], *group).items():
            shared = derived(SCALAR if value.is_floating_point() else _ZERO_POINT, value.clone)
            added |= {f"{module}.{suffix}": shared for module in group}
    state.change(added)
    if inputs:
        state.changed.append(f"calibrated the input scale of {counted(inputs)}")
    if cached:
        state.kv_strategy = "tensor"
        state.changed.append(f"calibrated fp8 KV scales for {len(cached) // len(KINDS)} layers")
    return result.findings
