"""A layer's experts, in place of transformers' 3-D parameters: each is loaded alone."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.models import blueprint
from qconvert.models.derive.experts import activate, finish, read_experts
from qconvert.models.roles import GATED
from qconvert.runtime.linear import linears_in, unload_linears
from qconvert.runtime.scheduler import Call, is_scheduled, pause

# Called with each expert while it is loaded, all the layer's tokens, and how many it was routed.
Visitor = Callable[["Expert", Tensor, int], None]


class Expert(nn.Module):
    """`stack` is transformers' module, which knows the activation."""

    def __init__(self, stack: Any, form: blueprint.Experts) -> None:
        super().__init__()
        self._activate, self._finish = partial(activate, stack, form), partial(finish, stack)
        shapes = (form.hidden, form.width), (form.hidden, form.width), (form.width, form.hidden)
        for name, shape in list(zip(GATED, shapes, strict=True))[not form.has_gate :]:
            self.add_module(name, nn.Linear(*shape, form.has_bias, "meta", stack.down_proj.dtype))

    @property
    def name(self) -> str:
        return linears_in(self)[0].name.rpartition(".")[0]

    def forward(self, x: Tensor) -> Tensor:
        *first, down = self.children()
        return self._finish(down(self._activate(*(linear(x) for linear in first))))


class Experts(nn.Module):
    """Under a scheduler it pauses, so that the tokens of all samples reach each expert together."""

    visitor: Visitor | None = None
    stay_loaded = False

    def __init__(self, stack: Any) -> None:
        super().__init__()
        self.form = read_experts(stack)
        self.members = [Expert(stack, self.form) for _ in range(self.form.number)]
        for name, child in (*enumerate(self.members), *stack.named_children()):
            self.add_module(str(name), child)

    def forward(self, tokens: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        if self.form.is_routed_outside:
            return self._run_routed(tokens)
        return self._run(tokens, *routing, *named.values())

    def _run(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if is_scheduled():
            return pause(0, tokens, self, chosen, weights)
        return self.mix(tokens, chosen, weights)

    def _run_routed(self, copies: Tensor) -> Tensor:
        """`copies` has all the tokens for each expert in turn, and zeros for those not routed."""
        shape, rows = copies.shape, copies.any(1).nonzero()[:, 0]
        tokens, chosen = copies[rows], rows[:, None] // (len(copies) // len(self.members))
        if not copies.requires_grad:
            # It is not read again, and too large for every paused sample to hold.
            copies.data = copies.new_empty(0)
        outputs = self._run(tokens, chosen, torch.ones_like(tokens[:, :1]))
        return outputs.new_zeros(shape).index_copy(0, rows, outputs)

    def mix(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are `[tokens, experts for each token]`."""
        total = torch.zeros(tokens.shape, dtype=torch.float32, device=tokens.device)
        counts = chosen.flatten().bincount(minlength=len(self.members)).tolist()
        slots_of = chosen.flatten().argsort(stable=True).split(counts)
        for expert, slots in zip(self.members, slots_of, strict=False):
            if len(slots):
                rows = slots // chosen.shape[1]
                total[rows] += expert(tokens[rows]).float() * weights.flatten()[slots, None]
            if self.visitor:
                self.visitor(expert, tokens, len(slots))
            if not self.stay_loaded:
                unload_linears(expert)
        if self.form.identities:
            total += tokens * (weights * (chosen >= len(self.members))).sum(1, keepdim=True)
        return total.to(tokens.dtype)

    def run_together(self, calls: Sequence[Call]) -> Sequence[Tensor]:
        tokens = torch.cat([call.hidden for call in calls])
        chosen, weights = (torch.cat([call.args[at] for call in calls]) for at in (1, 2))
        return self.mix(tokens, chosen, weights).split([len(call.hidden) for call in calls])


class ExpertList(nn.ModuleList):
    """Experts that are modules already, as in a model's own code, whose `owner` calls each.

    Under a scheduler each pauses, so that it is loaded once for the tokens of all samples.
    """

    visitor: Visitor | None = None
    stay_loaded = _can_visit = False

    def __init__(self, experts: Iterable[Any], owner: nn.Module) -> None:
        super().__init__(experts)
        self._forwards = [expert.forward for expert in self]
        self._given: list[Tensor] = []
        self._counts: Counter[int] = Counter()
        expert: Any
        for number, expert in enumerate(self):
            expert.name = linears_in(expert)[0].name.rpartition(".")[0]
            if len(inspect.signature(expert.forward).parameters) == 1:
                expert.forward = partial(self._call, number)
                self._can_visit = True
        owner.register_forward_pre_hook(self._note)

    def _note(self, owner: nn.Module, given: tuple[Tensor, ...]) -> None:
        if self.visitor and self._can_visit and given:
            self._given.append(given[0].detach().flatten(0, -2))

    def _call(self, number: int, tokens: Tensor) -> Tensor:
        if not tokens.numel():
            return tokens
        return pause(number, tokens, self) if is_scheduled() else self._run(number, tokens)

    def _run(self, number: int, tokens: Tensor) -> Tensor:
        self._counts[number] += tokens[..., 0].numel()
        output = self._forwards[number](tokens)
        if not self.stay_loaded:
            unload_linears(self[number])
        return output

    def run_together(self, calls: Sequence[Call]) -> Sequence[Tensor]:
        rows = [call.hidden.reshape(-1, call.hidden.shape[-1]) for call in calls]
        outputs = self._run(calls[0].block, torch.cat(rows)).split(list(map(len, rows)))
        # Copies, since the owner may change them in place.
        return [x.view_as(call.hidden).clone() for x, call in zip(outputs, calls, strict=True)]

    def visit(self) -> None:
        """Once the block has run."""
        given, counts, self._given = self._given, self._counts.copy(), []
        if given and self.visitor:
            tokens = torch.cat(given)
            expert: Any
            for number, expert in enumerate(self):
                self.visitor(expert, tokens, counts[number])
        self._counts.clear()
