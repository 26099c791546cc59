"""A second copy of the model, whose matrices are rounded as the samples reach them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.methods.refine.folds import Folds
from qconvert.planning.plan import Plan
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.linear import StreamedLinear, linears_in
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.scheduler import Call, pause
from qconvert.runtime.weights import Weights

_AFTER_ANY_EXPERT = 1 << 30  # samples that wait for an expert come along first


@dataclass(frozen=True)
class Served:
    """A fused matrix as a kernel sees it: each module's decoded weight, and how inputs round."""

    weights: dict[str, Tensor]
    round_input: Callable[[Tensor], Tensor]


# Given a fused matrix's name, and its input by each sample's place among the calls.
RoundMatrix = Callable[[str, dict[int, Tensor]], Served]


class Student:
    """All samples wait at a matrix until it is rounded, so each product is taken only once."""

    def __init__(self, plan: Plan, folds: Folds, dtype: torch.dtype, machine: Machine) -> None:
        self._layout, self._folds = plan.layout, folds
        self._model = Model(Weights(plan.source, fold=self._weight), dtype, machine)
        self.blocks = {block.name: block for block in self._model.blocks}
        self._waiting: set[str] = set()
        self._served: dict[str, Served] = {}
        self._round: RoundMatrix | None = None
        self._last: tuple[Tensor, Tensor] | None = None
        for linear in linears_in(self._model.network):
            if linear.name in plan.schemes and plan.layout.linears[linear.name].expert is None:
                linear.register_forward_pre_hook(self._before)

    def run(
        self, block: Block, calls: Sequence[Call], matrices: set[str], round_matrix: RoundMatrix
    ) -> list[Tensor]:
        """The hidden states that leave the block. `round_matrix` gets those that it reaches."""
        block.unload()
        self._waiting, self._round = set(matrices), round_matrix
        try:
            return [hidden_of(x) for x in block.run(calls, together=True)]
        finally:
            self._waiting, self._served, self._round, self._last = set(), {}, None, None
            block.unload()

    def run_together(self, calls: Sequence[Call]) -> list[None]:
        """The block calls it with the samples that wait."""
        assert self._round
        for fused in dict.fromkeys(call.args[1] for call in calls):
            own = {call.job: call.hidden for call in calls if call.args[1] == fused}
            self._served[fused] = self._round(fused, own)
            self._waiting.remove(fused)
        return [None] * len(calls)

    def _before(self, linear: StreamedLinear, given: tuple[Tensor]) -> Tensor:
        (x,), fused = given, self._layout.linears[linear.name].fused_name
        if fused in self._waiting:
            pause(_AFTER_ANY_EXPERT, x, self, fused)
            self._last = None
        if fused not in self._served:
            return x
        if not self._last or self._last[0] is not x:  # the parts of a fused matrix share it
            self._last = x, self._served[fused].round_input(x).to(x.dtype)
        return self._last[1]

    def _weight(self, name: str, tensor: Tensor) -> Tensor:
        linear = self._layout.linears.get(name.removesuffix(".weight"))
        if linear and (served := self._served.get(linear.fused_name)):
            return served.weights[linear.name]
        return self._folds.apply(name, tensor)
