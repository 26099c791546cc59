"""Where a running model gets its tensors: an original model, or a checkpoint as vLLM loads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite, read_tensor
from qconvert.formats.minifloat import E4M3, E5M2, Minifloat
from qconvert.formats.schemes import WEIGHT_ONLY, Gemm, Scheme
from qconvert.formats.weight import QuantizedWeight, from_tensors
from qconvert.layout import kv_scales
from qconvert.layout.model import Layout
from qconvert.layout.ranks import ranks_of
from qconvert.targets.gpus import Target
from qconvert.targets.serving import served_gemm

CACHE_TYPES = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2}


@dataclass(frozen=True)
class Serving:
    """How the server is started. `cache` is None for a 16-bit KV cache.

    Without `round_inputs`, which no server offers, only the weights lose anything.
    """

    target: Target | None
    tp: int
    cache: Minifloat | None
    round_inputs: bool = True

    @property
    def rounded_in_attention(self) -> tuple[str, ...]:
        if self.cache is None:
            return ()
        has_fp8_queries = self.target and self.target.fp8_queries and self.cache == E4M3
        return kv_scales.KINDS if has_fp8_queries else ("k", "v")


@dataclass(frozen=True)
class ServedWeight:
    """`shares` has one entry for each rank that rounds its own slice of the input.

    With no `gemm`, no bundled kernel fits, and the input meets the decoded weight.
    """

    gemm: Gemm | None
    shares: tuple[QuantizedWeight, ...]


@dataclass(frozen=True)
class CacheRounding:
    kind: Minifloat
    scales: dict[str, Tensor]  # by q, k, v: only those that are rounded


@dataclass(frozen=True)
class Weights:
    """The functions take names on disk. The last two give None for what stays in 16 bits."""

    checkpoint: Checkpoint
    read: Callable[[Checkpoint, str], Tensor] = read_finite
    linear: Callable[[str], ServedWeight | None] = lambda module: None
    cache: Callable[[str], CacheRounding | None] = lambda attention: None


def served_weight(
    weight: QuantizedWeight, scheme: Scheme, module: str, layout: Layout, serving: Serving
) -> ServedWeight:
    linear = layout.linears.get(module)
    gemm = WEIGHT_ONLY[scheme.storage]
    if serving.round_inputs:
        gemm = served_gemm(scheme, serving.target, bool(linear and linear.expert is not None))
    if serving.tp == 1 or linear is None or linear.role.split != "columns":
        return ServedWeight(gemm, (weight,))
    step = linear.columns // ranks_of(linear.stack, serving.tp)
    starts = range(0, linear.columns, step)
    return ServedWeight(gemm, tuple(weight.columns(start, start + step) for start in starts))


def cache_rounding(serving: Serving, scale_of: Callable[[str], Tensor]) -> CacheRounding | None:
    scales = {kind: scale_of(kind) for kind in serving.rounded_in_attention}
    return CacheRounding(serving.cache, scales) if serving.cache else None


def stored_weights(
    checkpoint: Checkpoint, layout: Layout, schemes: Mapping[str, Scheme], serving: Serving
) -> Weights:
    """The checkpoint's own tensors, combined as vLLM combines them."""

    def largest_in_group(module: str, suffix: str) -> Tensor:
        linear = layout.linears.get(module)
        members = [x.name for x in layout.fused_groups[linear.fused_name]] if linear else [module]
        if linear and linear.expert is not None and suffix == "weight_global_scale":
            members = members[:1]  # of an expert's gate and up, it keeps the gate's
        scales = [read_tensor(checkpoint, f"{name}.{suffix}").float().max() for name in members]
        return torch.stack(scales).max().reshape(1)

    def linear(module: str) -> ServedWeight | None:
        if (scheme := schemes.get(module)) is None:
            return None
        tensors = {name: read_tensor(checkpoint, f"{module}.{name}") for name in scheme.suffixes}
        weight = from_tensors(scheme.storage, tensors)
        # vLLM keeps the largest global scale of a fused matrix, and does not rescale the rest.
        if weight.global_scale is not None:
            weight = replace(weight, global_scale=largest_in_group(module, "weight_global_scale"))
        if weight.input_global_scale is not None:
            shared = largest_in_group(module, "input_global_scale")
            weight = replace(weight, input_global_scale=shared)
        return served_weight(weight, scheme, module, layout, serving)

    def cache_scale(attention: str, kind: str) -> Tensor:
        name = kv_scales.find_scale(checkpoint.specs, attention, kind)
        scale = read_tensor(checkpoint, name).float().flatten() if name else torch.ones(1)
        if (
            len(scale) > layout.decoder.kv_heads
        ):  # per-head query scales: the largest in each KV group
            group = len(scale) // layout.decoder.kv_heads
            scale = scale.view(-1, group).amax(1).repeat_interleave(group)
        return scale

    def cache(attention: str) -> CacheRounding | None:
        return cache_rounding(serving, lambda kind: cache_scale(attention, kind))

    return Weights(checkpoint, read_tensor, linear, cache)
