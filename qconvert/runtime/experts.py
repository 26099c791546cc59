"""A layer's experts, in place of transformers' 3-D parameters: a few are loaded at a time."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.models import blueprint
from qconvert.models.derive.experts import activate, finish, read_experts
from qconvert.models.roles import GATED
from qconvert.runtime.grouped import grouped_linear
from qconvert.runtime.linear import linears_in, unload_linears
from qconvert.runtime.memory import batch_bytes
from qconvert.runtime.scheduler import Call, is_scheduled, pause

# Called with each expert while it is loaded, all the layer's tokens, and how many it was routed.
Visitor = Callable[["Expert", Tensor, int], None]

_SHARE_OF_A_BATCH = 0.25  # the paused samples and the Hessians are held beside it
_FREE_FILLERS = 128  # so few tokens cost less than to read the weights


class Expert(nn.Module):
    """`stack` is transformers' module, which knows the activation."""

    def __init__(self, stack: Any, form: blueprint.Experts) -> None:
        super().__init__()
        self.activate, self.finish = partial(activate, stack, form), partial(finish, stack)
        shapes = (form.hidden, form.width), (form.hidden, form.width), (form.width, form.hidden)
        for name, shape in list(zip(GATED, shapes, strict=True))[not form.has_gate :]:
            self.add_module(name, nn.Linear(*shape, form.has_bias, "meta", stack.down_proj.dtype))

    @property
    def name(self) -> str:
        return linears_in(self)[0].name.rpartition(".")[0]

    def forward(self, x: Tensor) -> Tensor:
        *first, down = self.children()
        return self.finish(down(self.activate(*(linear(x) for linear in first))))


class Experts(nn.Module):
    """Under a scheduler it pauses, so that the tokens of all samples reach each expert together."""

    visitor: Visitor | None = None
    stay_loaded = False

    def __init__(self, stack: Any, room: float) -> None:
        super().__init__()
        self.form, self._room = read_experts(stack), room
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
        shape, count = copies.shape, len(copies) // len(self.members)
        # In the tokens' order, so that one which is routed otherwise moves no other for a visitor.
        places, experts = copies.any(1).view(-1, count).T.nonzero().T
        rows = experts * count + places
        tokens, chosen = copies[rows], experts[:, None]
        if not copies.requires_grad:
            # It is not read again, and too large for every paused sample to hold.
            copies.data = copies.new_empty(0)
        outputs = self._run(tokens, chosen, torch.ones_like(tokens[:, :1]))
        return outputs.new_zeros(shape).index_copy(0, rows, outputs)

    def mix(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are `[tokens, experts for each token]`."""
        total = torch.zeros(tokens.shape, dtype=torch.float32, device=tokens.device)
        counts = chosen.flatten().bincount(minlength=len(self.members)).tolist()
        slots, starts = chosen.flatten().argsort(stable=True), [*accumulate(counts, initial=0)]
        for group in self._groups(counts, tokens):
            experts, sizes = [self.members[x] for x in group], [counts[x] for x in group]
            if len(group) > 1:
                spans = tokens.new_tensor([[starts[x] for x in group], sizes], dtype=torch.long)
                _add_group(total, experts, tokens, weights, slots, spans, sizes)
            elif sizes[0]:
                own = slots[starts[group[0]] :][: sizes[0]]
                rows = own // chosen.shape[1]
                total[rows] += experts[0](tokens[rows]).float() * weights.flatten()[own, None]
            for expert, size in zip(experts, sizes, strict=True):
                if self.visitor:
                    self.visitor(expert, tokens, size)
                if not self.stay_loaded:
                    unload_linears(expert)
        if self.form.identities:
            total += tokens * (weights * (chosen >= len(self.members))).sum(1, keepdim=True)
        return total.to(tokens.dtype)

    def _groups(self, counts: Sequence[int], tokens: Tensor) -> list[list[int]]:
        """The experts that run together. Each is padded to the most tokens in its group."""
        numbers = range(len(self.members))
        if tokens.is_cpu or not self._are_plain:  # a CPU gains nothing from larger products
            return [[x] for x in numbers]
        groups, form = [[x] for x in numbers if not counts[x]], self.form
        busy = sorted((x for x in numbers if counts[x]), key=lambda x: -counts[x])
        room = batch_bytes(tokens.device, self._room * _SHARE_OF_A_BATCH)
        while busy:
            longest = counts[busy[0]]
            alike = sum(counts[x] >= min(longest / 2, longest - _FREE_FILLERS) for x in busy)
            size = 4 * (4 * form.hidden * form.width + 3 * longest * (form.hidden + form.width))
            groups.append(busy[: max(1, min(alike, room // size))])
            busy = busy[len(groups[-1]) :]
        return groups

    @cached_property
    def _are_plain(self) -> bool:
        return all(linear.is_plain for linear in linears_in(self))

    def run_together(self, calls: Sequence[Call]) -> Sequence[Tensor]:
        tokens = torch.cat([call.hidden for call in calls])
        chosen, weights = (torch.cat([call.args[at] for call in calls]) for at in (1, 2))
        return self.mix(tokens, chosen, weights).split([len(call.hidden) for call in calls])


def _add_group(
    total: Tensor,
    experts: Sequence[Expert],
    tokens: Tensor,
    weights: Tensor,
    slots: Tensor,
    spans: Tensor,
    counts: Sequence[int],
) -> None:
    """`spans` `[2, experts]` has the start and the length of each expert's run of `slots`."""
    start, length = spans[..., None]
    places = torch.arange(max(counts), device=tokens.device)
    own = slots[start + places.minimum(length - 1)]
    rows = own // weights.shape[1]
    *first, last = zip(*map(linears_in, experts), strict=True)
    x = tokens[rows]
    active = experts[0].activate(*(grouped_linear(y, x, counts).flatten(0, 1) for y in first))
    output = experts[0].finish(grouped_linear(last, active.unflatten(0, own.shape), counts))
    weighted = output.float() * weights.flatten()[own, None]
    # On a GPU this sums in a fixed order, which index_add_ does not.
    total.index_put_((rows,), torch.where((places < length)[..., None], weighted, 0), True)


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
