"""Rounds matrices so that their errors cancel: across columns as GPTQ does, and across rows too.

The loss of an error E is tr(G E H E'), where H is the second moment of the inputs and G that of
the loss's gradient at the outputs. Rows are cut into bands, and columns into groups: those that
share a searched scale, or else any 16. A tile is rounded once the tiles above it and to its left
are, and aims to undo their errors. All the tiles of an antidiagonal are ready together, so bands
add hardly any steps. Nor does a batch of B matrices of one shape, each with its own G and H.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.base import Grid
from qconvert.kernels.solver_step import STEP, Tiles, round_columns

BANDS = 16
_LEAST_BAND_ROWS = 8
_MOST_TRIES = 8


@dataclass(frozen=True)
class RowMetric:
    """G = diag(diagonal) + factor factor', from `[B, N]` and `[B, N, rank]`."""

    diagonal: Tensor
    factor: Tensor

    @property
    def importance(self) -> Tensor:
        """The diagonal of G."""
        return self.diagonal + self.factor.square().sum(2)


@dataclass(frozen=True)
class ColumnMetric:
    """H, factorized in the `order` `[B, K]` in which columns are rounded.

    `carry` `[groups, B, size, K]` takes the errors of earlier groups to a group's targets, `within`
    `[groups, B, size, size]` a column's error to the rest of its group, and `cost`
    `[groups, B, size]` weighs what is left. The identity stands in for an H that `is_singular`.
    """

    order: Tensor
    carry: Tensor
    within: Tensor
    cost: Tensor
    is_singular: list[bool]


def solving_bytes(rows: int, columns: int, group: int) -> int:
    """What each matrix of a batch takes at most: copies of H, of itself, and of its tried tiles."""
    return 4 * (3 * columns**2 + 5 * rows * columns + 3 * _MOST_TRIES * (group or STEP) * rows)


def factorize(hessian: Tensor, group: int) -> ColumnMetric:
    """Each `group` columns stay together, unless that is 0.

    The size of `hessian` `[B, K, K]` is a multiple of the group, or else of 16.
    """
    (batch, width, _), size = hessian.shape, group or STEP
    order = _heaviest_first(hessian.diagonal(dim1=1, dim2=2), group)
    each, backwards = torch.arange(batch, device=hessian.device)[:, None, None], order.flip(1)
    lower, failed = torch.linalg.cholesky_ex(
        hessian[each, backwards[..., None], backwards[:, None]]
    )
    is_singular = (failed.bool() | ~lower.diagonal(dim1=1, dim2=2).isfinite().all(1)).tolist()
    for at in (at for at in range(batch) if is_singular[at]):
        lower[at].zero_().diagonal().fill_(1)
    # H = R R' with R upper triangular, and `carry` starts as R'.
    carry = lower.mT.flip(1, 2).reshape(batch, -1, size, width)
    del lower
    carry = carry.transpose(0, 1).contiguous()
    own = carry.unflatten(3, (-1, size)).diagonal(dim1=0, dim2=3).movedim(-1, 0)
    identity = torch.eye(size, device=hessian.device).expand_as(own)
    inverse = torch.linalg.solve_triangular(own, identity, upper=False)
    steps = inverse.diagonal(dim1=2, dim2=3)
    within, cost = (inverse / steps[:, :, None]).contiguous(), (steps**-2).contiguous()
    return ColumnMetric(order, inverse @ carry, within, cost, is_singular)


