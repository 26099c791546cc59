"""Attention that shows q, k and v to an observer, and rounds them as an fp8 KV cache does.

transformers calls it after the norms and RoPE, so it sees the very values that enter the cache.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from qconvert.formats.fp8 import through_cache
from qconvert.models.derive.build import AttentionName, use_attention
from qconvert.models.layout import Layout
from qconvert.runtime.linear import Observer
from qconvert.runtime.weights import CacheRounding, Weights

# These names must hold neither "flash" nor "sdpa", which set off checks in transformers.
_FUSED = AttentionName("qconvert_fused")
_FUSED.wraps = "sdpa"
_EAGER = AttentionName("qconvert_eager")


@dataclass
class AttentionTap:
    """`observe` sees values before they are rounded, and `peek` sees q and k after."""

    name: str
    weights: Weights
    observe: Observer | None
    peek: Callable[[Tensor, Tensor], None] | None = None
    reached: bool = False

    @cached_property
    def _rounding(self) -> CacheRounding | None:
        return self.weights.cache(self.name)

    def __call__(self, kind: str, values: Tensor) -> Tensor:
        """`values` is `[batch, heads, tokens, head size]`."""
        self.reached = True
        if self.observe:
            self.observe(self.name, kind, values)
        if self._rounding is None or kind not in self._rounding.scales:
            return values
        scale = self._rounding.scales[kind].to(values.device).view(-1, 1, 1)
        return through_cache(values.float(), scale, self._rounding.kind)


def install(
    network: Any, layout: Layout, weights: Weights, observe: Observer | None
) -> list[AttentionTap]:
    """A tower has no cache, and so no taps."""
    taps = []
    for built, name in layout.attention_names.items():
        taps.append(AttentionTap(name, weights, observe))
        network.get_submodule(built).qconvert_tap = taps[-1]
    # The fused function has no soft cap (Gemma 2), and such families declare that.
    is_fused = network._supports_sdpa
    use_attention(network, lambda part: _FUSED if is_fused and part._supports_sdpa else _EAGER)
    return taps


def tap_of(module: nn.Module) -> AttentionTap | None:
    return getattr(module, "qconvert_tap", None)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **rest: Any,
) -> tuple[Tensor, None]:
    dtype = torch.float32 if query.device.type == "cpu" else query.dtype
    tap = tap_of(module)
    # Whisper scales its queries first. A server leaves that to the kernel, after any rounding.
    if tap and rest.get("scaling") == 1 and (scaling := getattr(module, "scaling", 1)) != 1:
        query, rest["scaling"] = query / scaling, scaling
    inputs = zip("qkv", (query, key, value), strict=True)
    q, k, v = ((tap(kind, values) if tap else values).to(dtype) for kind, values in inputs)
    if tap and tap.peek:
        tap.peek(q, k)
    if (bias := rest.get("position_bias")) is not None:
        rest["position_bias"] = bias.to(dtype)
    if attention_mask is not None and attention_mask.is_floating_point():
        attention_mask = attention_mask.to(dtype)
    attend = sdpa_attention_forward
    if module.config._attn_implementation != _FUSED:
        attend = sys.modules[type(module).__module__].eager_attention_forward
    output, _ = attend(module, q, k, v, attention_mask, **rest)
    return output.to(query.dtype), None


# Without its own kind of mask, each function silently loses padding and sliding windows.
for _name, _mask in ((_FUSED, sdpa_mask), (_EAGER, eager_mask)):
    AttentionInterface.register(_name, _attend)
    AttentionMaskInterface.register(_name, _mask)
