"""Each storage format as a grid for the solver, and the solver's result as it is stored."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats import fp8, nvfp4
from qconvert.formats.minifloat import round_to
from qconvert.formats.number_types import E2M1, E4M3, INT8_LARGEST
from qconvert.formats.scales import weight_scale
from qconvert.formats.schemes import FP8_BLOCK, Storage
from qconvert.formats.weight import QuantizedWeight, largest_magnitude
from qconvert.methods.refine.solver import GROUP, ColumnMetric, Grid, RowMetric, solve

# A group's largest value is put at each of these. They are about one step of its scale apart.
_PEAKS = (4.0, 4.4, 4.8, 5.25, 5.7, 6.2, 6.8)
# Making up for errors moves weights beyond their first range. That is free in floating point.
_NVFP4_HEADROOM = 2.0
_FP8_HEADROOM = 1.1
_FP8_TRIES = 8
_PIECE_ELEMENTS = 1 << 20


def round_matrix(
    storage: Storage, weight: Tensor, columns: ColumnMetric, rows: RowMetric | None
) -> QuantizedWeight:
    """`weight` is fp32. `columns` is as wide as it is, rounded up to a multiple of 16."""
    if storage == "nvfp4":
        return _round_nvfp4(weight, columns, rows)
    width = weight.shape[1]
    whole = pad(weight, (0, -width % GROUP)) if width % GROUP else weight
    if storage == "fp8-block":
        scale = fp8.block_scales(weight) * _FP8_HEADROOM
    elif storage == "fp8":
        scale = _fp8_scales(whole, columns)
    else:
        scale = weight_scale(weight.abs().amax(1, keepdim=True), INT8_LARGEST)

    def scales(_: Tensor, at_rows: Tensor, at_columns: Tensor) -> Tensor:
        if storage != "fp8-block":
            return scale[at_rows, 0][:, None, None]
        return scale[at_rows[:, None, None] // FP8_BLOCK, at_columns[..., None, None] // FP8_BLOCK]

    grid = Grid(_snap_int8 if storage == "int8" else _snap_fp8, scales)
    codes = solve(whole, grid, columns, rows)[0][:, :width].contiguous()
    stored = codes.to(torch.int8) if storage == "int8" else fp8.to_codes(codes)
    return QuantizedWeight(storage, stored, scale)


def _snap_int8(x: Tensor) -> Tensor:
    return x.round_().clamp_(-INT8_LARGEST, INT8_LARGEST)


def _snap_fp8(x: Tensor) -> Tensor:
    return round_to(x, E4M3)


def _fp8_scales(weight: Tensor, columns: ColumnMetric) -> Tensor:
    """Any scale in an octave covers a row: the best puts its costliest weights near codes."""
    cost = columns.cost.flatten()[columns.order.argsort()]
    shifts = _FP8_HEADROOM * 2 ** (torch.arange(_FP8_TRIES, device=weight.device) / _FP8_TRIES)
    found = []
    for piece in weight.split(max(1, _PIECE_ELEMENTS // weight.shape[1])):
        tried = weight_scale(piece.abs().amax(1, keepdim=True), E4M3.largest) * shifts
        losses = [(_snap_fp8(piece / x) * x - piece).square_() @ cost for x in tried.split(1, 1)]
        found.append(tried.gather(1, torch.stack(losses, 1).argmin(1, keepdim=True)))
    return torch.cat(found)


def _round_nvfp4(weight: Tensor, columns: ColumnMetric, rows: RowMetric | None) -> QuantizedWeight:
    divisor = nvfp4.global_scale(largest_magnitude(weight) * _NVFP4_HEADROOM).to(weight.device)
    peaks = weight.new_tensor(_PEAKS)[:, None]

    def scales(tiles: Tensor, *_: Tensor) -> Tensor:
        wanted = tiles.abs().amax(1)[:, None, None] * (divisor / peaks)
        # Never zero, nor subnormal: Marlin would drop the block.
        return round_to(wanted, E4M3).clamp_(min=E4M3.smallest_normal).div_(divisor)

    codes, chosen = solve(weight, Grid(lambda x: round_to(x, E2M1), scales), columns, rows)
    packed = [nvfp4.pack(x) for x in codes.split(max(1, _PIECE_ELEMENTS // weight.shape[1]))]
    return QuantizedWeight("nvfp4", torch.cat(packed), fp8.to_codes(chosen * divisor), divisor)
