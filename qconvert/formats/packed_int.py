"""Weight-only integers of 4 or 8 bits. Each group of columns has a scale, perhaps a zero point.

They are held unpacked, as int8. Zero points are fp32, and shaped like the scales. An index `[K]`
gives each column its group; without one, groups are runs of equal length.
"""

from dataclasses import replace

from qconvert.formats.base import Arguments, Format, Grid, named
from qconvert.formats.integer_grid import integer_grid
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import weight_scale
from qconvert.formats.weight import QuantizedWeight

GROUPS, USUAL_GROUP = (32, 64, 128), 128  # those that are written
BF16_DROPPED_BITS = 0xFFFF


class PackedInt(Format):
    name, code_dtype, weight_only = "packed-int", "I8", "int-weight-only"
    has_row_scales, is_packed_in_words = False, True
    gains_from_smoothing = searches_scales = True

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        is_packed = weights.number in ("int4", "int8") and weights.strategy in ("channel", "group")
        if inputs or not is_packed:
            return None
        start = f"w{weights.bits}a16-{f'g{weights.group}' if weights.group else 'channel'}"
        return named(start, asym=not weights.symmetric, actorder=weights.reordered)

    def snap(self, x: Tensor) -> Tensor:
        return x.round_()

    def to_codes(self, x: Tensor) -> Tensor:
        return x.round_().to(torch.int8).contiguous()

    def encode(self, weight: Tensor, how: Arguments, divisor: Tensor | None) -> QuantizedWeight:
        columns, lowest, steps = weight.shape[1], -(2 ** (how.bits - 1)), 2**how.bits - 1
        group = how.group or columns
        groups = torch.nn.functional.pad(weight, (0, -columns % group)).unflatten(1, (-1, group))
        low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
        scale = weight_scale(2 * torch.maximum(high, -low) if how.symmetric else high - low, steps)
        scale = held_scale(scale)
        zero_point = None if how.symmetric else (lowest - low / scale).round_()
        codes = self.snap(groups / scale.unsqueeze(2))
        if zero_point is not None:
            codes += zero_point.unsqueeze(2)
        codes = self.to_codes(codes.clamp_(lowest, lowest + steps).flatten(1)[:, :columns])
        index = ragged_index(columns, group)
        return QuantizedWeight(self, codes, scale, zero_point=zero_point, group_index=index)

    def decode(self, weight: QuantizedWeight) -> Tensor:
        index = weight.group_index

        def spread(per_group: Tensor) -> Tensor:
            return (per_group if index is None else per_group[:, index]).unsqueeze(2)

        groups = weight.scale.shape[1] if index is None else len(index)
        values = weight.codes.float().unflatten(1, (groups, -1))
        if weight.zero_point is not None:
            values -= spread(weight.zero_point)
        return values.mul_(spread(weight.scale)).flatten(1)

    def dequantize(self, weight: QuantizedWeight, dtype: "torch.dtype") -> Tensor:
        """Servers hold the scales in the inputs' type, and compute each weight in it."""
        held = replace(weight, scale=weight.scale.to(dtype).float())
        return self.decode(held).to(dtype).float()

    def columns(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        index, stop = weight.group_index, min(stop, weight.shape[1])
        share = replace(weight, codes=weight.codes[:, start:stop].contiguous())
        if index is not None:
            return replace(share, group_index=index[start:stop])
        group = weight.shape[1] // weight.scale.shape[1]
        first, last = start // group, (stop - 1) // group
        if first < last and (start % group or stop % group):
            index = torch.arange(start, stop, device=weight.codes.device) // group - first
        scale, zero_point = weight.scale[:, first : last + 1].contiguous(), weight.zero_point
        if zero_point is not None:
            zero_point = zero_point[:, first : last + 1].contiguous()
        return replace(share, scale=scale, zero_point=zero_point, group_index=index)

    def grid(self, weight: Tensor, column_cost: Tensor, how: Arguments) -> Grid:
        return integer_grid(self, weight, column_cost, how)


def held_scale(scale: Tensor) -> Tensor:
    """Rounded up to bf16. Servers hold scales in 16 bits, and fp16 holds such a value too."""
    bits = scale.contiguous().view(torch.int32)
    return ((bits + BF16_DROPPED_BITS) & ~BF16_DROPPED_BITS).view(torch.float32)


def ragged_index(columns: int, group: int) -> Tensor | None:
    """Each column's group, where the last group is short. None where all are alike."""
    return torch.arange(columns) // group if columns % group else None
