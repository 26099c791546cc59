"""Rounds a matrix so that its errors cancel: across columns as GPTQ does, and across rows too.

The loss of an error E is tr(G E H E'), where H is the second moment of the inputs and G that of
the loss's gradient at the outputs. Rows are cut into bands, and columns into groups: those that
share a searched scale, or else any 16. A tile is rounded once the tiles above it and to its left
are, and aims to undo their errors. All the tiles of an antidiagonal are ready together, so bands
add hardly any steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.base import Grid

STEP = 16  # columns that are rounded one by one, before a product passes their errors on
BANDS = 16
_LEAST_BAND_ROWS = 8

_Snap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class RowMetric:
    """G = diag(diagonal) + factor factor'."""

    diagonal: Tensor
    factor: Tensor


@dataclass(frozen=True)
class ColumnMetric:
    """H, factorized in the `order` in which columns are rounded.

    `carry` `[groups, size, K]` takes the errors of earlier groups to a group's targets, `within`
    `[groups, size, size]` a column's error to the rest of its group, and `cost` `[groups, size]`
    weighs what is left.
    """

    order: Tensor
    carry: Tensor
    within: Tensor
    cost: Tensor


def factorize(hessian: Tensor, group: int) -> ColumnMetric | None:
    """None if it is not positive definite. Each `group` columns stay together, unless that is 0.

    Its size is a multiple of the group, or else of 16.
    """
    order, size = _heaviest_first(hessian.diagonal(), group), group or STEP
    backwards = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(hessian[backwards[:, None], backwards])
    if failed or not lower.diagonal().isfinite().all():
        return None
    # H = R R' with R upper triangular, and `carry` starts as R'.
    carry = lower.mT.flip(0, 1).contiguous().view(-1, size, len(order))
    del lower
    own = carry.unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    identity = torch.eye(size, device=hessian.device).expand_as(own)
    inverse = torch.linalg.solve_triangular(own, identity, upper=False)
    steps = inverse.diagonal(dim1=1, dim2=2)
    return ColumnMetric(order, inverse @ carry, inverse / steps[:, None], steps**-2)


def _heaviest_first(energy: Tensor, group: int) -> Tensor:
    """The last columns have none left to make up for them, so they should matter least."""
    if not group:
        return energy.argsort(descending=True, stable=True)
    groups = energy.view(-1, group)
    ranked = groups.sum(1).argsort(descending=True, stable=True)
    inside = groups.argsort(dim=1, descending=True, stable=True)
    return (ranked[:, None] * group + inside[ranked]).flatten()


def solve(
    weight: Tensor, grid: Grid, columns: ColumnMetric, rows: RowMetric | None
) -> tuple[Tensor, Tensor]:
    """Codes like `weight`, as fp32, and the scales `[N, groups]` of a grid that has groups."""
    count, (groups, size) = len(weight), columns.cost.shape
    members, is_real = _bands(count, rows, weight.device)
    bands, height = members.shape
    group_columns = columns.order.view(groups, size)
    # Each tile holds its weights until it is rounded, and its codes after.
    tiles = weight.new_empty((bands, groups, size, height))
    for band in range(bands):
        tiles[band] = (weight[members[band]].T * is_real[band])[group_columns]
    errors, chosen = torch.zeros_like(tiles), weight.new_empty((bands, groups, height))
    if rows:
        gather, spread = _row_feedback(rows, members, is_real)
        pending = weight.new_zeros((groups, size, gather.shape[2]))

    for step in range(groups + bands - 1):
        first, stop = max(0, step - bands + 1), min(groups, step + 1)
        now, active = slice(first, stop), slice(first + bands - 1 - step, stop + bands - 1 - step)
        front, missed, front_scales = (
            x[active, now].diagonal().movedim(-1, 0) for x in (tiles, errors, chosen)
        )
        aim = torch.baddbmm(front, pending[now], spread[active]) if rows else front
        earlier = errors[active, :stop].flatten(1, 2)
        target = torch.baddbmm(aim, columns.carry[now, :, : stop * size], earlier)
        tried = grid.scales(target, members[active], group_columns[now])
        snap = _within_limits(grid, target, members[active], tried)
        codes, scale = _round_tiles(target, tried, snap, columns.within[now], columns.cost[now])
        values = codes * scale
        missed.copy_(aim - values)
        if rows:
            pending[now].baddbmm_(front - values, gather[active])
        front.copy_(codes)
        front_scales.copy_(scale[:, 0])
    del errors

    codes, scales = torch.empty_like(weight), weight.new_empty((count, groups))
    back, groups_back = columns.order.argsort(), group_columns[:, 0].argsort()
    for band in range(bands):
        real = is_real[band]
        codes[members[band, real]] = tiles[band].flatten(0, 1)[back].T[real]
        scales[members[band, real]] = chosen[band, groups_back].T[real]
    return codes, scales


def _bands(count: int, rows: RowMetric | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows `[bands, height]`, and which are no filler. The last band is rounded first."""
    if rows is None:
        order, bands = torch.arange(count, device=device), 1
    else:
        order = (rows.diagonal + rows.factor.square().sum(1)).argsort(stable=True)
        bands = max(1, min(BANDS, count // _LEAST_BAND_ROWS))
    members = pad(order, (-count % bands, 0), value=-1).view(bands, -1)
    return members.clamp(min=0), members >= 0


def _row_feedback(rows: RowMetric, members: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """For each band, what takes its errors to G's directions, and what takes their sum back.

    By Woodbury's identity, the second gives the band's part of the best answer that all the rows
    which are not yet rounded could make.
    """
    gather = rows.factor[members] * is_real[..., None]
    eased = gather / rows.diagonal[members][..., None]
    capacity = (gather.mT @ eased).double().cumsum(0)
    capacity.diagonal(dim1=1, dim2=2).add_(1)
    return gather, torch.cholesky_solve(eased.mT.double(), torch.linalg.cholesky(capacity)).float()


def _within_limits(grid: Grid, target: Tensor, rows: Tensor, scales: Tensor) -> _Snap:
    if grid.limits is None:
        return grid.snap
    lowest, highest = (x[:, 0] for x in grid.limits(target, rows, scales))
    return lambda x: grid.snap(x).clamp_(lowest, highest)


def _round_tiles(
    target: Tensor, scales: Tensor, snap: _Snap, within: Tensor, cost: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds column by column under each scale, and keeps for each row the one that loses least."""
    left = target[:, :, None].expand(-1, -1, scales.shape[2], -1).clone()
    codes, each = torch.empty_like(left), scales.expand_as(left)
    for at, (column, scale) in enumerate(zip(left.unbind(1), each.unbind(1), strict=True)):
        codes[:, at] = code = snap(column / scale)
        column.addcmul_(code, scale, value=-1)
        start = at - at % STEP
        stop = start + STEP
        if at + 1 < stop:
            shares = within[:, at + 1 : stop, at, None, None]
            left[:, at + 1 : stop].addcmul_(shares, column[:, None], value=-1)
        elif stop < left.shape[1]:
            passed = within[:, stop:, start:stop] @ left[:, start:stop].flatten(2)
            left[:, stop:] -= passed.view_as(left[:, stop:])
    if scales.shape[2] == 1:
        return codes[:, :, 0], scales[:, :, 0]
    losses = (cost[:, None] @ left.square_().flatten(2)).view_as(left[:, :1])
    best = losses.min(2, keepdim=True).indices
    kept = codes.gather(2, best.expand(-1, left.shape[1], -1, -1))
    return kept[:, :, 0], scales.gather(2, best)[:, :, 0]
