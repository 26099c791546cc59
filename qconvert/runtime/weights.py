"""Where a running model gets its tensors: an original model, or a checkpoint as vLLM loads it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from qconvert.checkpoint.quantization.dialects import dialect_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite, read_tensor
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.inputs import InputRounding, Mode, mode_of
from qconvert.formats.number_types import E4M3, E5M2, Minifloat
from qconvert.formats.schemes import INT8, Scheme
from qconvert.formats.weight import QuantizedWeight, with_scale
from qconvert.models.layout import Layout
from qconvert.models.ranks import ranks_of
from qconvert.runtime.online import online_rounding
from qconvert.servers.base import Attention, Release
from qconvert.servers.cache_faults import rounds_queries
from qconvert.servers.interface import tables_of
from qconvert.servers.lookup import served_gemm
from qconvert.servers.vllm import kv_cache
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import Target

CACHE_TYPES = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2}


@dataclass(frozen=True)
class Serving:
    """How the server is started. `cache` is None for a 16-bit KV cache.

    Without `round_inputs`, which no server offers, only the weights lose anything.
    """

    target: Target | None
    server: Release
    tp: int
    cache: Minifloat | None
    round_inputs: bool = True
    attention: Attention = field(default_factory=Attention)

    def gemm(self, scheme: Scheme, experts: bool = False) -> Gemm:
        return served_gemm(scheme, self.target, self.server, experts)

    @cached_property
    def rounded_in_attention(self) -> tuple[str, ...]:
        if self.cache is None:
            return ()
        if self.target is None or self.cache != E4M3:
            return "k", "v"
        has_queries = rounds_queries(self.server, self.target, self.attention)
        return kv_cache.KINDS if has_queries else ("k", "v")


# With no target, each scheme computes as it intends, whatever the release.
AS_INTENDED = Serving(None, NEWEST, tp=1, cache=None)


@dataclass(frozen=True)
class ServedWeight:
    """`shares` has one entry for each rank that rounds its own slice of the input.

    With an `order`, the weight's columns meet those of the input in that order.
    """

    gemm: Gemm
    shares: tuple[QuantizedWeight, ...]
    order: Tensor | None = None


@dataclass(frozen=True)
class CacheRounding:
    kind: Minifloat
    scales: dict[str, Tensor]  # by q, k, v: only those that are rounded


def _unquantized(name: str) -> None:
    return None


@dataclass(frozen=True)
class Weights:
    """The functions take names on disk. `linear` and `cache` give None for what stays in 16 bits.

    `fold` changes a tensor that has been read, on whichever device it is.
    """

    checkpoint: Checkpoint
    read: Callable[[Checkpoint, str], Tensor] = read_finite
    linear: Callable[[str], ServedWeight | None] = _unquantized
    cache: Callable[[str], CacheRounding | None] = _unquantized
    fold: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor

    @property
    def is_unquantized(self) -> bool:
        return self.linear is _unquantized


def input_rounding(scheme: Scheme, serving: Serving, experts: bool) -> Mode | None:
    """How the server rounds inputs, if it does and not in the format's own way."""
    if is_weight_only(serving.gemm(scheme, experts)):
        return None
    # vLLM rounds the inputs of experts symmetrically, whatever the config says.
    return None if experts and mode_of(scheme) == "asymmetric" else mode_of(scheme)


def served_weight(
    weight: QuantizedWeight,
    scheme: Scheme,
    module: str,
    layout: Layout,
    serving: Serving,
    static_inputs: Callable[[], InputRounding | None] = lambda: None,
) -> ServedWeight:
    linear, experts = layout.linears.get(module), is_expert(layout, module)
    inputs = None
    if serving.round_inputs and (how := input_rounding(scheme, serving, experts)):
        dynamic = InputRounding(scheme.format, is_per_tensor=how == "tensor")
        inputs = static_inputs() if how == "static" else dynamic
    gemm = serving.gemm(scheme, experts)
    if inputs:
        weight = replace(weight, inputs=inputs)
    if not serving.round_inputs:
        gemm = scheme.format.weight_only
    if serving.tp == 1 or linear is None or linear.role.split != "columns":
        return ServedWeight(gemm, (weight,))
    step = linear.columns // ranks_of(linear.stack, serving.tp)
    if (block := scheme.weights.block) and step % block[1]:  # vLLM refines these, and we don't
        step = linear.columns
    if dialect_of(scheme).deals_whole_groups:
        step += -step % scheme.weights.group
    shares = (weight.columns(start, start + step) for start in range(0, linear.columns, step))
    return ServedWeight(gemm, tuple(shares))