def _heaviest_first(energy: Tensor, group: int) -> Tensor:
    """The last columns have none left to make up for them, so they should matter least."""
    if not group:
        return energy.argsort(dim=1, descending=True, stable=True)
    groups = energy.unflatten(1, (-1, group))
    ranked = groups.sum(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
    inside = groups.argsort(dim=2, descending=True, stable=True)
    return (ranked * group + inside.gather(1, ranked.expand_as(inside))).flatten(1)


def solve(
    weight: Tensor, grid: Grid, columns: ColumnMetric, rows: RowMetric | None
) -> tuple[Tensor, Tensor]:
    """For `weight` `[B, N, K]`: fp32 codes `[B N, K]`, and the groups' scales `[B N, groups]`."""
    count, (groups, batch, size) = weight.shape[1], columns.cost.shape
    each = torch.arange(batch, device=weight.device)[:, None]
    own_rows, is_real = _bands(count, batch, rows, weight.device)
    bands, _, height = own_rows.shape
    members = own_rows + each * count
    group_columns = columns.order.view(batch, groups, size).transpose(0, 1).contiguous()
    # Each tile holds its weights until it is rounded, and its codes after.
    tiles = weight.new_empty((bands, batch, groups, size, height))
    for band in range(bands):
        by_column = weight[each, own_rows[band]].mT * is_real[band]
        tiles[band] = by_column[each, columns.order].view_as(tiles[band])
    errors, chosen = torch.zeros_like(tiles), weight.new_empty((bands, batch, groups, height))
    if rows:
        gather, spread = _row_feedback(rows, (each, own_rows), is_real)
        pending = weight.new_zeros((groups, batch, size, gather.shape[3]))

    for step in range(groups + bands - 1):
        first, stop = max(0, step - bands + 1), min(groups, step + 1)
        now, active = slice(first, stop), slice(first + bands - 1 - step, stop + bands - 1 - step)
        places, missed, front_scales = (
            x[active, :, now].diagonal(dim1=0, dim2=2).movedim(-1, 0)
            for x in (tiles, errors, chosen)
        )
        front, front_rows = _of(places), _of(members[active])
        aim = torch.baddbmm(front, _of(pending[now]), _of(spread[active])) if rows else front
        earlier = _of(errors[active, :, :stop]).flatten(1, 2)
        target = torch.baddbmm(aim, _of(columns.carry[now, ..., : stop * size]), earlier)
        tried = grid.scales(target, front_rows, _of(group_columns[now]))
        limits = grid.limits(target, front_rows, tried) if grid.limits else None
        ready = Tiles.trying(target, tried, limits, _of(columns.within[now]))
        codes, scale = _round_tiles(ready, tried, grid, _of(columns.cost[now]))
        values = codes * scale
        missed.copy_((aim - values).view_as(missed))
        if rows:
            _of(pending[now]).baddbmm_(front - values, _of(gather[active]))
        places.copy_(codes.view_as(places))
        front_scales.copy_(scale[:, 0].unflatten(0, (-1, batch)))
    del errors

    codes = weight.new_empty((batch * count, groups * size))
    scales = weight.new_empty((batch * count, groups))
    back, groups_back = columns.order.argsort(1), group_columns[..., 0].T.argsort(1)
    for band in range(bands):
        real = slice(max(0, -count % bands - band * height), None)
        codes[members[band, :, real]] = tiles[band].flatten(1, 2)[each, back].mT[:, real]
        scales[members[band, :, real]] = chosen[band][each, groups_back].mT[:, real]
    return codes, scales


def _of(x: Tensor) -> Tensor:
    """One axis for the tiles of all the matrices."""
    return x.flatten(0, 1)


def _bands(
    count: int, batch: int, rows: RowMetric | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The rows `[bands, B, height]`, and which are no filler `[bands, height]`.

    The fillers come first. The last band is rounded first.
    """
    if rows is None:
        order, bands = torch.arange(count, device=device).expand(batch, -1), 1
    else:
        order = rows.importance.argsort(dim=1, stable=True)
        bands = max(1, min(BANDS, count // _LEAST_BAND_ROWS))
    members = pad(order, (-count % bands, 0), value=-1).view(batch, bands, -1).transpose(0, 1)
    return members.clamp(min=0).contiguous(), members[:, 0] >= 0


def _row_feedback(
    rows: RowMetric, members: tuple[Tensor, Tensor], is_real: Tensor
) -> tuple[Tensor, Tensor]:
    """For each band, what takes its errors to G's directions, and what takes their sum back.

    By Woodbury's identity, the second gives the band's part of the best answer that all the rows
    which are not yet rounded could make. The matrix to invert has eigenvalues from 1 to about the
    number of rows, since each row keeps much of its importance to itself. So fp32 is enough.
    """
    gather = rows.factor[members] * is_real[:, None, :, None]
    eased = gather / rows.diagonal[members][..., None]
    capacity = (gather.mT @ eased).cumsum_(0)
    capacity.diagonal(dim1=2, dim2=3).add_(1)
    lower = torch.linalg.cholesky_ex(capacity).L
    halfway = torch.linalg.solve_triangular(lower, eased.mT, upper=False)
    return gather, torch.linalg.solve_triangular(lower.mT, halfway, upper=True)


def _round_tiles(tiles: Tiles, scales: Tensor, grid: Grid, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds column by column under each scale, and keeps for each row the one that loses least."""
    left, codes, size = tiles.left, tiles.codes, tiles.left.shape[1]
    for start in range(0, size, STEP):
        round_columns(tiles, start, grid)
        if (stop := start + STEP) < size:
            passed = tiles.within[:, stop:, start:stop] @ left[:, start:stop].flatten(2)
            left[:, stop:] -= passed.view_as(left[:, stop:])
    if scales.shape[2] == 1:
        return codes[:, :, 0], scales[:, :, 0]
    losses = (cost[:, None] @ left.square_().flatten(2)).view_as(left[:, :1])
    best = losses.min(2, keepdim=True).indices
    kept = codes.gather(2, best.expand(-1, size, -1, -1))
    return kept[:, :, 0], scales.gather(2, best)[:, :, 0]
