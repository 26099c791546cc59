"""A module's stored tensors as vLLM holds them after loading, with the scales that it shares."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.formats import groups, packing
from qconvert.formats.inputs import InputRounding
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight, from_tensors


def load_weight(
    checkpoint: Checkpoint, module: str, scheme: Scheme, fused: Sequence[str], is_expert: bool
) -> QuantizedWeight:
    """`checkpoint` is the common view, and `fused` the modules that share this one's matrix."""
    if scheme.storage == "packed-int":
        return _load_groups(checkpoint, module, scheme)
    scale = read_tensor(checkpoint, f"{module}.{scheme.scale_suffix}")
    if scheme.storage != "nvfp4":
        codes = read_tensor(checkpoint, f"{module}.weight")
        if scheme.storage != "fp8-block":
            scale = scale.float().reshape(-1, 1).expand(len(codes), 1).contiguous()
        return from_tensors(scheme.storage, {"weight": codes, "weight_scale": scale})

    def divisor(members: Sequence[str], suffix: str) -> Tensor:
        largest = torch.tensor([largest_scale(checkpoint, members, suffix)])
        return largest.reciprocal() if scheme.dialect == "modelopt" else largest

    # vLLM keeps the largest global scale of a fused matrix, and does not rescale the rest.
    # Of an expert's gate and up, it keeps the gate's.
    of_weight, of_input = scheme.global_suffixes
    return QuantizedWeight(
        "nvfp4",
        read_tensor(checkpoint, f"{module}.weight_packed"),
        scale,
        divisor(fused[:1] if is_expert else fused, of_weight),
        divisor(fused, of_input) if scheme.has_input_scale else None,
    )


def largest_scale(checkpoint: Checkpoint, modules: Sequence[str], suffix: str) -> float:
    scales = [read_tensor(checkpoint, f"{name}.{suffix}").float().max() for name in modules]
    return torch.stack(scales).max().item()


def load_static_inputs(
    checkpoint: Checkpoint, scheme: Scheme, sharing: Sequence[str]
) -> InputRounding:
    """`sharing` are the modules for which vLLM keeps one input scale."""
    if scheme.storage != "int8":
        return InputRounding(scheme.storage, largest_scale(checkpoint, sharing, "input_scale"))
    last = max(sharing)  # int8 has one slot, which each part overwrites in the order of the names
    zero_point = 0
    if scheme.asymmetric_inputs:
        zero_point = int(read_tensor(checkpoint, f"{last}.input_zero_point").item())
    return InputRounding("int8", largest_scale(checkpoint, [last], "input_scale"), zero_point)


def _load_groups(checkpoint: Checkpoint, module: str, scheme: Scheme) -> QuantizedWeight:
    codes, scale = (read_tensor(checkpoint, f"{module}.{x}") for x in ("weight", "weight_scale"))
    columns = codes.shape[1]
    index = groups.ragged_index(columns, scheme.group or columns)
    if scheme.reordered:
        index = read_tensor(checkpoint, f"{module}.weight_g_idx").long()
    weight = QuantizedWeight("packed-int", codes, scale.float(), group_index=index)
    if not scheme.zero_points:
        return weight
    raw = checkpoint.read(f"{module}.weight_zero_point")
    zero_points = packing.unpack_zero_points(raw, scheme.bits, len(codes), scale.shape[1])
    return replace(weight, zero_point=torch.from_numpy(zero_points).float())
