"""Static and asymmetric rounding of inputs, which no bundled kernel does by itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.formats.minifloat import round_to
from qconvert.formats.number_types import E4M3
from qconvert.formats.scales import divide
from qconvert.formats.schemes import Storage

_LOWEST, _HIGHEST = -128, 127


@dataclass(frozen=True)
class InputRounding:
    """To int8 or fp8. With no `scale`, each int8 token gets its own scale and zero point."""

    storage: Storage
    scale: float | None = None
    zero_point: int = 0


def rounded(x: Tensor, how: InputRounding) -> Tensor:
    """The fp32 values that the codes of `x` stand for."""
    x = x.float()
    if how.scale is None:
        values = _asymmetric_tokens(x)
    elif how.storage == "int8":
        low, high = _LOWEST - how.zero_point, _HIGHEST - how.zero_point
        values = divide(x, how.scale).round_().clamp_(low, high).mul_(how.scale)
    else:  # on gfx942 codes are halved and the scale doubled, which gives the same values
        values = round_to(divide(x, how.scale), E4M3).mul_(how.scale)
    return torch.where(x.isfinite(), values, x)  # saturating would hide an infinity


def _asymmetric_tokens(x: Tensor) -> Tensor:
    low, high = torch.aminmax(x, dim=-1, keepdim=True)
    scale = divide(high - low, _HIGHEST - _LOWEST)
    zero_point = (_LOWEST - low / scale).round_()
    codes = ((x / scale).round_() + zero_point).clamp_(_LOWEST, _HIGHEST)
    return torch.where(scale == 0, x, (codes - zero_point) * scale)
