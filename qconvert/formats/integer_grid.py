"""The scales and zero points that the solver of `refine` tries for packed integers.

Scales stay positive, though a negative one would let either sign have the extra code: where Marlin
is told to round its inputs to int8, it reads them as unsigned (vllm-project/vllm#48905).
"""

from dataclasses import dataclass

from qconvert.formats.base import Arguments, Format, Grid
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import WHOLE_NUMBERS
from qconvert.formats.weight import QuantizedWeight, rows_at_once

# By how many steps the largest value overshoots the last code: the least, the most, and the tries.
_OF_GROUPS, _OF_ROWS = (-0.3, 1.7, 8), (0.0, 8.0, 17)
_LEAST_SCALE = 2.0**-24  # of fp16


@dataclass(frozen=True)
class _Integers:
    """Values lie along axis 1 of a tile, and the tries along axis 2."""

    how: Arguments
    overshoots: Tensor

    @property
    def half(self) -> int:
        return 1 << (self.how.bits - 1)

    def scales(self, tiles: Tensor) -> Tensor:
        below, above = _reach(tiles)
        if self.how.symmetric:
            top = self.half + self.overshoots
            return held(torch.maximum(below / top, above / (top - 1)))
        return held((below + above) / (2 * (self.half + self.overshoots) - 1))

    def limits(self, tiles: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, less the zero point, lie around the middle of the values, and include 0."""
        steps = 2 * self.half - 1
        if self.how.symmetric:
            lowest = scales.new_full((1, 1, 1, 1), -self.half)
        else:
            below, above = _reach(tiles)
            lowest = (((above - below) / scales - steps) / 2).round_().clamp_(-steps, 0)
        return lowest, lowest + steps

    def store(self, format: Format, codes: Tensor, scale: Tensor) -> QuantizedWeight:
        """Any zero point under which a group's codes fit gives the same values."""
        if self.how.symmetric:
            return QuantizedWeight(format, format.to_codes(codes), scale)
        groups = codes.unflatten(1, (scale.shape[1], -1))
        low, high = torch.aminmax(groups, dim=2)
        zero_point = (-self.half - low).clamp_(min=0) + (self.half - 1 - high).clamp_(max=0)
        codes = format.to_codes(groups.add_(zero_point[..., None]).flatten(1))
        return QuantizedWeight(format, codes, scale, zero_point=zero_point)


def integer_grid(format: Format, weight: Tensor, column_cost: Tensor, how: Arguments) -> Grid:
    """A group's scale is chosen as the solver reaches it. That of a whole row is needed before."""
    tries = torch.linspace(*(_OF_GROUPS if how.group else _OF_ROWS), device=weight.device)
    integers = _Integers(how, tries[:, None])
    if how.group:
        return Grid(
            format.snap,
            lambda tiles, *_: integers.scales(tiles),
            lambda codes, chosen: integers.store(format, codes, chosen),
            lambda tiles, _, scales: integers.limits(tiles, scales),
            WHOLE_NUMBERS,
        )
    pieces = [_of_rows(integers, x, column_cost) for x in weight.split(rows_at_once(weight), 1)]
    scale, lowest, highest = torch.cat(pieces, 2).flatten(1)
    return Grid(
        format.snap,
        lambda _, rows, __: scale[rows][:, None, None],
        lambda codes, _: integers.store(format, codes, scale[:, None].clone()),
        lambda _, rows, __: (lowest[rows][:, None, None], highest[rows][:, None, None]),
        WHOLE_NUMBERS,
    )


def held(scale: Tensor) -> Tensor:
    """The nearest that bf16 and fp16 both hold, since a server takes either."""
    rounded = scale.clamp(min=_LEAST_SCALE).bfloat16().float()
    return rounded.div_(_LEAST_SCALE).round_().mul_(_LEAST_SCALE)


def _reach(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """How far the values go below 0 and above it."""
    return -tiles.amin(1)[:, None, None].clamp_(max=0), tiles.amax(1)[:, None, None].clamp_(min=0)


def _of_rows(integers: _Integers, weight: Tensor, column_cost: Tensor) -> Tensor:
    """`[3, B, rows]`: the scale and the limits under which nearest rounding costs least."""
    tile = weight.mT
    scales = integers.scales(tile)
    tried = torch.stack(torch.broadcast_tensors(scales, *integers.limits(tile, scales)))[:, :, 0]
    errors = (
        (weight / scale).round_().clamp_(lowest, highest).mul_(scale).sub_(weight)
        for scale, lowest, highest in tried[..., None].unbind(2)
    )
    best = torch.cat([error.square_() @ column_cost[..., None] for error in errors], 2).argmin(2)
    return tried.gather(2, best[:, None].expand(3, -1, -1, -1))[:, :, 0]
