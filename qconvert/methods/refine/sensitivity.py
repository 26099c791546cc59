"""What the solver takes from the backward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.methods.refine.folds import Folds
from qconvert.methods.refine.gradient_stats import GradientStats, squares
from qconvert.models.layout import Linear
from qconvert.planning.method import sensitivity_rank

# Each row keeps this much of its own importance beside the shared directions, which are
# estimated from few tokens of one kind of text.
_ROW_DAMPING = 1.5
_LEAST_ROW = 0.02  # of the mean row's importance
_HUGE = 16  # times the median token's squared size
_MOST_ANCHORS = 32


class Sensitivity(NamedTuple):
    """`diagonal` and `factor` are a `RowMetric`'s, for one linear's rows.

    `anchors` are the huge tokens of its input, such as the first, which the Hessian clips. Each is
    scaled by how much it really matters.
    """

    diagonal: Tensor
    factor: Tensor
    anchors: Tensor


def sensitivities(by_matrix: dict[str, GradientStats], folds: Folds) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for stats in by_matrix.values():
        anchors = _anchors(stats)
        if columns := folds.columns(stats.linears[0].name):
            anchors = columns.apply(anchors, 1, -1)
        parts = (x.split(stats.heights) for x in _row_metric(stats))
        for linear, diagonal, factor in zip(stats.linears, *parts, strict=True):
            if rows := folds.rows(linear.name, linear.rows):
                diagonal, factor = rows.apply(diagonal, 0, -2), rows.apply(factor, 0, -1)
            found = Sensitivity(diagonal, factor.bfloat16(), anchors)
            tensors |= {f"{linear.name}.{key}": x for key, x in found._asdict().items()}
    return tensors


def read_sensitivities(tensors: dict[str, Tensor], linears: list[Linear]) -> list[Sensitivity]:
    known = (x.name for x in linears if f"{x.name}.factor" in tensors)
    return [Sensitivity(*(tensors[f"{x}.{key}"] for key in Sensitivity._fields)) for x in known]


def _anchors(stats: GradientStats) -> Tensor:
    sizes = squares(stats.inputs).sum(1)
    excess = torch.where(sizes > _HUGE * sizes.median(), sizes * stats.tokens, 0)
    chosen = excess.topk(min(_MOST_ANCHORS, int(excess.count_nonzero()))).indices
    return stats.inputs[chosen] * stats.tokens[chosen, None].sqrt()


def _row_metric(stats: GradientStats) -> tuple[Tensor, Tensor]:
    """The gradients' main directions, by a randomized subspace iteration."""
    # Halfway to tokens of one size: a few tokens hold most of the gradient.
    gradients = stats.gradients * stats.tokens.clamp(min=1e-20)[:, None] ** -0.25
    size = gradients.square().sum(0)
    size = size + _LEAST_ROW * size.mean()
    gradients /= size.sqrt()
    rank = sensitivity_rank(stats.linears[0].stack.hidden, *gradients.shape)
    start = torch.randn(len(gradients), rank, generator=torch.Generator().manual_seed(0))
    directions = torch.linalg.qr(gradients.T @ start.to(gradients.device)).Q
    among_tokens = torch.linalg.qr(gradients @ directions).Q
    factor = gradients.T @ among_tokens
    own = (1 - factor.square().sum(1)).clamp(min=0) + _ROW_DAMPING
    size /= size.mean()
    return own * size, factor * size.sqrt()[:, None]
