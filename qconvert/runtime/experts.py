"""A layer's experts, in place of transformers' 3-D parameters: each is loaded alone."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.models.roles import GATED, MIXTRAL_GATED
from qconvert.runtime.linear import linears_in, unload_linears
from qconvert.runtime.scheduler import is_scheduled, pause

# Called with each expert while it is loaded, all the layer's tokens, and how many it was routed.
Visitor = Callable[["Expert", Tensor, int], None]


class Expert(nn.Module):
    """Its linears have the names that they have on disk."""

    def __init__(
        self, names: tuple[str, ...], hidden: int, width: int, gate: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self._gate = gate
        shapes = ((hidden, width), (hidden, width), (width, hidden))
        for name, shape in zip(names, shapes, strict=True):
            self.add_module(name, nn.Linear(*shape, bias=False, device="meta"))

    @property
    def name(self) -> str:
        return linears_in(self)[0].name.rpartition(".")[0]

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.children()
        return down(self._gate(torch.cat([gate(x), up(x)], dim=-1)))


class Experts(nn.ModuleList):
    """Under a scheduler it pauses, so that the tokens of all samples reach each expert together."""

    visitor: Visitor | None = None
    stay_loaded = False

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if is_scheduled():
            return pause(0, tokens, self, chosen, weights)
        return self.mix(tokens, chosen, weights)

    def mix(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are `[tokens, experts for each token]`."""
        total = torch.zeros(tokens.shape, dtype=torch.float32, device=tokens.device)
        counts = chosen.flatten().bincount(minlength=len(self)).tolist()
        slots_of = chosen.flatten().argsort(stable=True).split(counts)
        for expert, slots in zip(self, slots_of, strict=False):
            if len(slots):
                rows = slots // chosen.shape[1]
                total[rows] += expert(tokens[rows]).float() * weights.flatten()[slots, None]
            if self.visitor:
                self.visitor(expert, tokens, len(slots))  # type: ignore[arg-type]
            if not self.stay_loaded:
                unload_linears(expert)
        return total.to(tokens.dtype)


def replace_experts(network: nn.Module, stored: Container[str]) -> None:
    """`stored` holds the in-memory names of the checkpoint's tensors."""
    for name, module in list(network.named_modules()):
        if _is_plain_experts(module):
            count, hidden, width = module.down_proj.shape
            is_mixtral = any(f"{name}.0.w1.weight{end}" in stored for end in ("", "_packed"))
            names = MIXTRAL_GATED if is_mixtral else GATED
            experts = (Expert(names, hidden, width, module._apply_gate) for _ in range(count))
            network.set_submodule(name, Experts(experts))


def _is_plain_experts(module: Any) -> bool:
    """Any other kind keeps its 3-D parameters, which the files then do not match."""
    unusual = ("is_transposed", "has_bias", "has_post_expert_norm")
    is_gated = getattr(module, "has_gate", False) and getattr(module, "is_concatenated", False)
    return is_gated and not any(getattr(module, flag, False) for flag in unusual)
