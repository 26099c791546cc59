"""Integers packed in int32 words, as in `pack-quantized`, with numpy alone."""

import numpy as np

from qconvert.checkpoint.read import Checkpoint

_WORD_BITS = 32
_PIECE_BYTES = 1 << 17  # each pass over a piece then stays in the CPU's cache
_SHAPE_TYPES = {"I64": np.int64, "I32": np.int32}


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // _WORD_BITS)


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """Each row of int8 `values` as int32 words. The inverse of `unpack`."""
    rows, count = values.shape
    biased = np.zeros((rows, words_for(count, bits) * _WORD_BITS // bits), np.uint8)
    biased[:, :count] = values.view(np.uint8) + np.uint8(1 << bits - 1)
    return (biased[:, 0::2] | biased[:, 1::2] << 4 if bits == 4 else biased).view(np.int32)


def pack_zero_points(values: np.ndarray, bits: int) -> np.ndarray:
    return np.ascontiguousarray(pack(values.T, bits).T)


def unpack(raw: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` values of each row of bytes, as int8.

    The first value is in the lowest bits, and each is stored with half its range added.
    """
    if bits != 4:
        return (raw[:, :count] - np.uint8(1 << bits - 1)).view(np.int8)
    pairs = np.empty(raw.shape, "<u2")
    step = max(1, _PIECE_BYTES // max(1, raw.shape[1]))
    for start in range(0, len(raw), step):
        piece = pairs[start : start + step]
        piece[:] = raw[start : start + step]
        piece |= piece << 4
        piece &= 0x0F0F
        piece.view(np.int8)[:] -= 8
    return np.ascontiguousarray(pairs.view(np.int8)[:, :count])


def unpack_zero_points(raw: np.ndarray, bits: int, rows: int, groups: int) -> np.ndarray:
    """int8 `[rows, groups]`. Unlike codes, zero points are packed down the rows."""
    by_group = np.ascontiguousarray(raw.view(np.uint32).reshape(-1, groups).T)
    return np.ascontiguousarray(unpack(by_group.view(np.uint8), bits, rows).T)


def stated_shape(stored: Checkpoint, module: str) -> tuple[int, ...] | None:
    """What its `weight_shape` holds, if that can be read."""
    spec = stored.specs.get(name := f"{module}.weight_shape")
    if spec is None or spec.shape != (2,) or spec.dtype not in _SHAPE_TYPES:
        return None
    return tuple(stored.read(name).view(_SHAPE_TYPES[spec.dtype]).tolist())


def packed_columns(stored: Checkpoint, module: str, bits: int) -> int:
    """Only `weight_shape` tells how much of a row's last word is padding."""
    words, stated = stored.specs[f"{module}.weight_packed"].shape[-1], stated_shape(stored, module)
    if stated and words_for(stated[1], bits) == words:
        return stated[1]
    return words * _WORD_BITS // bits
