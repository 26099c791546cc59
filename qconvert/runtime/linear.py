"""The linear layer that stands in for transformers': it loads its weight when first used."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.checkpoint.quantization.transform_tensors import channel_maps
from qconvert.formats.channel_maps import ChannelMaps
from qconvert.formats.weight import decode, rows_at_once
from qconvert.kernels import plain
from qconvert.kernels.arranging import on_device, sorted_by_group
from qconvert.kernels.interface import LinearKernel, can_multiply
from qconvert.runtime.lazy_weight import LazyWeight
from qconvert.runtime.weights import ServedWeight, Weights

# Called with a module's name on disk, a point in it, and the values there.
Observer = Callable[[str, str, Tensor], None]

# Called with a module's name on disk, its input, and the gradients at its output and its input.
GradientObserver = Callable[[str, Tensor, Tensor, Tensor], None]


class StreamedLinear(nn.Module):
    """`like` is its weight without values."""

    on_gradient: GradientObserver | None = None
    device = torch.device("cpu")

    def __init__(
        self,
        name: str,
        like: Tensor,
        bias: Tensor | None,
        weights: Weights,
        kernel: LinearKernel,
        observe: Observer | None,
    ) -> None:
        super().__init__()
        self.name = name
        self.bias = bias
        self.out_features, self.in_features = like.shape  # a model may reshape by them
        self._like = like
        self._weights = weights
        self._kernel = kernel
        self._observe = observe
        self._loaded: Tensor | ServedWeight | None = None
        self._maps = ChannelMaps()

    @property
    def weight(self) -> Tensor:
        def read(rows: Tensor | None) -> Tensor:
            whole = self._load(torch.empty(0, device=self.device))
            if not isinstance(whole, Tensor):
                whole = torch.cat([decode(share) for share in whole.shares], dim=1)
            whole = channel_maps(self._weights.checkpoint, self.name, self.device).folded(whole)
            return whole if rows is None else whole[rows]

        return LazyWeight(self._like, self.device, read)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Differentiable.apply(x, self)
        self.observe(x)
        if self._loaded is None:
            loaded = self._load(x)
            self._loaded = loaded if isinstance(loaded, Tensor) else _arranged(loaded, x.device)
            self._maps = channel_maps(self._weights.checkpoint, self.name, x.device)
        x = self._maps.before(x)
        if isinstance(self._loaded, Tensor):
            return self._maps.after(dense_linear(x, self._loaded, self.bias))
        return self._maps.after(self._quantized(x, self._loaded))

    def backward(self, x: Tensor, at_output: Tensor) -> Tensor:
        """Of an unquantized layer. One that was unloaded, as an expert is, stays so."""
        weight = self._load(x) if self._loaded is None else self._loaded
        assert isinstance(weight, Tensor)
        flat, step = at_output.flatten(0, -2), _rows_at_once(weight)
        total = x.new_zeros((len(flat), x.shape[-1]))
        for gradient, piece in zip(flat.split(step, 1), weight.split(step), strict=True):
            total.addmm_(gradient, piece.to(x.dtype))
        if self.on_gradient:
            self.on_gradient(self.name, x, at_output, total)
        return total.view(x.shape)

    def _load(self, x: Tensor) -> Tensor | ServedWeight:
        if served := self._weights.linear(self.name):
            return replace(served, shares=tuple(share.to(x.device) for share in served.shares))
        name, weights = f"{self.name}.weight", self._weights
        weight = weights.fold(name, weights.read(weights.checkpoint, name).to(x.device))
        # Widening changes no value, and dense_linear does it piece by piece.
        return weight if x.dtype == torch.float32 else weight.to(x.dtype)

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than a product with an unquantized weight, and a bias."""
        maps = channel_maps(self._weights.checkpoint, self.name, "meta")
        return self._weights.is_unquantized and all(x is None for x in vars(maps).values())

    def plain_weight(self, x: Tensor) -> Tensor:
        """For a product of several layers at once. It stays loaded."""
        self._loaded = self._load(x) if self._loaded is None else self._loaded
        assert isinstance(self._loaded, Tensor)
        return self._loaded

    def observe(self, x: Tensor) -> None:
        if self._observe:
            self._observe(self.name, "input", x)

    def _quantized(self, x: Tensor, served: ServedWeight) -> Tensor:
        widths = [share.shape[1] for share in served.shares]
        if sum(widths) > x.shape[-1]:  # a padded weight in an unpadded model
            x = nn.functional.pad(x, (0, sum(widths) - x.shape[-1]))
        if served.order is not None:
            x = x.gather(-1, served.order.expand_as(x))
        kernel = self._kernel if can_multiply(served.gemm, served.shares[0]) else plain.linear
        product = partial(kernel, served.gemm)
        slices = x.split(widths, dim=-1)
        # As on a server: the first rank adds the bias, and the ranks' rounded results are summed.
        y = product(slices[0], served.shares[0], self.bias)
        for part, share in zip(slices[1:], served.shares[1:], strict=True):
            y += product(part, share)
        return y


