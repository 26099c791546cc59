"""How sure a mean over tokens is. Imports no torch."""

import math
from collections.abc import Sequence


def standard_error(samples: Sequence[tuple[float, int]]) -> float:
    """Of the mean over all tokens, from each of two or more samples' mean and count of them.

    The tokens of one sample are not independent; samples are.
    """
    tokens, count = sum(n for _, n in samples), len(samples)
    overall = sum(mean * n for mean, n in samples) / tokens
    squares = sum(((mean - overall) * n) ** 2 for mean, n in samples)
    return math.sqrt(count / (count - 1) * squares) / tokens
