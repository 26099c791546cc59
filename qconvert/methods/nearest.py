"""Nearest rounding: the planned tensors, one fused group in memory at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qconvert.calibration.ranges import Ranges
from qconvert.checkpoint.tensors import read_finite
from qconvert.formats import nvfp4
from qconvert.formats.padding import pad_parts
from qconvert.formats.weight import encode, largest_magnitude
from qconvert.layout.names import natural_order
from qconvert.planning.plan import Plan

NamedTensors = Iterator[tuple[str, Tensor]]


def quantized_tensors(plan: Plan, ranges: Ranges, device: torch.device) -> NamedTensors:
    """Every tensor of `plan.outputs`, once. `ranges` may be empty if the plan needs none."""
    groups = plan.layout.fused_groups
    group_led_by = {group[0].name: [x.name for x in group] for group in groups.values()}
    for name in sorted(plan.source.specs, key=natural_order):
        module, _, suffix = name.rpartition(".")
        if suffix != "weight" or module not in plan.schemes:
            if name not in plan.kv_scales:
                yield name, read_padded(plan, name)
        elif module in group_led_by:
            yield from _encode_group(plan, group_led_by[module], ranges, device)
    for name, (attention, kind) in plan.kv_scales.items():
        yield name, ranges.kv_scale(attention, kind)


def _encode_group(
    plan: Plan, modules: Sequence[str], ranges: Ranges, device: torch.device
) -> NamedTensors:
    """A server keeps one global scale for a fused matrix, so its parts must share theirs."""
    scheme = plan.schemes[modules[0]]
    weights = [read_padded(plan, f"{module}.weight").to(device) for module in modules]
    is_nvfp4 = scheme.storage == "nvfp4"
    global_scale = nvfp4.global_scale(max(map(largest_magnitude, weights))) if is_nvfp4 else None
    input_scale = ranges.input_global_scale(*modules) if scheme.has_input_scale else None
    for module, weight in zip(modules, weights, strict=True):
        encoded = encode(scheme.storage, weight, global_scale, input_scale)
        for suffix, tensor in encoded.tensors().items():
            yield f"{module}.{suffix}", tensor


def read_padded(plan: Plan, name: str) -> Tensor:
    tensor = read_finite(plan.source, name)
    padded = plan.padding.tensors.get(name) if plan.padding else None
    return pad_parts(tensor, padded.axis, padded.parts, padded.padded_size) if padded else tensor
