"""How sure a mean over tokens is. Imports no torch."""

import math
from collections.abc import Sequence

_FIRST_T = {1: 12.71, 2: 4.30, 3: 3.18}  # from 4 on, the series in `margin` is within 1%


def standard_error(samples: Sequence[tuple[float, int]]) -> float:
    """Of the mean over all tokens, from each of two or more samples' mean and count of them.

    The tokens of one sample are not independent; samples are.
    """
    tokens, count = sum(n for _, n in samples), len(samples)
    overall = sum(mean * n for mean, n in samples) / tokens
    squares = sum(((mean - overall) * n) ** 2 for mean, n in samples)
    return math.sqrt(count / (count - 1) * squares) / tokens


def mean_and_error(samples: Sequence[tuple[float, int]]) -> tuple[float, float | None]:
    """Over all tokens. One sample gives no error."""
    mean = sum(x * n for x, n in samples) / sum(n for _, n in samples)
    return mean, standard_error(samples) if len(samples) > 1 else None


def margin(error: float | None, samples: int) -> float | None:
    """Half the 95% interval, by Student's t: the error of few samples is itself uncertain."""
    if error is None:
        return None
    freedom = samples - 1
    return error * _FIRST_T.get(freedom, 1.96 + 2.4 / freedom + 3.2 / freedom**2)


def one_sided_margin(error: float, samples: float) -> float:
    """The true mean is at most this far above, at 95% by Student's t. For four samples or more."""
    freedom = samples - 1
    return error * (1.645 + 1.524 / freedom + 1.42 / freedom**2 + 1 / freedom**3)
