"""Keeps each fitted layer close to the original's by itself, as adapters and `verify` need it."""

import torch
from torch import Tensor

from qconvert import thresholds

_OF_A_THRESHOLD = 0.7  # the solver's rounding takes the rest


def allowed_share(
    change: Tensor, weight: Tensor, nearest: Tensor, inputs: Tensor, rounded: Tensor
) -> Tensor:
    """How much of `change` may be made.

    `nearest` is the weight, and `rounded` are the original's `inputs`, both rounded to nearest.
    """
    share = _by_columns(change, weight).clamp(max=1)
    return share * _by_outputs(change * share, weight, nearest, inputs, rounded).clamp(max=1)


def _by_outputs(
    change: Tensor, weight: Tensor, nearest: Tensor, inputs: Tensor, rounded: Tensor
) -> Tensor:
    """The median token's output may move no further than nearest rounding moves it.

    Otherwise a layer in 8 bits would be bent far to make up for those in 4. Where rounding loses
    most in the inputs, only a change that wins much of that back may go so far.
    """
    expected, moved = inputs @ weight.T, _size(inputs @ change.T)
    served = rounded @ nearest.T - expected
    share = (_size(served) / moved).nan_to_num(1.0).clamp(max=1)
    wins = _size(served + share * (rounded @ change.T)) < _OF_A_THRESHOLD * _size(served)
    of_weights = _size(inputs @ nearest.T - expected) * thresholds.MATRIX_OUTPUT_RATIO
    return share.where(wins, share.minimum((_OF_A_THRESHOLD * of_weights / moved).nan_to_num(1.0)))


def _size(outputs: Tensor) -> Tensor:
    return outputs.norm(dim=1).median()


def _by_columns(change: Tensor, weight: Tensor) -> Tensor:
    """Many rescaled columns would look like smoothing that nothing undoes."""
    factors = ((change * weight).sum(0) / weight.square().sum(0)).nan_to_num(0, 0, 0)
    off, run = (factors - factors.median()).abs(), min(thresholds.LEAST_CHANNELS, len(factors))
    many = off.quantile(1 - _OF_A_THRESHOLD * thresholds.DRIFTING_SHARE)
    in_a_row = off.unfold(0, run, run).amin(1).max()
    shares = [
        thresholds.SMOOTHING_MISMATCH / 2 / off.median(),
        _OF_A_THRESHOLD * thresholds.CHANNEL_DRIFT / many.maximum(in_a_row),
        _OF_A_THRESHOLD * thresholds.WEIGHT_SCALE_ERROR / factors.median().abs(),
    ]
    return torch.stack(shares).amin()
