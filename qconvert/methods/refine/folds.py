"""Scales and orders of channels, folded into the tensors on both sides of a site."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.servers.vllm.dtypes import serving_dtype

# Channels that grow may overflow fp16, so they have less room than those that shrink.
LEAST_FACTOR, LARGEST_FACTOR = 2.0**-4, 2.0**8


@dataclass(frozen=True)
class Fold:
    """Channel i is divided by `factors[i]`. Then channel `order[j]` takes place j."""

    site: FoldSite
    factors: Tensor
    order: Tensor | None = None


@dataclass(frozen=True)
class Axis:
    """What happens along one axis of a weight: it is multiplied, then reordered."""

    scale: Tensor
    order: Tensor | None

    def apply(self, x: Tensor, dim: int, power: int = 1) -> Tensor:
        shape = [-1 if at == dim else 1 for at in range(x.ndim)]
        scaled = x * self.scale.pow(power).to(x.device).view(shape)
        return scaled if self.order is None else scaled.index_select(dim, self.order.to(x.device))


def by_column(site: FoldSite, values: Tensor) -> Tensor:
    """A value for each channel, repeated to one for each column of a reader."""
    heads = values.unflatten(-1, (-1, 1, site.head_size))
    return heads.expand(*heads.shape[:-2], site.repeats, -1).flatten(-3)


def storable(site: FoldSite, factors: Tensor, source: Checkpoint) -> Tensor:
    """The nearest factors that a norm's 16 bits hold exactly."""
    if site.kind != "norm":
        return factors
    stored = read_finite(source, f"{site.writer}.weight")
    old = stored.float() + site.offset
    served = getattr(torch, serving_dtype(source.config))  # a server casts an fp32 source
    new = (old / factors - site.offset).to(served).to(stored.dtype).float() + site.offset
    exact = old / new
    return torch.where(exact.isfinite() & (exact > 0), exact, 1.0)


class Folds:
    """A tensor that they change comes out in fp32."""

    def __init__(self) -> None:
        self._of_rows: dict[str, Fold] = {}
        self._of_columns: dict[str, Fold] = {}

    def add(self, *folds: Fold) -> None:
        for fold in folds:
            site = fold.site
            writers = filter(None, (site.writer, *(x.name for x in site.moved)))
            self._of_rows |= dict.fromkeys(writers, fold)
            self._of_columns |= {reader.name: fold for reader in site.readers}

    def clear(self) -> None:
        self._of_rows.clear()
        self._of_columns.clear()

    def rows(self, module: str, count: int) -> Axis | None:
        if (fold := self._of_rows.get(module)) is None:
            return None
        scale, order, channels = torch.ones(count), fold.order, fold.site.channels
        if module == fold.site.writer:
            scale[-channels:] = fold.factors.reciprocal()
        if order is not None:  # gate and up may be stacked
            order = torch.cat([order + start for start in range(0, count, channels)])
        return Axis(scale, order)

    def columns(self, module: str) -> Axis | None:
        fold = self._of_columns.get(module)
        return Axis(by_column(fold.site, fold.factors), fold.order) if fold else None

    def read(self, source: Checkpoint, name: str, device: torch.device | str = "cpu") -> Tensor:
        return self.apply(name, read_finite(source, name).to(device))

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        module, _, suffix = name.rpartition(".")
        is_written = suffix in ("weight", "bias") and module in self._of_rows
        if is_written and (rows := self.rows(module, len(tensor))):
            offset = self._of_rows[module].site.offset if suffix == "weight" else 0
            tensor = rows.apply(tensor.float() + offset if offset else tensor, 0)
            tensor = tensor - offset if offset else tensor
        if suffix == "weight" and (columns := self.columns(module)):
            tensor = columns.apply(tensor, 1)
        return tensor
