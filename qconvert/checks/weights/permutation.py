"""Which of the reference's channels each of an MLP's is: a method may have reordered them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qconvert import thresholds

Rows = Callable[[int, int], Tensor]

_COLUMNS = 128
_ROWS_AT_ONCE = 1024
_FIRST_ROWS = 128


def find_order(sides: Sequence[tuple[Rows, Rows]], width: int) -> Tensor | None:
    """None if they are in place, or cannot be told. `sides` are gate's and up's, ours first.

    Rows are told by their signs, which no smoothing changes.
    """

    def signs(side: int, count: int) -> Tensor:
        spans = [(at, min(at + _ROWS_AT_ONCE, count)) for at in range(0, count, _ROWS_AT_ONCE)]
        parts = [torch.cat([x[side](*span)[:, :_COLUMNS].sign() for span in spans]) for x in sides]
        return torch.cat(parts, 1)

    first = min(width, _FIRST_ROWS)
    if (signs(0, first) * signs(1, first)).mean(1).median() > thresholds.SIGN_AGREEMENT:
        return None
    ours, theirs = signs(0, width), signs(1, width)
    best = [(piece @ ours.T).max(1) for piece in theirs.split(_ROWS_AT_ONCE)]
    scores, places = (torch.cat(values).cpu() for values in zip(*best, strict=True))
    if (scores > thresholds.SIGN_AGREEMENT * ours.shape[1]).float().mean() < thresholds.MOST_ROWS:
        return None
    order, left = [-1] * width, []
    for channel in scores.argsort(descending=True).tolist():
        if order[place := int(places[channel])] < 0:
            order[place] = channel
        else:
            left.append(channel)
    return torch.tensor([left.pop() if channel < 0 else channel for channel in order])
