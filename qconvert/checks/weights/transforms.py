"""What a method may do to weights and keep their function: smooth, reorder or rotate channels."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from qconvert import thresholds
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.tensors import read_rows, read_tensor
from qconvert.models.layout import Layout, Linear

Rows = Callable[[int, int], Tensor]

_COLUMNS = 128
_ROWS_AT_ONCE = 1024
_FIRST_ROWS = 128
_ROWS_PER_CHANNEL = 3


def imbalance_between(
    checkpoint: Checkpoint, layout: Layout, reference: Checkpoint
) -> Callable[[Linear, Tensor], float]:
    """Smoothing scales a weight's columns, and the norm before it by the inverse.

    The function takes a linear's column factors, and gives the median channel's mismatch.
    """
    originals = layout.naming.by_neutral(
        x for x, spec in reference.specs.items() if not spec.shape[1:]
    )

    @lru_cache(4)
    def factors(norm: str | None) -> list[Tensor]:
        original = originals.get(layout.naming.neutral(f"{norm}.weight"))
        if norm is None or original is None:
            return []
        ours = read_tensor(checkpoint, f"{norm}.weight").float()
        theirs = read_tensor(reference, original).float()
        return [ours / theirs, (1 + ours) / (1 + theirs)]  # Gemma's norms are stored less 1

    def imbalance(linear: Linear, columns: Tensor) -> float:
        reads_a_norm = linear.role.split == "rows" and linear.role.width != "other"
        if linear.stack.is_tower or not reads_a_norm or linear.rows < thresholds.SMOOTHING_ROWS:
            return 0.0
        choices = factors(layout.norm_before(linear))
        return mismatch(columns, choices)

    return imbalance


def mismatch(columns: Tensor, choices: Iterable[Tensor]) -> float:
    """The part of these factors that the best of the `choices` does not undo, at the median."""
    products = (columns * x for x in choices if x.shape == columns.shape)
    spreads = [(x / x.nanmedian() - 1).abs().nanmedian().nan_to_num().item() for x in products]
    return min(spreads, default=0.0)


def _signs(sides: Sequence[tuple[Rows, Rows]], side: int, count: int) -> Tensor:
    spans = [(at, min(at + _ROWS_AT_ONCE, count)) for at in range(0, count, _ROWS_AT_ONCE)]
    parts = [torch.cat([x[side](*span)[:, :_COLUMNS].sign() for span in spans]) for x in sides]
    return torch.cat(parts, 1)


def is_in_place(sides: Sequence[tuple[Rows, Rows]], width: int) -> bool:
    ours, theirs = (_signs(sides, side, min(width, _FIRST_ROWS)) for side in (0, 1))
    return bool((ours * theirs).mean(1).median() > thresholds.SIGN_AGREEMENT)


def find_order(sides: Sequence[tuple[Rows, Rows]], width: int, padded: int = 0) -> Tensor | None:
    """Which of the reference's channels each of an MLP's is. None if in place, or past telling.

    `sides` are gate's and up's, ours first. Rows are told by their signs, which smoothing keeps.
    Ours may be `padded` to more. Unless the added channels are all last, they are in the order too.
    """
    if is_in_place(sides, width):
        return None
    ours, theirs = _signs(sides, 0, max(width, padded)), _signs(sides, 1, width)
    best = [(piece @ ours.T).max(1) for piece in theirs.split(_ROWS_AT_ONCE)]
    scores, places = (torch.cat(values).cpu() for values in zip(*best, strict=True))
    if (scores > thresholds.SIGN_AGREEMENT * ours.shape[1]).float().mean() < thresholds.MOST_ROWS:
        return None
    order, left = [-1] * len(ours), []
    for channel in scores.argsort(descending=True).tolist():
        if order[place := int(places[channel])] < 0:
            order[place] = channel
        else:
            left.append(channel)
    # One whose twin took its place has the likeliest of those that are free.
    found = torch.tensor(order)
    free = (found < 0).nonzero().flatten()
    likeness = (theirs[left] @ ours[free.to(ours.device)].T).cpu()
    for channel, own in zip(left, likeness, strict=True):
        found[free[own.where(found[free] < 0, -torch.inf).argmax()]] = channel
    found[found < 0] = torch.arange(width, len(ours))
    return found[:width] if found[:width].max() < width else found


def in_order(x: Tensor, order: Tensor) -> Tensor:
    """Along the last axis, with zeros for the channels that the reference lacks."""
    return torch.nn.functional.pad(x, (0, len(order) - x.shape[-1]))[..., order.to(x.device)]


def find_rotation(
    checkpoint: Checkpoint, name: str, reference: Checkpoint, reference_name: str
) -> Tensor | None:
    """R such that the checkpoint's embeddings are the reference's times R, unless that is 1.

    SpinQuant and QuaRot fold such a matrix into the weights. Once it is known, a block can be fed
    the reference's input, and be judged like any other. llm-compressor first takes each row's mean
    off, which leaves the sign of one direction open: `with_mean_turned` gives the other answer.
    """
    count, hidden = checkpoint.specs[name].shape
    rows = torch.linspace(0, count - 1, min(count, _ROWS_PER_CHANNEL * hidden)).long()
    ours = read_rows(checkpoint, name, rows).float()
    theirs = read_rows(reference, reference_name, rows).float()
    if _is_near(ours, theirs, thresholds.CAST_ERROR):
        return None
    if _is_near(ours, centered(theirs), thresholds.CAST_ERROR):  # and only the heads are rotated
        return torch.eye(hidden)
    lengths = ours.norm(dim=1)
    source = min(theirs, centered(theirs), key=lambda x: (x.norm(dim=1) - lengths).norm().item())
    if _is_near(ours, theirs) or not _is_near(lengths, source.norm(dim=1)):
        return None
    left, _, right = torch.linalg.svd(source.T @ ours)
    rotation = left @ right
    return rotation if _is_near(source @ rotation, ours) else None


def centered(rows: Tensor) -> Tensor:
    return rows - rows.mean(1, keepdim=True)


def with_mean_turned(rotation: Tensor) -> Tensor:
    """It does the same to rows whose mean is 0."""
    return rotation - 2 * rotation.mean(0, keepdim=True)


def _is_near(found: Tensor, expected: Tensor, error: float = thresholds.ROTATION_ERROR) -> bool:
    return bool((found - expected).norm() <= error * expected.norm())
