"""Static, asymmetric and per-tensor rounding of inputs, in place of a format's own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from qconvert.formats import fp8, int8
from qconvert.formats.base import Format

if TYPE_CHECKING:
    from qconvert.formats.schemes import Scheme

Mode = Literal["static", "asymmetric", "tensor"]


@dataclass(frozen=True)
class InputRounding:
    """With no `scale`, each token gets its own scale and zero point, which only int8 offers.

    If it `is_per_tensor`, which only fp8 offers, all the tokens of a call share one scale.
    """

    format: Format
    scale: float | None = None
    zero_point: int = 0
    is_per_tensor: bool = False

    @property
    def mode(self) -> Mode:
        return "tensor" if self.is_per_tensor else "asymmetric" if self.scale is None else "static"


def mode_of(scheme: "Scheme") -> Mode | None:
    """None where inputs are rounded in the format's own way, or not at all."""
    if scheme.static_inputs:
        return "static"
    if scheme.inputs and scheme.inputs.strategy == "tensor":
        return "tensor"
    return "asymmetric" if scheme.asymmetric_inputs else None


def shared_scale(x: Tensor) -> Tensor:
    """The one that covers all of `x`, as `[1]`."""
    return fp8.input_scale(x.abs().amax().float().view(1))


def codes_of(x: Tensor, how: InputRounding) -> tuple[Tensor, Tensor, Tensor]:
    """For fp32 `x`: its codes, their scales and their zero points, all in fp32.

    On gfx942 fp8's codes are halved and the scale doubled, which gives the same values.
    """
    if how.mode == "asymmetric":
        scale, zero_point = int8.asymmetric_scale(x)
    else:
        scale = shared_scale(x) if how.scale is None else x.new_full((1,), how.scale)
        zero_point = x.new_full((1,), how.zero_point)
    return how.format.static_codes(x, scale, zero_point), scale, zero_point


def rounded(x: Tensor, how: InputRounding) -> Tensor:
    """The fp32 values that the codes of `x` stand for."""
    x = x.float()
    if not x.numel():
        return x
    codes, scale, zero_point = codes_of(x, how)
    values = codes.sub_(zero_point).mul_(scale)
    return torch.where(x.isfinite(), values, x)  # saturating would hide an infinity
