"""The change of a weight that best undoes the errors at its output: a ridge regression.

Most of those errors are noise, and a plain fit to a few thousand tokens would add more than it
removes. So two halves of the samples are fitted apart, and each direction of the input keeps only
the share of the fit on which they agree.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.methods.refine.gradient_stats import clipping_weights
from qconvert.methods.refine.matrix import typical_of

_RIDGE = 0.8  # of the median diagonal, as in the solver
_LARGE_ERROR = 4  # times the median token's squared error
# The input's main directions are estimated best, so each has its own share. The rest have one.
_CHANNELS_PER_DIRECTION, _MOST_DIRECTIONS = 8, 512
_ITERATIONS = 3


@dataclass(frozen=True)
class Miss:
    """Some tokens' inputs as the kernel rounds them, and what their outputs lack. In fp32."""

    inputs: Tensor
    errors: Tensor


def weight_change(
    misses: Iterable[Miss], hessian: Tensor, anchors: Tensor | None, importance: Tensor
) -> Tensor:
    """`hessian` is of the same inputs, and `importance` has a number for each row.

    Each miss is that of one sample. Nothing changes where the data cannot tell.
    """
    halves = _correlations(misses, len(importance), hessian)
    metric = hessian.clone() if anchors is None else hessian.addmm(anchors.T, anchors)
    metric.diagonal().add_(_RIDGE * typical_of(hessian.diagonal()))
    main = _main_directions(metric)
    lower, failed = torch.linalg.cholesky_ex(metric)
    del metric
    # In these coordinates the fit is the correlation itself.
    halves = torch.linalg.solve_triangular(lower.T, halves, upper=True, left=False)
    main = torch.linalg.qr(lower.T @ main).Q
    along = halves @ main
    rest = halves.baddbmm_(along, main.T.expand(2, -1, -1), alpha=-1)
    fit = rest.mean(0) * _share(*(x.sum() for x in _agreement(rest, importance)))
    fit.addmm_(along.mean(0) * _share(*_agreement(along, importance)), main.T)
    change = torch.linalg.solve_triangular(lower, fit, upper=False, left=False)
    return torch.where(change.isfinite().all() & (failed == 0), change, 0)


def _correlations(misses: Iterable[Miss], rows: int, like: Tensor) -> Tensor:
    """`[2, rows, columns]`. Huge tokens are clipped as in the Hessian, and so are huge errors."""
    sums, counts = like.new_zeros(2, rows, len(like)), [0, 0]
    for miss in misses:
        sizes, wrong = (torch.linalg.vector_norm(x, dim=1).square() for x in vars(miss).values())
        weights = clipping_weights(sizes) * clipping_weights(wrong, _LARGE_ERROR)
        half = int(counts[1] < counts[0])
        sums[half].addmm_((miss.errors * weights[:, None]).T, miss.inputs)
        counts[half] += len(weights)
    return sums.div_(max(1, sum(counts)) / 2)


def _main_directions(metric: Tensor) -> Tensor:
    count = min(max(1, len(metric) // _CHANNELS_PER_DIRECTION), _MOST_DIRECTIONS)
    start = torch.randn(len(metric), count, generator=torch.Generator().manual_seed(0))
    directions = start.to(metric.device)
    for _ in range(_ITERATIONS):  # which also puts them in order
        directions = torch.linalg.qr(metric @ directions).Q
    return directions


def _agreement(halves: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """For each column: the energy that the halves share, and that of their mean."""
    return importance @ (halves[0] * halves[1]), importance @ halves.mean(0).square_()


def _share(part: Tensor, total: Tensor) -> Tensor:
    return (part / total).nan_to_num(0.0).clamp(0, 1)
