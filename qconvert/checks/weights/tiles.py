"""Finds tiles of a weight that have a factor of their own, as under a patch of wrong group scales.

Smoothing gives factors to whole rows and columns, so it never leaves such a tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.formats.nvfp4 import NVFP4_GROUP

HEIGHT, WIDTH = 32, NVFP4_GROUP  # no format's groups are narrower


class Patch(NamedTuple):
    """The rows and columns of the odd tiles, their share of all, and the furthest one's factor."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    share: float
    factor: float


def tile_factors(along: Tensor, fitted: Tensor, own: Tensor) -> Tensor:
    """Each whole tile's, over its rows'. NaN where it does not point as the reference's does.

    It takes ours times the smoothed reference, and the squares of that and of ours. A solver moves
    single columns far, so a tile has the factor of its median column.
    """
    bands, count = len(along) // HEIGHT, along.shape[1] // WIDTH
    products, sizes, lengths = along.sum(1), fitted.sum(1), own.sum(1)
    is_alike = products > thresholds.UNLIKE_COSINE * (sizes * lengths).sqrt()
    factors, weights = products / sizes, is_alike / sizes

    def by_column(values: Tensor, power: int) -> Tensor:
        shares = (weights / factors**power).nan_to_num(0, 0, 0)[: bands * HEIGHT]
        rows = values[: bands * HEIGHT].unflatten(0, (bands, HEIGHT))
        sums = shares.view(bands, 1, HEIGHT) @ rows
        return sums[:, 0, : count * WIDTH].unflatten(1, (count, WIDTH))

    both, theirs, ours = by_column(along, 1), by_column(fitted, 0), by_column(own, 2)
    is_told = both > thresholds.ALIKE_COSINE * (theirs * ours).sqrt()
    found = (both / theirs).where(is_told, torch.nan).nanmedian(2).values
    return found.where(is_told.float().mean(2) > thresholds.MOST_ROWS, torch.nan)


def odd_patch(tiles: Tensor) -> Patch | None:
    """A factor that runs down a whole column of tiles is for the balance of factors to judge."""
    if not tiles.numel():
        return None
    drifts = tiles.log()
    for axis in (1, 0):
        drifts = drifts - drifts.nanmedian(axis, keepdim=True).values
    drifts = drifts.nan_to_num(0)
    is_odd = _in_pairs(drifts > thresholds.TILE_DRIFT) | _in_pairs(drifts < -thresholds.TILE_DRIFT)
    if not is_odd.any():
        return None

    def lines(is_chosen: Tensor, size: int) -> tuple[int, ...]:
        return tuple(is_chosen.repeat_interleave(size).nonzero().flatten().tolist())

    factor = drifts.flatten()[(drifts * is_odd).abs().argmax()].exp().item()
    places = lines(is_odd.any(1), HEIGHT), lines(is_odd.any(0), WIDTH)
    return Patch(*places, is_odd.float().mean().item(), factor)


def _in_pairs(is_far: Tensor) -> Tensor:
    """Those beside another. Among a large model's millions, GPTQ may move a single one."""
    around = torch.nn.functional.pad(is_far, (1, 1, 1, 1))
    return is_far & (around[:-2, 1:-1] | around[2:, 1:-1] | around[1:-1, :-2] | around[1:-1, 2:])
