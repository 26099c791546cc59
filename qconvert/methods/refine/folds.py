"""Scales, orders and angles of channels, folded into the tensors on both sides of a site."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_finite
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.models.pairs import partners
from qconvert.servers.vllm.dtypes import serving_dtype

# Channels that grow may overflow fp16, so they have less room than those that shrink.
LEAST_FACTOR, LARGEST_FACTOR = 2.0**-4, 2.0**8


@dataclass(frozen=True)
class Fold:
    """Channel i is divided by `factors[i]`. Then channel `order[j]` takes place j.

    Where the site has pairs, it is turned instead, by `angles[i]` towards its partner. Such a fold
    was chosen for a cache whose scale is `grid` times a power of two.
    """

    site: FoldSite
    factors: Tensor
    order: Tensor | None = None
    angles: Tensor | None = None
    grid: float = 1.0


class Turn(NamedTuple):
    """Channel i becomes `cos(angles[i])` of itself, and `sin(angles[i])` of `partners[i]`."""

    partners: Tensor
    angles: Tensor


@dataclass(frozen=True)
class Axis:
    """What happens along one axis of a weight: it is multiplied, turned, then reordered."""

    scale: Tensor
    order: Tensor | None
    turn: Turn | None = None

    def apply(self, x: Tensor, dim: int, power: int = 1) -> Tensor:
        """`power` is -1 for what meets the weight along this axis. For squares it is doubled."""
        shape = [-1 if at == dim else 1 for at in range(x.ndim)]
        scaled = x * self.scale.pow(power).to(x.device).view(shape)
        if self.turn:
            shares = torch.stack([self.turn.angles.cos(), self.turn.angles.sin()]).pow(abs(power))
            own, other = (share.view(shape) for share in shares.to(x.device))
            scaled = (
                scaled * own + scaled.index_select(dim, self.turn.partners.to(x.device)) * other
            )
        return scaled if self.order is None else scaled.index_select(dim, self.order.to(x.device))


def by_column(site: FoldSite, values: Tensor) -> Tensor:
    """A value for each channel, repeated to one for each column of a reader."""
    heads = values.unflatten(-1, (-1, 1, site.head_size))
    return heads.expand(*heads.shape[:-2], site.repeats, -1).flatten(-3)


def _partners(site: FoldSite, count: int) -> Tensor:
    assert site.span is not None
    starts = torch.arange(0, count, site.head_size)[:, None]
    return (starts + torch.tensor(partners(site.head_size, site.span))).flatten()


def pairs_of(site: FoldSite) -> Tensor:
    """In one head, the first channel of each pair, and below it the second."""
    both = torch.stack([torch.arange(site.head_size), _partners(site, site.head_size)])
    return both[:, both[0] < both[1]]


def turning(site: FoldSite, factors: Tensor, angles: Tensor, grid: float = 1.0) -> Fold:
    """Both are `[KV heads, pairs]`. An angle leads from a pair's first channel to its second."""
    places = pairs_of(site).flatten().argsort()
    factors, angles = torch.cat([factors, factors], 1), torch.cat([-angles, angles], 1)
    return Fold(site, factors[:, places].flatten(), None, angles[:, places].flatten(), grid)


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
        self._of_rows: dict[str, list[Fold]] = {}  # a fused q, k and v may have two
        self._of_columns: dict[str, Fold] = {}
        self._grids: dict[tuple[str, str], float] = {}

    def add(self, *folds: Fold) -> None:
        for fold in folds:
            site = fold.site
            writers = [site.writer, *(x.name for x in site.moved)]
            if site.kind == "keys":
                writers.append(site.readers[0].name)
                self._grids |= {(site.attention, "q"): 1.0, (site.attention, "k"): fold.grid}
            else:
                self._of_columns |= {reader.name: fold for reader in site.readers}
                self._grids |= {} if site.span is None else {(site.attention, "v"): fold.grid}
            for module in filter(None, dict.fromkeys(writers)):
                self._of_rows.setdefault(module, []).append(fold)

    def clear(self) -> None:
        self._of_rows.clear()
        self._of_columns.clear()
        self._grids.clear()

    def grid(self, attention: str, kind: str) -> float | None:
        """What the scale of q, k or v must be, up to a power of two, if a fold counts on that."""
        return self._grids.get((attention, kind))

    def rows(self, module: str, count: int) -> Axis | None:
        if module not in self._of_rows:
            return None
        scale, order, turn = torch.ones(count), None, None
        for fold in self._of_rows[module]:
            site, pieces = fold.site, []
            if module == site.writer:
                start = count - site.later_rows - site.channels
                pieces.append((start, fold.factors.reciprocal(), fold.angles))
            if site.kind == "keys" and module == site.readers[0].name:
                assert fold.angles is not None
                pieces.append((0, by_column(site, fold.factors), by_column(site, fold.angles)))
            for start, factors, angles in pieces:
                own = slice(start, start + len(factors))
                scale[own] = factors
                if angles is not None:
                    turn = turn or Turn(torch.arange(count), torch.zeros(count))
                    turn.partners[own] = start + _partners(site, len(angles))
                    turn.angles[own] = angles
            if fold.order is not None:  # gate and up may be stacked
                order = torch.cat([fold.order + at for at in range(0, count, site.channels)])
        return Axis(scale, order, turn)

    def columns(self, module: str) -> Axis | None:
        if (fold := self._of_columns.get(module)) is None:
            return None
        scale, turn = by_column(fold.site, fold.factors), None
        if fold.angles is not None:
            turn = Turn(_partners(fold.site, len(scale)), by_column(fold.site, fold.angles))
        return Axis(scale, fold.order, turn)

    def read(self, source: Checkpoint, name: str, device: torch.device | str = "cpu") -> Tensor:
        return self.apply(name, read_finite(source, name).to(device))

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        module, _, suffix = name.rpartition(".")
        is_written = suffix in ("weight", "bias") and module in self._of_rows
        if is_written and (rows := self.rows(module, len(tensor))):
            offset = self._of_rows[module][0].site.offset if suffix == "weight" else 0
            tensor = rows.apply(tensor.float() + offset if offset else tensor, 0)
            tensor = tensor - offset if offset else tensor
        if suffix == "weight" and (columns := self.columns(module)):
            tensor = columns.apply(tensor, 1)
        return tensor
