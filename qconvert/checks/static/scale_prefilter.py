"""Passes over the scales that are plainly sound at the speed of reading them, without decoding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from qconvert.checkpoint.read import Checkpoint

_BATCH_BYTES = 1 << 22
# Positive floats are ordered as their bits are. These are the bits of 2^-18 and 2^18, between
# which no rule of `scales` objects, or of the type's own finite limits where those are nearer.
_ORDINARY = {
    "F32": (np.uint32, 109 << 23, 145 << 23),
    "BF16": (np.uint16, 109 << 7, 145 << 7),
    "F16": (np.uint16, 0x0040, 0x7BFF),
    "F8_E4M3": (np.uint8, 0x01, 0x7E),
}


def unusual(checkpoint: Checkpoint, names: Sequence[str]) -> list[str]:
    """Those of these tensors, none of them empty, that deserve a closer look."""
    ordinary: set[str] = set()
    for dtype, batch in _batches(checkpoint, names):
        word, least, most = _ORDINARY[dtype]
        parts = [checkpoint.read(name) for name in batch]
        bits = np.concatenate(parts).view(word)
        starts = np.cumsum([0, *map(len, parts[:-1])]) // bits.itemsize
        lows, highs = np.minimum.reduceat(bits, starts), np.maximum.reduceat(bits, starts)
        ordinary.update(batch[at] for at in np.flatnonzero((lows >= least) & (highs <= most)))
    return [name for name in names if name not in ordinary]


def _batches(checkpoint: Checkpoint, names: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    waiting, sizes = defaultdict[str, list[str]](list), defaultdict[str, int](int)
    for name in names:
        spec = checkpoint.specs[name]
        if spec.dtype in _ORDINARY:
            waiting[spec.dtype].append(name)
            sizes[spec.dtype] += spec.nbytes
            if sizes[spec.dtype] >= _BATCH_BYTES:
                sizes[spec.dtype] = 0
                yield spec.dtype, waiting.pop(spec.dtype)
    yield from waiting.items()