def is_expert(layout: Layout, module: str) -> bool:
    return module in layout.linears and layout.linears[module].expert is not None


def fused_with(layout: Layout, module: str) -> list[str]:
    """The modules of the matrix that this one is served in, itself included."""
    linear = layout.linears.get(module)
    return [x.name for x in layout.fused_groups[linear.fused_name]] if linear else [module]


def shares_largest_scale(scheme: Scheme, serving: Serving, experts: bool) -> bool:
    """Whether vLLM rounds the parts of a fused matrix again, under the largest of their scales."""
    if not (scheme.per_tensor and scheme.weights.type == "float"):
        return False
    rounds_inputs = not is_weight_only(serving.gemm(scheme, experts))
    is_meant_to = scheme.inputs is not None and dialect_of(scheme).always_shares_scales
    return experts or rounds_inputs or is_meant_to


def cache_rounding(serving: Serving, scale_of: Callable[[str], Tensor]) -> CacheRounding | None:
    scales = {kind: scale_of(kind) for kind in serving.rounded_in_attention}
    if "q" in scales and not tables_of(serving.server).caches.scales_queries:
        scales["q"] = torch.ones(1)
    return CacheRounding(serving.cache, scales) if serving.cache else None


def stored_weights(
    checkpoint: Checkpoint, layout: Layout, schemes: Mapping[str, Scheme], serving: Serving
) -> Weights:
    """The checkpoint's own tensors, combined as vLLM combines them."""
    dialect = dialect_of(next(iter(schemes.values()), INT8))  # a checkpoint has only one
    shared_inputs: dict[str, InputRounding] = {}
    at_load = online_rounding(lambda module: read_tensor(checkpoint, f"{module}.weight"))

    def static_inputs(module: str, scheme: Scheme) -> InputRounding:
        if not is_expert(layout, module):
            return load_static_inputs(checkpoint, scheme, fused_with(layout, module))
        # One scale serves all the experts of a layer.
        unit, leaves = layout.linears[module].unit, fused_with(layout, module)
        names = [f"{unit}.{{}}.{name.rpartition('.')[2]}" for name in leaves]
        if names[0] not in shared_inputs:
            sharing = [name.format(number) for name in names for number in range(layout.experts)]
            shared_inputs[names[0]] = load_static_inputs(checkpoint, scheme, sharing)
        return shared_inputs[names[0]]

    def linear(module: str) -> ServedWeight | None:
        if (scheme := schemes.get(module)) is None:
            return None
        fused, experts = fused_with(layout, module), is_expert(layout, module)
        if scheme.is_online:
            return served_weight(at_load(module, scheme, fused), scheme, module, layout, serving)
        weight = load_weight(checkpoint, module, scheme, fused, experts)
        if shares_largest_scale(scheme, serving, experts):
            weight = with_scale(weight, largest_scale(checkpoint, fused, "weight_scale"))
        inputs = partial(static_inputs, module, scheme)
        return served_weight(weight, scheme, module, layout, serving, inputs)

    def cache_scale(attention: str, kind: str) -> Tensor:
        name = kv_cache.scale_in_use(checkpoint.specs, attention, kind, dialect)
        scale = read_tensor(checkpoint, name).float().flatten() if name else torch.ones(1)
        kv_heads = layout.attention[attention].kv_heads
        if len(scale) > kv_heads:  # of queries, by head: each KV group's largest
            group = len(scale) // kv_heads
            scale = scale.view(-1, group).amax(1).repeat_interleave(group)
        return scale

    def cache(attention: str) -> CacheRounding | None:
        return cache_rounding(serving, partial(cache_scale, attention))

    return Weights(checkpoint, read_tensor, linear, cache)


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
