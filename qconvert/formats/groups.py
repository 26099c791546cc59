"""Integers with a scale, and perhaps a zero point, for each group of columns. Floats are fp32."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.scales import weight_scale


def encode(
    weight: Tensor, bits: int, group: int, zero_points: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """int8 codes `[N, K]`, then scales and zero points `[N, ceil(K / group)]`."""
    columns, lowest, steps = weight.shape[1], -(2 ** (bits - 1)), 2**bits - 1
    groups = pad(weight, (0, -columns % group)).unflatten(1, (-1, group))
    low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
    scale = weight_scale(high - low if zero_points else 2 * torch.maximum(high, -low), steps)
    zero_point = (lowest - low / scale).round_() if zero_points else None
    codes = (groups / scale.unsqueeze(2)).round_()
    if zero_point is not None:
        codes += zero_point.unsqueeze(2)
    codes = codes.clamp_(lowest, lowest + steps).flatten(1)[:, :columns]
    return codes.to(torch.int8).contiguous(), scale, zero_point


def ragged_index(columns: int, group: int) -> Tensor | None:
    """Each column's group, where the last group is short. None where all are alike."""
    return torch.arange(columns) // group if columns % group else None


def decode(codes: Tensor, scale: Tensor, zero_point: Tensor | None, index: Tensor | None) -> Tensor:
    """`index` gives each column its group. Without it, groups are runs of equal length."""

    def spread(per_group: Tensor) -> Tensor:
        return (per_group if index is None else per_group[:, index]).unsqueeze(2)

    values = codes.float().unflatten(1, (scale.shape[1] if index is None else len(index), -1))
    if zero_point is not None:
        values -= spread(zero_point)
    return values.mul_(spread(scale)).flatten(1)
