"""compressed-tensors' `pack-quantized` words, read with numpy alone."""

import numpy as np


def unpack(raw: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` values of each row of bytes, as int8.

    The first value is in the lowest bits, and each is stored with half its range added.
    """
    values = raw
    if bits == 4:
        values = np.stack([raw & 0xF, raw >> 4], axis=-1).reshape(len(raw), -1)
    return (values[:, :count] - np.uint8(1 << bits - 1)).view(np.int8)


def unpack_zero_points(raw: np.ndarray, bits: int, rows: int, groups: int) -> np.ndarray:
    """int8 `[rows, groups]`. Unlike codes, zero points are packed down the rows."""
    by_group = np.ascontiguousarray(raw.view(np.uint32).reshape(-1, groups).T)
    return np.ascontiguousarray(unpack(by_group.view(np.uint8), bits, rows).T)
