"""Turns and scales pairs of channels of q, k and v, so that an fp8 cache loses less of them."""

import math
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from qconvert.methods.refine.cache_noise import ANGLES, SIZES, noise_table
from qconvert.methods.refine.fold_sites import FoldSite
from qconvert.methods.refine.folds import Fold, pairs_of, turning

# Much of the values' cost is truly that of a few tokens: the sinks, which every request has.
_EVENING = {"q": 0.6, "k": 0.85, "v": 0.0}

# By attention module and q, k or v: the values and their gradients, `[heads, tokens, head size]`.
Recorded = dict[tuple[str, str], tuple[Tensor, Tensor]]


class CacheRecorder:
    """An observer for attention. It keeps what a server would round, as its gradient passes."""

    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = kinds
        self._seen: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

    def __call__(self, module: str, kind: str, values: Tensor) -> None:
        if kind in self._kinds and values.requires_grad:
            own = values.detach().bfloat16()

            def keep(gradients: Tensor) -> None:
                both = torch.stack([own, gradients.bfloat16()])
                self._seen[module, kind].append(both.transpose(1, 2).flatten(2, 3))

            values.register_hook(keep)

    def take(self) -> Recorded:
        """It forgets them."""
        joined = {point: torch.cat(self._seen.pop(point), 2) for point in list(self._seen)}
        return {point: (both[0], both[1]) for point, both in joined.items()}


def cache_fold(site: FoldSite, recorded: Recorded) -> Fold | None:
    """The angles and factors that cost least. `site` has pairs."""
    kv_heads = site.channels // site.head_size

    def table(kind: str) -> Tensor | None:
        seen = recorded.get((site.attention, kind))
        heads = kv_heads * (site.repeats if kind == "q" else 1)
        if seen is None or seen[0].shape[::2] != (heads, site.head_size):
            return None
        return noise_table(*seen, pairs_of(site), kv_heads, _EVENING[kind])

    if (cached := table("k" if site.kind == "keys" else "v")) is None:
        return None
    queries = table("q") if site.kind == "keys" else None

    def costs(offset: int) -> Tensor:
        """Queries grow by what keys shrink. Only the cache's scale can move one of them alone."""
        own = cached[..., (offset - torch.arange(SIZES)) % SIZES]
        return (own if queries is None else own.add_(queries)).flatten(1)

    offsets = range(1 if queries is None else SIZES)
    offset = min(offsets, key=lambda x: costs(x).amin(1).double().sum().item())
    best = costs(offset).argmin(1).view(kv_heads, -1)
    angles = _nearest_to_zero(best // SIZES, ANGLES) * math.pi / 2
    factors = _nearest_to_zero(best % SIZES, SIZES).exp2()
    return turning(site, factors, angles, 2 ** (-offset / SIZES))


def _nearest_to_zero(steps: Tensor, period: int) -> Tensor:
    return ((steps + period // 2) % period - period // 2) / period
