"""Which folds leave a block's function as it is. The block itself is asked, in fp32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qconvert.checkpoint.read import Checkpoint
from qconvert.methods.refine.fold_sites import FoldSite, inner_sites, norm_guesses
from qconvert.methods.refine.folds import LARGEST_FACTOR, LEAST_FACTOR, Fold, Folds
from qconvert.models.layout import Layout, Linear
from qconvert.runtime.block import Block, hidden_of
from qconvert.runtime.scheduler import Call

# Of what the block adds. It allows for one token in hundreds that a tie routes otherwise.
_TOLERANCE = 5e-3


@dataclass
class FoldCheck:
    """The model must read its tensors through `folds`, which is empty between checks."""

    source: Checkpoint
    layout: Layout
    verdicts: dict[str, bool] = field(default_factory=dict)
    folds: Folds = field(default_factory=Folds)

    def sites(
        self, block: Block, linears: Sequence[Linear], call: Call, expected: Tensor
    ) -> Iterator[tuple[Linear, list[FoldSite]]]:
        """For each family of sites, its first reader and those that are exact, if any are."""
        kind_of_block = tuple(x.path for x in linears if not x.expert)

        def is_exact(sites: list[FoldSite]) -> bool:
            first = sites[0]
            writer = (first.writer or "").rpartition(".")[2]
            key = repr((kind_of_block, first.family, writer, first.offset))
            if key not in self.verdicts:
                self.verdicts[key] = self.holds(block, call, expected, _hardest(sites))
            return self.verdicts[key]

        for reader, guesses in norm_guesses(self.layout, linears):
            yield reader, next(([x] for x in guesses if is_exact([x])), [])
        families: dict[object, list[FoldSite]] = {}
        for site in inner_sites(self.layout, linears):
            families.setdefault(site.family, []).append(site)
        for sites in families.values():
            yield sites[0].readers[0], sites if is_exact(sites) else []

    def holds(self, block: Block, call: Call, expected: Tensor, folds: Sequence[Fold]) -> bool:
        self.folds.add(*folds)
        block.unload()
        try:
            found = output_of(block, call)
        finally:
            self.folds.clear()
            block.unload()
        added = (expected - call.hidden).norm(dim=-1) + 1e-4 * expected.norm(dim=-1)
        return bool(((found - expected).norm(dim=-1) / added.clamp(min=1e-30)).mean() < _TOLERANCE)


def output_of(block: Block, call: Call) -> Tensor:
    with torch.no_grad():
        return hidden_of(block.run([call])[0])


def _hardest(sites: Sequence[FoldSite]) -> list[Fold]:
    """Factors from the whole allowed range, so that a clamp between the two sides shows."""
    generator = torch.Generator().manual_seed(0)
    folds = []
    for site in sites:
        shares = torch.rand(site.channels, generator=generator)
        factors = LEAST_FACTOR * (LARGEST_FACTOR / LEAST_FACTOR) ** shares
        order = torch.randperm(site.channels, generator=generator) if site.moved else None
        folds.append(Fold(site, factors if site.writer else torch.ones(site.channels), order))
    return folds
