"""One fused matrix, from its Hessian and sensitivities to the tensors that are stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight, decode
from qconvert.methods.refine.solver import STEP, ColumnMetric, RowMetric, factorize, solve

# Of the median diagonal. A tenth of this gains little on text like the calibration's, and on other
# text loses more than it would to round each weight alone.
_DAMPING = 0.8
# Channels that were not smoothed for their own rounding still differ widely in size, so there a
# part of the damping follows each one's own.
_UNEVEN_DAMPING, _OWN_DAMPING = 0.4, 0.3
_LEAST_TYPICAL = 1e-3  # of the mean diagonal: most channels may be dead
_LARGEST_GAIN = 1.03


def column_metric(
    hessian: Tensor, anchors: Tensor | None, width: int, scheme: Scheme
) -> ColumnMetric | None:
    """Overwrites `hessian`. `width` is the padded one."""
    diagonal = hessian.diagonal()
    typical = diagonal.median().maximum(_LEAST_TYPICAL * diagonal.mean())
    if not 0 < typical < torch.inf:
        return None
    damping = _DAMPING
    if scheme.is_integer_weight_only:
        damping = _UNEVEN_DAMPING
        diagonal *= 1 + _OWN_DAMPING
    if anchors is not None:
        hessian.addmm_(anchors.T, anchors)
    hessian /= typical
    group = scheme.searched_group
    if missing := width + -width % (group or STEP) - len(hessian):
        hessian = pad(hessian, (0, missing, 0, missing))
    hessian.diagonal().add_(damping)
    return factorize(hessian, group)


def plain_metric(width: int, scheme: Scheme, device: torch.device) -> ColumnMetric:
    """Under which each weight is rounded alone, though scales are still searched."""
    group = scheme.searched_group or STEP
    metric = factorize(torch.eye(width + -width % group, device=device), group)
    assert metric is not None
    return metric


def round_matrix(
    scheme: Scheme, weight: Tensor, columns: ColumnMetric, rows: RowMetric | None
) -> QuantizedWeight:
    """`weight` is fp32. `columns` is as wide as it is, rounded up to whole groups."""
    width, order = weight.shape[1], columns.order
    whole = pad(weight, (0, len(order) - width)) if width < len(order) else weight
    grid = scheme.format.grid(whole, columns.cost.flatten()[order.argsort()], scheme.weights)
    codes, chosen = solve(whole, grid, columns, rows)
    return grid.store(codes[:, :width].contiguous(), chosen)


def round_parts(
    scheme: Scheme,
    weight: Tensor,
    heights: Sequence[int],
    columns: ColumnMetric,
    rows: RowMetric | None,
) -> Iterator[QuantizedWeight]:
    """`weight` stacks the parts. They share a global scale, but never a block.

    With a scale for each tensor, floats share that too, or a server would round them again.
    """
    are_apart = scheme.format.block_rows > 1 or (scheme.per_tensor and scheme.weights.type == "int")
    whole = None if are_apart else round_matrix(scheme, weight, columns, rows)
    for start, stop in pairwise(accumulate(heights, initial=0)):
        if whole:
            yield whole.rows(start, stop)
        else:
            metric = rows and RowMetric(rows.diagonal[start:stop], rows.factor[start:stop])
            yield round_matrix(scheme, weight[start:stop], columns, metric)


def unshrunk(
    parts: Sequence[QuantizedWeight], weight: Tensor, tokens: Tensor, importance: Tensor | None
) -> list[QuantizedWeight]:
    """NVFP4's rounding shrinks every output by about 0.7%, which adds up over the blocks.

    The global scale puts that right.
    """
    first = parts[0]
    assert first.global_scale is not None
    tokens = rounded = pad(tokens, (0, weight.shape[1] - tokens.shape[1]))
    if (divisor := first.input_global_scale) is not None:
        rounded = first.format.round_input(tokens, divisor)
    expected = tokens @ weight.T
    found = torch.cat([rounded @ decode(part).T for part in parts], 1)
    weighted = expected if importance is None else expected * importance
    gain = ((weighted * expected).sum() / (weighted * found).sum()).nan_to_num(1.0)
    scale = first.global_scale / gain.clamp(1, _LARGEST_GAIN)
    return [replace(part, global_scale=scale) for part in parts]
