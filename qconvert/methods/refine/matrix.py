"""A batch of fused matrices, from their Hessians and sensitivities to the tensors that are stored.

A tensor's first axis is the batch. A `QuantizedWeight` has the matrices' rows one below the other,
and a global scale for each matrix.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight, decode
from qconvert.kernels.solver_step import STEP
from qconvert.methods.refine.solver import ColumnMetric, RowMetric, factorize, solve

# Of the median diagonal. A tenth of this gains little on text like the calibration's, and on other
# text loses more than it would to round each weight alone.
_DAMPING = 0.8
# Channels that were not smoothed for their own rounding still differ widely in size, so there a
# part of the damping follows each one's own.
_UNEVEN_DAMPING, _OWN_DAMPING = 0.4, 0.3
_LEAST_TYPICAL = 1e-3  # of the mean diagonal: most channels may be dead
_LARGEST_GAIN = 1.03


def typical_of(diagonal: Tensor) -> Tensor:
    """The unit of a Hessian's damping, from its diagonal along the last axis."""
    return diagonal.median(-1).values.maximum(_LEAST_TYPICAL * diagonal.mean(-1))


def column_metric(
    hessian: Tensor, anchors: Tensor | None, width: int, scheme: Scheme
) -> ColumnMetric:
    """Overwrites `hessian`. `width` is the padded one."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    typical = typical_of(diagonal)
    damping = _DAMPING
    if scheme.is_integer_weight_only:
        damping = _UNEVEN_DAMPING
        diagonal *= 1 + _OWN_DAMPING
    if anchors is not None:
        hessian.baddbmm_(anchors.mT, anchors)
    hessian /= typical[:, None, None]  # one of zeros turns into NaN, and so counts as singular
    group = scheme.searched_group
    if missing := width + -width % (group or STEP) - hessian.shape[1]:
        hessian = pad(hessian, (0, missing, 0, missing))
    hessian.diagonal(dim1=1, dim2=2).add_(damping)
    return factorize(hessian, group)


def can_stack(scheme: Scheme, heights: Sequence[int]) -> bool:
    """No block of scales may span two matrices."""
    return not any(height % scheme.format.block_rows for height in heights)


def round_matrices(
    scheme: Scheme, weight: Tensor, columns: ColumnMetric, rows: RowMetric | None
) -> QuantizedWeight:
    """`weight` is fp32. `columns` is as wide as it is, rounded up to whole groups."""
    width, order = weight.shape[2], columns.order
    whole = pad(weight, (0, order.shape[1] - width)) if width < order.shape[1] else weight
    cost = columns.cost.transpose(0, 1).flatten(1).gather(1, order.argsort(1))
    grid = scheme.format.grid(whole, cost, scheme.weights)
    codes, chosen = solve(whole, grid, columns, rows)
    return grid.store(codes[:, :width].contiguous(), chosen)


def round_parts(
    scheme: Scheme,
    weight: Tensor,
    heights: Sequence[int],
    columns: ColumnMetric,
    rows: RowMetric | None,
) -> list[QuantizedWeight]:
    """Each matrix of `weight` joins the parts. They share a global scale, but never a block.

    With a scale for each tensor, floats share that too, or a server would round them again.
    """
    spans = [slice(*span) for span in pairwise(accumulate(heights, initial=0))]
    if scheme.format.block_rows > 1 or (scheme.per_tensor and scheme.weights.type == "int"):
        metrics = (rows and RowMetric(rows.diagonal[:, x], rows.factor[:, x]) for x in spans)
        pairs = zip(spans, metrics, strict=True)
        return [round_matrices(scheme, weight[:, x], columns, own) for x, own in pairs]
    whole = round_matrices(scheme, weight, columns, rows)
    return [_rows_of_each(whole, len(weight), span) for span in spans]


def _rows_of_each(whole: QuantizedWeight, batch: int, span: slice) -> QuantizedWeight:
    def cut(x: Tensor) -> Tensor:
        return x.unflatten(0, (batch, -1))[:, span].flatten(0, 1)

    zero_point = None if whole.zero_point is None else cut(whole.zero_point)
    return replace(whole, codes=cut(whole.codes), scale=cut(whole.scale), zero_point=zero_point)


def unshrunk(
    parts: Sequence[QuantizedWeight],
    weight: Tensor,
    tokens: Tensor,
    input_divisors: Tensor | None,
    importance: Tensor | None,
) -> list[QuantizedWeight]:
    """NVFP4's rounding shrinks every output by about 0.7%, which adds up over the blocks.

    The global scale puts that right.
    """
    divisors, (batch, _, width) = parts[0].global_scale, weight.shape
    assert divisors is not None
    tokens = rounded = pad(tokens, (0, width - tokens.shape[2]))
    if input_divisors is not None:
        by_token = input_divisors[:, None].expand(-1, tokens.shape[1]).reshape(-1, 1)
        rounded = parts[0].format.round_input(tokens.flatten(0, 1), by_token).view_as(tokens)
    expected = tokens @ weight.mT
    undivided = (decode(replace(x, global_scale=divisors.new_ones(1))) for x in parts)
    found = torch.cat([rounded @ x.view(batch, -1, width).mT for x in undivided], 2)
    weighted = expected if importance is None else expected * importance[:, None]
    gain = (weighted * expected).sum((1, 2)) / (weighted * found).sum((1, 2)) * divisors
    scales = divisors / gain.nan_to_num(1.0).clamp(1, _LARGEST_GAIN)
    return [replace(part, global_scale=scales) for part in parts]