class StoredProduct(nn.Module):
    """The outputs of stored matrices that transformers cuts into several layers, or joins in one.

    It is computed once for all those layers.
    """

    def __init__(self, linears: list[StreamedLinear], readers: int) -> None:
        super().__init__()
        self.linears = nn.ModuleList(linears)
        self._readers = readers
        self._kept: list[tuple[Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        if not self._kept or self._kept[-1][0] is not x:
            self._kept = [
                (x, torch.cat([linear(x) for linear in self.linears], -1))
            ] * self._readers
        return self._kept.pop()[1]


class RowsOfProduct(nn.Module):
    """One of transformers' layers, whose weight is these `rows` of the stored matrices."""

    def __init__(self, product: StoredProduct, rows: Tensor, original: nn.Linear) -> None:
        super().__init__()
        self.product = product
        self.bias = original.bias
        self.weight = original.weight.data  # has no values: some models ask for its type
        self.register_buffer("rows", rows, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x).index_select(-1, self.rows)
        return y if self.bias is None else y + self.bias


class _Differentiable(torch.autograd.Function):
    """Keeps the weight out of the graph, which would otherwise hold every expert of a layer."""

    @staticmethod
    def forward(context: Any, x: Tensor, linear: StreamedLinear) -> Tensor:
        context.linear = linear
        context.save_for_backward(x)
        return linear.forward(x)

    @staticmethod
    def backward(context: Any, *at_output: Tensor) -> tuple[Tensor, None]:
        return context.linear.backward(*context.saved_tensors, *at_output), None


def _arranged(served: ServedWeight, device: torch.device) -> ServedWeight:
    """For the kernels. A rank's share of reordered columns has groups of all sizes."""
    if len(served.shares) == 1:
        weight, order = sorted_by_group(served.shares[0])
        served = replace(served, shares=(weight,), order=order)
    return replace(served, shares=tuple(on_device(share, device) for share in served.shares))


def linears_in(module: nn.Module) -> list[StreamedLinear]:
    return [x for x in module.modules() if isinstance(x, StreamedLinear)]


def unload_linears(module: nn.Module) -> None:
    for linear in linears_in(module):
        linear._loaded, linear._maps = None, ChannelMaps()


def _rows_at_once(weight: Tensor) -> int:
    return max(256, rows_at_once(weight))


@cache
def _types_of_cpu() -> tuple[torch.dtype, ...]:
    """Those for which it has matrix instructions."""
    has_bf16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return (torch.float32, torch.bfloat16) if has_bf16 else (torch.float32,)


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """An unquantized layer, accumulated in fp32 and rounded once, as on a GPU.

    Most CPUs have no 16-bit matrix instructions, and torch is ten times slower without them.
    """
    if x.dtype == weight.dtype and (x.device.type != "cpu" or x.dtype in _types_of_cpu()):
        return nn.functional.linear(x, weight, bias)
    wide = x.float()
    y = x.new_empty((*x.shape[:-1], len(weight)))
    step = _rows_at_once(weight)
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        piece_bias = None if bias is None else bias[rows].float()
        y[..., rows] = nn.functional.linear(wide, weight[rows].float(), piece_bias)
    return y
