"""Several unquantized layers of one shape as one batched product, each on its own tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert.runtime.linear import StreamedLinear, unload_linears


def grouped_linear(linears: Sequence[StreamedLinear], x: Tensor, counts: Sequence[int]) -> Tensor:
    """`x` is `[layers, tokens, columns]`. Past a layer's count, its tokens are only fillers."""
    return _Grouped.apply(x, linears, counts)


class _Grouped(torch.autograd.Function):
    """Keeps the weights out of the graph, which would otherwise hold every expert of a layer."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, linears: Sequence[StreamedLinear], counts: Sequence[int]
    ) -> Tensor:
        context.linears, context.counts = linears, counts
        context.save_for_backward(x)
        for linear, own, count in zip(linears, x, counts, strict=True):
            linear.observe(own[:count])
        weight = _stacked(linears, x).mT
        biases = [linear.bias for linear in linears if linear.bias is not None]
        return torch.baddbmm(torch.stack(biases)[:, None], x, weight) if biases else x @ weight

    @staticmethod
    def backward(context: Any, *at_output: Tensor) -> tuple[Tensor, None, None]:
        (x,), linears = context.saved_tensors, context.linears
        at_input = at_output[0] @ _stacked(linears, x)
        for at, (linear, count) in enumerate(zip(linears, context.counts, strict=True)):
            unload_linears(linear)
            if linear.on_gradient:
                linear.on_gradient(linear.name, *(y[at, :count] for y in (x, *at_output, at_input)))
        return at_input, None, None


def _stacked(linears: Sequence[StreamedLinear], x: Tensor) -> Tensor:
    return torch.stack([linear.plain_weight(x) for linear in linears]).to(x.dtype)
