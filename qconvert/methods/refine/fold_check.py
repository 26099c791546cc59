"""Which folds leave a block's function as it is. The block itself is asked, in fp32."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qconvert.methods.refine.fold_sites import (
    FoldSite,
    inner_sites,
    norm_guesses,
    pair_guesses,
    reaches_other_blocks,
)
from qconvert.methods.refine.folds import LARGEST_FACTOR, LEAST_FACTOR, Fold, Folds, turning
from qconvert.models.layout import Layout, Linear
from qconvert.runtime.block import Block
from qconvert.runtime.scheduler import Call

# Of each output, or of what the block adds. A tie may route one token in hundreds otherwise.
_TOLERANCE = 5e-3


@dataclass
class FoldCheck:
    """One block's. The model must read its tensors through `folds`, which is empty between checks.

    `verdicts` gathers the answers, which hold for every block of the same kind.
    """

    layout: Layout
    folds: Folds
    block: Block
    call: Call
    verdicts: dict[str, bool]

    @property
    def linears(self) -> list[Linear]:
        return self.layout.by_block.get(self.block.name, [])

    def sites(self) -> Iterator[tuple[Linear, list[FoldSite]]]:
        """For each family of sites, its first reader and those that are exact, if any are."""
        for reader, guesses in norm_guesses(self.layout, self.linears):
            yield reader, next(([x] for x in guesses if self._is_exact([x])), [])
        families: dict[object, list[FoldSite]] = {}
        for site in inner_sites(self.layout, self.linears):
            families.setdefault(site.family, []).append(site)
        for sites in families.values():
            yield sites[0].readers[0], sites if self._is_exact(sites) else []

    def paired_sites(self, is_wanted: Callable[[FoldSite], bool]) -> Iterator[FoldSite]:
        """Those whose pairs can be turned."""
        for guesses in pair_guesses(self.layout, self.linears):
            yield from islice((x for x in guesses if is_wanted(x) and self._is_exact([x])), 1)

    def holds(self, folds: Sequence[Fold]) -> bool:
        expected = self._expected
        self.folds.add(*folds)
        self.block.unload()
        try:
            found = outputs_of(self.block, self.call)
        finally:
            self.folds.clear()
            self.block.unload()
        pairs = zip(found, expected, strict=True)
        return all(_error(*pair, self.call.hidden) < _TOLERANCE for pair in pairs)

    @cached_property
    def _expected(self) -> list[Tensor]:
        return outputs_of(self.block, self.call)

    def _is_exact(self, sites: Sequence[FoldSite]) -> bool:
        """Of keys only a refusal holds for other blocks: without RoPE, any pairs will do."""
        first = sites[0]
        if reaches_other_blocks(self.layout, first):
            return False
        kind_of_block = tuple(x.path for x in self.linears if not x.expert)
        writer = (first.writer or "").rpartition(".")[2]
        key = repr((kind_of_block, first.family, writer, first.offset, first.span))
        if key not in self.verdicts or (self.verdicts[key] and first.kind == "keys"):
            self.verdicts[key] = self.holds(_hardest(sites))
        return self.verdicts[key]


def outputs_of(block: Block, call: Call) -> list[Tensor]:
    """All that no fold may change: what the block returns, or leaves in a table for later ones.

    Also the outputs of its parts and gates: a weak branch, or an indexer, hardly shows in those.
    """
    inner: list[object] = []
    own = call.cast(call.hidden.dtype)
    with torch.no_grad(), ExitStack() as undo:
        for module in (*block.parts.values(), *block.gates.values()):
            hook = module.register_forward_hook(lambda _, __, x: inner.extend(_floats(x)[:1]))
            undo.enter_context(hook)
        returned = block.run([own])
    tables = [x for x in own.kwargs.values() if isinstance(x, Mapping)]
    return _floats([returned, tables, inner])


def _floats(tree: object) -> list[Tensor]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor))
    return [x.nan_to_num(0, 0, 0) for x in tensors if x.is_floating_point() and x.numel()]


def _error(found: Tensor, expected: Tensor, given: Tensor) -> float:
    size = expected.norm(dim=-1)
    if expected.shape == given.shape:  # it may hold the residual stream
        added = (expected - given.to(expected.device)).norm(dim=-1)
        size = size.minimum(added + 1e-4 * size)
    return ((found - expected).norm(dim=-1) / size.clamp(min=1e-30)).mean().item()


def _hardest(sites: Sequence[FoldSite]) -> list[Fold]:
    """Factors from the whole allowed range, so that a clamp between the two sides shows."""
    generator = torch.Generator().manual_seed(0)
    folds = []
    for site in sites:
        shares = torch.rand(site.channels, generator=generator)
        factors = LEAST_FACTOR * (LARGEST_FACTOR / LEAST_FACTOR) ** shares
        if site.span is not None:
            factors = factors.view(-1, site.head_size)[:, ::2]
            folds.append(turning(site, factors, 1 + torch.rand(factors.shape, generator=generator)))
            continue
        order = torch.randperm(site.channels, generator=generator) if site.moved else None
        folds.append(Fold(site, factors if site.writer else torch.ones(site.channels), order))
    return folds
