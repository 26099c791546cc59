"""What an fp8 cache costs each pair of channels, for every angle and factor that it could be given.

e4m3 errs in proportion to a value, so evening out the channels gains nothing. But it errs half as
much at the top of a binade as at the bottom, and only the errors along the gradient count. Many
heads keep one large, nearly constant vector in a slow RoPE pair, so it matters where that points.

A quarter turn, or a factor of 2, changes no error. So the tokens go into a histogram that wraps
around in angle and in log size, and one cross-correlation gives the cost of every shift.
"""

import math
from functools import cache

import torch
from torch import Tensor

ANGLES, SIZES = 48, 32  # steps in a quarter turn, and in a binade

_ELEMENTS_AT_ONCE = 1 << 23
_FIXED_POINT = 2.0**50  # sums of integers do not depend on a GPU's order of adding
_POINTS_IN_A_STEP = 4


def noise_table(
    values: Tensor, gradients: Tensor, pairs: Tensor, kv_heads: int, evening: float
) -> Tensor:
    """The sum of squared errors times squared gradients, as `[kv_heads * pairs, ANGLES, SIZES]`.

    `values` and `gradients` are `[heads, tokens, head size]`, and `pairs` is `[2, pairs]`.
    Each token's weight is lowered by the power `evening` of its cost, or a few would decide all.
    """
    sides = [x.unflatten(0, (kv_heads, -1)) for x in (values, gradients)]
    step = max(1, _ELEMENTS_AT_ONCE // sides[0][0].numel())
    pairs, tables = pairs.to(values.device), []
    for some, theirs in zip(*(x.split(step) for x in sides), strict=True):
        spectra = torch.fft.rfft2(_histogram(some, theirs, pairs, evening))
        tables.append(torch.fft.irfft2((spectra.conj() * _kernel_spectra()).sum(0)))
    return torch.cat(tables)


def _histogram(values: Tensor, gradients: Tensor, pairs: Tensor, evening: float) -> Tensor:
    """Three weights in each bin: they give the gradient's size, and its angle to the value."""
    (x, y), (of_x, of_y) = ([t[..., at].float() for at in pairs] for t in (values, gradients))
    along, across = of_x * x + of_y * y, of_y * x - of_x * y
    weights = torch.stack([along**2 + across**2, along**2 - across**2, 2 * along * across])
    costs = weights.nan_to_num_(0, 0, 0)[0].sum(-1, keepdim=True).double()
    kept = (costs + 1e-60) ** -evening
    kept *= costs.sum(2, keepdim=True) / ((costs * kept).sum(2, keepdim=True) + 1e-60)
    unit = (costs.sum((1, 2), keepdim=True) + 1e-60) / _FIXED_POINT
    counts = (weights * (kept / unit)).long()

    angle = (torch.atan2(y, x) * (2 * ANGLES / math.pi)).nan_to_num_().floor_().long() % ANGLES
    size = (torch.hypot(x, y).log2_() * SIZES).nan_to_num_(0, 0, 0).floor_().long() % SIZES
    heads, count = len(x), x.shape[-1]
    pair = torch.arange(heads * count, device=x.device).view(heads, 1, 1, count)
    bins = (pair * ANGLES + angle) * SIZES + size
    sums = counts.new_zeros(3, heads * count * ANGLES * SIZES)
    sums.index_add_(1, bins.flatten(), counts.flatten(1))
    return (sums.view(3, heads, -1) * unit.view(-1, 1)).float().view(3, -1, ANGLES, SIZES).cpu()


@cache
def _kernel_spectra() -> Tensor:
    """What each of the three weights costs in each bin."""

    def within(steps: int) -> Tensor:
        return (torch.arange(steps * _POINTS_IN_A_STEP) + 0.5) / (steps * _POINTS_IN_A_STEP)

    angle, size = within(ANGLES)[:, None] * math.pi / 2, within(SIZES).exp2()
    # e4m3 has eight codes in a binade, and an even error's variance is a twelfth of a step's square
    first, second = (
        ((size * part).log2().floor().exp2() / 8 / size) ** 2 / 12
        for part in (angle.cos(), angle.sin())
    )
    apart = first - second
    kernels = torch.stack([first + second, apart * (2 * angle).cos(), -apart * (2 * angle).sin()])
    return torch.fft.rfft2(torch.nn.functional.avg_pool2d(kernels / 2, _POINTS_IN_A_STEP))[:, None]
