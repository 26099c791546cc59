"""Static, asymmetric and per-tensor rounding of inputs, which no bundled kernel does by itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.formats import int8
from qconvert.formats.base import Format


@dataclass(frozen=True)
class InputRounding:
    """With no `scale`, each token gets its own scale and zero point, which only int8 offers.

    If it `is_per_tensor`, all the tokens of a call share the scale that covers them.
    """

    format: Format
    scale: float | None = None
    zero_point: int = 0
    is_per_tensor: bool = False


def rounded(x: Tensor, how: InputRounding) -> Tensor:
    """The fp32 values that the codes of `x` stand for."""
    x = x.float()
    if how.is_per_tensor:
        values = how.format.round_input(x.reshape(1, -1), None).view_as(x) if x.numel() else x
    elif how.scale is None:
        values = int8.round_asymmetric(x)
    else:  # on gfx942 fp8's codes are halved and the scale doubled, which gives the same values
        values = how.format.round_static(x, how.scale, how.zero_point)
    return torch.where(x.isfinite(), values, x)  # saturating would hide an infinity
