"""Nearest rounding: the planned tensors, one fused group in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qconvert.calibration.ranges import Ranges
from qconvert.checkpoint.tensors import read_finite
from qconvert.checkpoint.write import Put, writing
from qconvert.formats import nvfp4
from qconvert.formats.padding import pad_parts
from qconvert.formats.weight import encode, largest_magnitude
from qconvert.layout.names import natural_order
from qconvert.planning.plan import Plan
from qconvert.progress import progress

NamedTensors = Iterator[tuple[str, Tensor]]


def write_nearest(plan: Plan, ranges: Ranges, device: torch.device, folder: Path) -> None:
    with writing(folder, plan.outputs) as put, progress("Quantizing", plan.output_bytes) as advance:

        def counted(name: str, tensor: Tensor) -> None:
            put(name, tensor)
            advance(tensor.nbytes)

        put_all(quantized_tensors(plan, ranges, device), counted)


def quantized_tensors(plan: Plan, ranges: Ranges, device: torch.device) -> NamedTensors:
    """Every tensor of `plan.outputs`, once. `ranges` may be empty if the plan needs none."""
    groups = plan.layout.fused_groups
    group_led_by = {group[0].name: [x.name for x in group] for group in groups.values()}
    for module in sorted(plan.schemes.keys() & group_led_by.keys(), key=natural_order):
        yield from _encode_group(plan, group_led_by[module], ranges, device)
    yield from copied_tensors(plan, partial(read_finite, plan.source))
    yield from kv_scales(plan, ranges)


def put_all(tensors: NamedTensors, put: Put) -> None:
    for name, tensor in tensors:
        put(name, tensor)
        del tensor  # or the head would be read while the embeddings are still held


def copied_tensors(plan: Plan, read: Callable[[str], Tensor]) -> NamedTensors:
    """Those that are not quantized."""
    for name in sorted(plan.source.specs, key=natural_order):
        module, _, suffix = name.rpartition(".")
        if (suffix != "weight" or module not in plan.schemes) and name not in plan.kv_scales:
            yield name, padded(plan, name, read(name))


def kv_scales(plan: Plan, ranges: Ranges) -> NamedTensors:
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
    return padded(plan, name, read_finite(plan.source, name))


def padded(plan: Plan, name: str, tensor: Tensor, value: float = 0) -> Tensor:
    along = plan.padding.tensors.get(name) if plan.padding else None
    return pad_parts(tensor, along.axis, along.parts, along.padded_size, value) if along else tensor
