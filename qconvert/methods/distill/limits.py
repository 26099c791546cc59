"""Keeps each fitted layer close to the original's by itself, as adapters and `verify` need it."""

import torch
from torch import Tensor

from qconvert import thresholds

_OF_A_THRESHOLD = 0.7  # the solver's rounding takes the rest


def allowed_share(change: Tensor, weight: Tensor, inputs: Tensor, of_nearest: Tensor) -> Tensor:
    """How much of `change` may be made. `of_nearest` is nearest rounding's error on `inputs`.

    It may move the median token's output no further than that, or a layer in 8 bits would be bent
    far to make up for those in 4. Nor may it rescale so many columns that they look like smoothing
    which nothing undoes.
    """
    allowed, moved = (x.norm(dim=1).median() for x in (of_nearest, inputs @ change.T))
    factors = ((change * weight).sum(0) / weight.square().sum(0)).nan_to_num(0, 0, 0)
    off, run = (factors - factors.median()).abs(), min(thresholds.LEAST_CHANNELS, len(factors))
    many = off.quantile(1 - _OF_A_THRESHOLD * thresholds.DRIFTING_SHARE)
    in_a_row = off.unfold(0, run, run).amin(1).max()
    shares = [
        allowed / moved,
        thresholds.SMOOTHING_MISMATCH / 2 / off.median(),
        _OF_A_THRESHOLD * thresholds.CHANNEL_DRIFT / many.maximum(in_a_row),
        _OF_A_THRESHOLD * thresholds.WEIGHT_SCALE_ERROR / factors.median().abs(),
    ]
    return torch.stack(shares).nan_to_num(1.0).amin().clamp(max=1)
