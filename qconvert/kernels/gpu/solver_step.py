"""`kernels/solver_step.py` as one kernel. A lane is one row of a tile under one tried scale."""

from typing import Any

import triton
import triton.language as tl

from qconvert.formats.number_types import Minifloat
from qconvert.kernels.gpu.launches import Launch
from qconvert.kernels.solver_step import STEP, Tiles

# No fewer lanes than threads, so that each thread holds all 16 columns of its own.
_LANES, _WARPS = 256, 2


@triton.jit
def _snap(
    x: tl.tensor, MANTISSA_BITS: tl.constexpr, SMALLEST: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """As `round_to` does."""
    x = tl.minimum(tl.maximum(x, -LARGEST), LARGEST)
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shifter = tl.maximum(binade, SMALLEST) * (1.5 * (1 << (23 - MANTISSA_BITS)))
    return x + shifter - shifter


# These change from step to step, and each specialization would be compiled anew.
@triton.jit(do_not_specialize=["start", "lanes", "rows", "size"])
def round_columns(
    left: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    within: tl.tensor,
    start: int,
    lanes: int,
    rows: int,
    size: int,
    scale_strides: tl.tuple,
    limit_strides: tl.tuple,
    MANTISSA_BITS: tl.constexpr,
    SMALLEST: tl.constexpr,
    LARGEST: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    programs = tl.cdiv(lanes, LANES)
    tile = (tl.program_id(0) // programs).to(tl.int64)
    lane = tl.program_id(0) % programs * LANES + tl.arange(0, LANES)
    is_real, tried, row = lane < lanes, lane // rows, lane % rows
    column, first = tl.arange(0, STEP), tile * size + start
    places = left + (first + column[:, None]) * lanes + lane[None, :]
    values = tl.load(places, is_real[None, :], other=0.0)
    scales += tile * scale_strides[0] + tried * scale_strides[2] + row * scale_strides[3]
    if lowest is not None:
        limit = tile * limit_strides[0] + tried * limit_strides[1] + row * limit_strides[2]
        least = tl.load(lowest + limit, is_real, other=0.0)
        most = tl.load(highest + limit, is_real, other=0.0)
    for at in tl.static_range(STEP):
        is_own = column[:, None] == at
        target = tl.sum(tl.where(is_own, values, 0.0), 0)
        scale = tl.load(scales + (start + at) * scale_strides[1], is_real, other=1.0)
        code = _snap(tl.div_rn(target, scale), MANTISSA_BITS, SMALLEST, LARGEST)
        if lowest is not None:
            code = tl.minimum(tl.maximum(code, least), most)
        tl.store(codes + (first + at) * lanes + lane, code, is_real)
        error = target - code * scale
        shares = tl.load(within + (first + column) * size + start + at, column > at, other=0.0)
        values = tl.where(is_own, error[None, :], values - shares[:, None] * error[None, :])
    tl.store(places, values, is_real[None, :])


def describe(tiles: Tiles, start: int, element: Minifloat) -> Launch:
    count, size, tries, rows = tiles.left.shape
    lowest, highest = tiles.limits or (None, None)
    assert lowest is None or highest is None or lowest.stride() == highest.stride()
    arguments: dict[str, Any] = {
        "left": tiles.left,
        "codes": tiles.codes,
        "scales": tiles.scales,
        "lowest": lowest,
        "highest": highest,
        "within": tiles.within.contiguous(),
        "start": start,
        "lanes": tries * rows,
        "rows": rows,
        "size": size,
        "scale_strides": tiles.scales.stride(),
        "limit_strides": (0, 0, 0) if lowest is None else lowest.stride(),
        "MANTISSA_BITS": element.mantissa_bits,
        "SMALLEST": element.smallest_normal,
        "LARGEST": element.largest,
        "STEP": STEP,
        "LANES": _LANES,
        "num_warps": _WARPS,
    }
    return Launch(round_columns, count * triton.cdiv(tries * rows, _LANES), arguments, "solver")
