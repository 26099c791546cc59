"""What the backward pass shows of each fused matrix in a block."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qconvert.models.layout import Layout, Linear


@dataclass(frozen=True)
class GradientStats:
    """The matrix's inputs and its outputs' gradients, a row for each token, in 16 bits.

    `columns` is the sum over the tokens of each input's squared gradient.
    """

    linears: list[Linear]
    inputs: Tensor
    gradients: Tensor
    columns: Tensor

    @property
    def heights(self) -> list[int]:
        return [linear.rows for linear in self.linears]

    @cached_property
    def tokens(self) -> Tensor:
        """Each token's share of the gradient."""
        sizes = torch.linalg.vector_norm(self.gradients, dim=1, dtype=torch.float32).square()
        return sizes / sizes.sum().clamp(min=1e-30)

    @cached_property
    def rows(self) -> Tensor:
        """The sum over the tokens of each output's squared gradient."""
        return squares(self.gradients).sum(0)

    @cached_property
    def energy(self) -> Tensor:
        """Each input's mean square: half by the tokens' shares, half with huge tokens clipped."""
        squared = squares(self.inputs)
        return (self.tokens + clipping_weights(squared.sum(1)) / len(squared)) @ squared / 2


def squares(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True).square_()


def clipping_weights(sizes: Tensor, times: float = 1) -> Tensor:
    """Weights under which no token is larger than the median, or a few would own the Hessian."""
    return (times * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1)


class GradientRecorder:
    """An `on_gradient` for the linears of a model.

    The parts of a fused matrix come in any order, among those of other samples. Their input's
    address tells which belong together.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._parts: dict[tuple[str, int], dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)
        self._inputs: dict[str, list[Tensor]] = defaultdict(list)
        self._gradients: dict[str, list[Tensor]] = defaultdict(list)
        self._columns: dict[str, Tensor] = {}

    def __call__(self, module: str, x: Tensor, at_output: Tensor, at_input: Tensor) -> None:
        if (linear := self._layout.linears.get(module)) is None:
            return
        fused, group = linear.fused_name, self._layout.fused_groups[linear.fused_name]
        self._columns[fused] = at_input.flatten(0, -2).square().sum(0) + self._columns.get(fused, 0)
        parts = self._parts[fused, x.data_ptr()]
        parts[module] = x, at_output.flatten(0, -2).bfloat16()  # holding x keeps its address
        if len(parts) == len(group):
            del self._parts[fused, x.data_ptr()]
            self._inputs[fused].append(x.flatten(0, -2).bfloat16())
            self._gradients[fused].append(torch.cat([parts[part.name][1] for part in group], 1))

    def take(self) -> dict[str, GradientStats]:
        """By fused name, the statistics that are of use. It forgets them."""
        found = {}
        for fused in sorted(self._inputs):
            inputs, gradients = (torch.cat(x.pop(fused)) for x in (self._inputs, self._gradients))
            linears, columns = self._layout.fused_groups[fused], self._columns[fused]
            found[fused] = GradientStats(linears, inputs, gradients, columns)
        self._parts.clear()
        self._columns.clear()
        sums = [y.sum() for x in found.values() for y in (x.columns, x.energy)]
        pairs = zip(found, torch.stack(sums).view(-1, 2).tolist() if sums else [], strict=True)
        return {x: found[x] for x, own in pairs if all(0 < total < torch.inf for total in own)}
