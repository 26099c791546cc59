"""The innermost loop of `refine`'s solver: 16 columns of many tiles, rounded one after another.

In plain torch that is about 180 operations. On a GPU it is one Triton kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from qconvert.errors import first_line, is_out_of_gpu_memory
from qconvert.formats.base import Grid
from qconvert.formats.number_types import E2M1, Minifloat, round_to
from qconvert.progress import say

STEP = 16  # columns that are rounded one by one, before a product passes their errors on

# A GPU fuses products and sums, so a value on the edge between two codes may go the other way.
_LEAST_AGREEMENT = 0.99


@dataclass(frozen=True)
class Tiles:
    """`left` `[tiles, columns, tries, rows]` holds a column's targets, and once rounded its errors.

    `scales` has that shape too, and `limits`, the least and the greatest code, that of one column.
    `within` `[tiles, columns, columns]` takes a column's error to the later ones.
    """

    left: Tensor
    codes: Tensor
    scales: Tensor
    limits: tuple[Tensor, Tensor] | None
    within: Tensor

    @staticmethod
    def trying(
        target: Tensor, scales: Tensor, limits: tuple[Tensor, Tensor] | None, within: Tensor
    ) -> "Tiles":
        """The scales and the limits are as a `Grid` gives them."""
        each = target[:, :, None].expand(-1, -1, scales.shape[2], -1)
        left = each.clone(memory_format=torch.contiguous_format)
        if limits:
            limits = limits[0][:, 0].expand_as(left[:, 0]), limits[1][:, 0].expand_as(left[:, 0])
        return Tiles(left, torch.empty_like(left), scales.expand_as(left), limits, within)


def round_columns(tiles: Tiles, start: int, grid: Grid) -> None:
    """Fills in the codes of the `STEP` columns from `start`, and leaves their errors."""
    if grid.element and not tiles.left.is_cpu and _can_fuse(tiles.left.device):
        round_fused(tiles, start, grid.element)
    else:
        round_plainly(tiles, start, grid.snap)


def round_plainly(tiles: Tiles, start: int, snap: Callable[[Tensor], Tensor]) -> None:
    left, stop = tiles.left, start + STEP
    for at in range(start, stop):
        column, scale = left[:, at], tiles.scales[:, at]
        code = snap(column / scale)
        tiles.codes[:, at] = code.clamp_(*tiles.limits) if tiles.limits else code
        column.addcmul_(code, scale, value=-1)
        if at + 1 < stop:
            shares = tiles.within[:, at + 1 : stop, at, None, None]
            left[:, at + 1 : stop].addcmul_(shares, column[:, None], value=-1)


def round_fused(tiles: Tiles, start: int, element: Minifloat) -> None:
    from qconvert.kernels.gpu.solver_step import describe

    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(tiles.left.device):
        describe(tiles, start, element).run()


@cache
def _can_fuse(device: torch.device) -> bool:
    """The kernel is tried against the plain form first. Triton may also lack its C compiler."""
    generator = torch.Generator().manual_seed(0)
    shapes = (3, STEP, 200), (3, 1, 2, 200), (3, STEP, STEP)
    target, scales, within = (torch.randn(x, generator=generator).to(device) for x in shapes)
    fused, plain = (Tiles.trying(target, scales.exp() / 4, None, within / 8) for _ in range(2))
    round_plainly(plain, 0, partial(round_to, kind=E2M1))
    try:
        round_fused(fused, 0, E2M1)
        is_alike = (fused.codes == plain.codes) & fused.left.isclose(plain.left, atol=1e-4)
        why = "" if is_alike.float().mean() > _LEAST_AGREEMENT else "it gives other codes"
    except Exception as error:  # Triton's passes and its launcher raise many types
        if is_out_of_gpu_memory(error):
            raise
        why = first_line(error)
    if why:
        say(f"The solver runs without its fused kernel, and so more slowly: {why}")
    return not why
