"""Fits a weight as the reference's with a factor on each row and column, as smoothing leaves it."""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.checks.weights.tiles import HEIGHT, WIDTH, tile_factors
from qconvert.checks.weights.transforms import Rows
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.nvfp4 import NVFP4_GROUP

_PIECE_ELEMENTS = 1 << 19


class Turn(NamedTuple):
    """Channel i becomes `cos(angles[i])` of itself, and `sin(angles[i])` of `partners[i]`."""

    partners: Tensor
    angles: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """To the first axis."""
        angles = self.angles.to(x.device).view(-1, *[1] * (x.ndim - 1))
        return x * angles.cos() + x[self.partners.to(x.device)] * angles.sin()


class Pair(NamedTuple):
    """`theirs` has our order of channels, which is `order` if it is not the reference's.

    It is also turned as ours is. `turn` is that of its rows. Where `padding` channels were added
    and then mixed in, they are the highest numbers of the `order`, and it has zeros for them.
    """

    ours: Rows
    theirs: Rows
    shape: tuple[int, int]
    order: Tensor | None = None
    turn: Turn | None = None
    padding: int = 0

    def spans(self) -> list[tuple[int, int]]:
        rows, columns = self.shape
        step = FP8_BLOCK * max(2, _PIECE_ELEMENTS // columns // FP8_BLOCK)
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        return self.ours(start, stop)[:, : self.shape[1]], self.theirs(start, stop)


class Factors(NamedTuple):
    """Of each row or column. NaN where the reference's is too short to tell.

    `noise` is the sine of its angle to the reference's: what no factor explains.
    """

    values: Tensor
    noise: Tensor


class Fit(NamedTuple):
    """For each row, sums of products of ours, the original, and the original smoothed like ours.

    `smoothing` is the factor of each column, and `columns` says how far each can be trusted.
    `tiles` are the factors that are then left.
    """

    sums: Tensor
    smoothing: Tensor
    columns: Factors
    tiles: Tensor

    @property
    def counts(self) -> Tensor:
        """The rows that are long enough to be judged."""
        original = self.sums[5]
        is_alive = original > thresholds.DEAD_ROW**2 * original.mean()
        return is_alive & (original > thresholds.SMALL_ROW**2 * original.median())

    @property
    def cosines(self) -> Tensor:
        along, fitted, _, own = self.sums[:4]
        return (along / (own * fitted).sqrt()).nan_to_num(0, 0, 0)

    @property
    def rows(self) -> Factors:
        factors = (self.sums[0] / self.sums[1]).where(self.counts, torch.nan)
        return Factors(factors.float(), _sine(self.cosines).float())

    def told_smoothing(self) -> tuple[Tensor, Tensor]:
        """The columns' factors, and which can be told. The others have the median one."""
        is_told = (self.columns.noise < thresholds.CLEAR_NOISE) & (self.smoothing > 0)
        usual = self.smoothing[is_told].nanmedian().nan_to_num(1)
        is_even = (self.smoothing[is_told] / usual - 1).abs() < thresholds.WEIGHT_SCALE_ERROR
        if is_even.float().mean() > thresholds.PLAIN_COLUMNS:  # not smoothed, so all are known
            return usual.expand_as(self.smoothing), torch.ones_like(is_told)
        return self.smoothing.where(is_told, usual), is_told


def fit(pair: Pair, has_groups: bool) -> Fit:
    rows, columns = pair.shape
    # Made at once: small results among freed pieces would keep the heap from reusing them.
    sums, first = torch.empty(7, rows, dtype=torch.float64), None
    tiles = torch.empty(rows // HEIGHT, columns // WIDTH)
    for start, stop in pair.spans():
        found, expected = pair.read(start, stop)
        product, squares, own = found * expected, expected.square(), found.square()
        first = first or _fit_columns(product, squares, own)  # from the first rows
        smoothing, _, counted = first
        plain, length = (product.sum(1), squares.sum(1)), own @ counted
        along, fitted = product.mul_(smoothing * counted), squares.mul_(smoothing**2 * counted)
        tiles[start // HEIGHT : stop // HEIGHT] = tile_factors(along, fitted, own)
        if has_groups and columns % NVFP4_GROUP == 0:
            along, fitted = (x.unflatten(1, (-1, NVFP4_GROUP)).sum(2) for x in (along, fitted))
        else:
            along, fitted = along.sum(1, keepdim=True), fitted.sum(1, keepdim=True)
        by_groups = (along.square() / fitted).nan_to_num(0, 0, 0).sum(1)
        parts = [along.sum(1), fitted.sum(1), by_groups, length, *plain, own.sum(1)]
        sums[:, start:stop] = torch.stack(parts)
    assert first is not None
    return Fit(sums, first[0].cpu(), Factors(*(x.cpu() for x in first[1])), tiles)


def _fit_columns(product: Tensor, squares: Tensor, own: Tensor) -> tuple[Tensor, Factors, Tensor]:
    """Their factors; those again, with their noise; and 1 for each column that counts in a row.

    A damaged row must not move the factors, so they are fitted to the rows that agree with them.
    And where GPTQ has moved a quiet column, its factor is noise, by which the one row in which it
    is loud would look wrong. So a few such columns are left out.
    """
    sizes, lengths = squares.sum(1), own.sum(1)
    ratios = (lengths / sizes).sqrt()
    ratios = ratios / ratios.where(ratios > 0, torch.nan).nanmedian()
    is_kept = (ratios < thresholds.ODD_ROW_FACTOR) & (ratios > 1 / thresholds.ODD_ROW_FACTOR)
    columns = column_factors(product, squares * is_kept[:, None])
    cosines = product @ columns / (lengths * (squares @ columns.square())).sqrt()
    is_alike = is_kept & (cosines > thresholds.ALIKE_COSINE)
    if thresholds.LEAST_CHANNELS <= int(is_alike.sum()) < len(is_alike):
        columns, is_kept = column_factors(product, squares * is_alike[:, None]), is_alike
    theirs, ours = ((is_kept / x).nan_to_num(0, 0, 0) for x in (sizes, lengths))
    energy = theirs @ squares
    cosines = ((theirs * ours).sqrt() @ product / (energy * (ours @ own)).sqrt()).nan_to_num(
        0, 0, 0
    )
    is_loud = energy > thresholds.SMALL_ROW**2 * energy.median()
    # Where most are dead, the median is no guide to which of them rounding may wipe out.
    is_quiet = energy < thresholds.SMALL_ROW**2 * energy.mean()
    is_loud &= ~is_quiet | (cosines > thresholds.ALIKE_COSINE)
    is_noise = (cosines < thresholds.UNLIKE_COSINE) & ~is_loud
    return columns, Factors(columns.where(is_loud, torch.nan), _sine(cosines)), 1 - is_noise.float()


def column_factors(product: Tensor, squares: Tensor) -> Tensor:
    """Rows may be scaled too, as v's and up's are, so the two are fitted in turn.

    Rows count alike from half the median's length up. A few of q and k may be thirty times as long,
    and GPTQ may have moved just those far. A row whose `squares` are 0 does not count.
    """
    sizes = squares.sum(1)
    weights = (sizes[sizes > 0].nanmedian() / sizes).nan_to_num(0, 0, 0).clamp(max=4)
    columns = (weights @ product / (weights @ squares)).nan_to_num(0, 0, 0).abs()
    for _ in range(2):
        rows = (product @ columns / (squares @ columns.square())).nan_to_num(0, 0, 0).abs()
        # Each row counts alike, whatever its factor; the median row's stays with the columns.
        median = rows.where(sizes > 0, torch.nan).nanmedian()
        shares = torch.where(rows > thresholds.LEAST_ROW_FACTOR * median, median / rows, 0)
        counted = weights * (shares > 0)
        columns = ((shares * counted) @ product / (counted @ squares)).nan_to_num(0, 0, 0).abs()
    return columns


def _sine(cosines: Tensor) -> Tensor:
    return (1 - cosines.clamp(0, 1).square()).sqrt()
