"""A module's stored tensors as vLLM holds them after loading, with the scales that it shares."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.formats.inputs import InputRounding
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight


def load_weight(
    checkpoint: Checkpoint, module: str, scheme: Scheme, fused: Sequence[str], is_expert: bool
) -> QuantizedWeight:
    """`checkpoint` is the common view, and `fused` the modules that share this one's matrix."""
    dialect = dialect_of(scheme)
    weight = dialect.load(checkpoint, module, scheme)
    if not scheme.format.has_global_scale:
        return weight

    def divisor(members: Sequence[str], suffix: str) -> Tensor:
        largest = torch.tensor([largest_scale(checkpoint, members, suffix)])
        return largest.reciprocal() if dialect.global_scales_multiply else largest

    # vLLM keeps the largest global scale of a fused matrix, and does not rescale the rest.
    # Of an expert's gate and up, it keeps the gate's.
    suffixes = dialect.suffixes(scheme)
    of_weight = divisor(fused[:1] if is_expert else fused, suffixes.global_scale)
    of_input = divisor(fused, suffixes.input_global_scale) if scheme.has_input_scale else None
    return replace(weight, global_scale=of_weight, input_global_scale=of_input)


def largest_scale(checkpoint: Checkpoint, modules: Sequence[str], suffix: str) -> float:
    scales = [read_tensor(checkpoint, f"{name}.{suffix}").float().max() for name in modules]
    return torch.stack(scales).max().item()


def load_static_inputs(
    checkpoint: Checkpoint, scheme: Scheme, sharing: Sequence[str]
) -> InputRounding:
    """`sharing` are the modules for which vLLM keeps one input scale."""
    if scheme.integer_inputs:  # int8 has one slot, which each part overwrites in order of name
        sharing = [max(sharing)]
    zero_point = 0
    if scheme.asymmetric_inputs:
        zero_point = int(read_tensor(checkpoint, f"{sharing[0]}.input_zero_point").item())
    scale = largest_scale(checkpoint, sharing, "input_scale")
    return InputRounding(scheme.format, scale, zero_point)
