"""A tensor as runs of rows that fit the CPU's cache, padded with zeros as planned. No torch."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from qconvert.checkpoint.read import Checkpoint
from qconvert.formats.schemes import DTYPE_BYTES

PIECE_BYTES = 1 << 21

# The axis, how many projections are stacked along it, and its size when each has been lengthened.
Along = tuple[int, int, int]


def pieces(
    source: Checkpoint, name: str, along: Along | None, multiple: int = 1
) -> Iterator[np.ndarray]:
    """Bytes, with a row for each index of the first axis. Their count is a `multiple`, but last."""
    spec = source.specs[name]
    if not spec.size:
        return
    height, *rest = spec.shape or (1,)
    shape = *rest, DTYPE_BYTES[spec.dtype]
    width = math.prod(shape)
    read: Callable[[int, int], np.ndarray] = partial(source.read, name)
    if source.is_whole_when_read(name):
        whole = source.read(name)
        read = lambda start, count: whole[start : start + count]  # noqa: E731

    def rows(start: int, stop: int) -> np.ndarray:
        return read(start * width, (stop - start) * width).reshape(-1, width)

    axis, parts, size = along or (0, 1, height)
    step = max(1, PIECE_BYTES // width // multiple) * multiple
    total = height if axis else size
    for start in range(0, total, step):
        stop = min(start + step, total)
        if along is None:
            yield rows(start, stop)
        elif axis:
            yield _widened(rows(start, stop).reshape(-1, *shape), axis, parts, size)
        else:
            piece = np.zeros((stop - start, width), np.uint8)
            real, padded = height // parts, size // parts
            for part in range(parts):
                first, last = max(start, part * padded), min(stop, part * padded + real)
                if first < last:
                    shift = part * (padded - real)
                    piece[first - start : last - start] = rows(first - shift, last - shift)
            yield piece


def _widened(values: np.ndarray, axis: int, parts: int, size: int) -> np.ndarray:
    stacked = values.reshape(math.prod(values.shape[:axis]), parts, -1)
    wide = np.zeros((len(stacked), parts, stacked.shape[2] * size // values.shape[axis]), np.uint8)
    wide[:, :, : stacked.shape[2]] = stacked
    return wide.reshape(len(values), -1)
