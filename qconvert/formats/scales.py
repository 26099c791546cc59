"""Scales that are always finite and positive."""

from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import SMALLEST_SCALE


def divide(x: Tensor, divisor: float) -> Tensor:
    """A true division. Given a plain number, torch on a GPU multiplies by its reciprocal."""
    return x / x.new_tensor(divisor)


def weight_scale(amax: Tensor, largest_code: float) -> Tensor:
    """The multiplier that maps `amax` to `largest_code`; 1 where everything is zero."""
    return torch.where(amax > 0, divide(amax, largest_code).clamp(min=SMALLEST_SCALE), 1.0)
