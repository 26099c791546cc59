"""Which matrices of a block add straight to the residual stream, and so can take errors off it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.linear import linears_in
from qconvert.runtime.scheduler import Call

_TOLERANCE = 0.05  # of what the block adds, for the median token; the sums are in 16 bits


def residual_writers(block: Block, call: Call) -> list[str]:
    """In their order, up to the first part of the block that ends otherwise, as experts do.

    It is tried on `call`. A family that normalizes or scales a part's output has none.
    """
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, given: Any, output: Any) -> None:
        outputs[module] = hidden_of(output).clone()

    parts, before = list(block.parts.values()), call.hidden.clone()
    of_experts = {x for experts in block.experts for x in linears_in(experts)}
    with ExitStack() as hooks:
        for module in (*parts, *linears_in(block.module)):
            if module not in of_experts:
                hooks.enter_context(module.register_forward_hook(keep))
        after = hidden_of(block.run([call])[0])
    ran = [x for x in outputs if x in parts]
    if any(x.numel() != before.numel() for x in (after, *map(outputs.__getitem__, ran))):
        return []

    def flat(x: Tensor) -> Tensor:
        return x.reshape(-1, before.shape[-1]).to(before.device, torch.float32)

    if not ran or not _is_near(sum(flat(outputs[x]) for x in ran), flat(after) - flat(before)):
        return []
    writers = []
    for part in ran:
        alike = (
            x for x in linears_in(part) if x in outputs and outputs[x].numel() == before.numel()
        )
        last = next((x for x in alike if flat(outputs[x]).equal(flat(outputs[part]))), None)
        if last is None:
            break
        writers.append(last.name)
    return writers


def _is_near(found: Any, expected: Tensor) -> bool:
    return bool(((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < _TOLERANCE)
