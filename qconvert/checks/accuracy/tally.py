"""Two models' right and wrong rows, as the figures of a report's `task`. Imports no torch."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

from qconvert.thresholds import ACCURACY_CONFIDENCE, TELLING_DROP

_Z = NormalDist().inv_cdf((1 + ACCURACY_CONFIDENCE) / 2)
_HALVINGS = 50
_MOST_ROWS = 10**6


def marks(right: Sequence[bool]) -> str:
    """A character for each row, since a list of 14,000 would drown the rest of the JSON."""
    return "".join("01"[x] for x in right)


def tally(right: str, reference_right: str | None) -> dict[str, Any]:
    """From the `marks` of the same rows. The second may be another candidate's `right`.

    `difference` is the first's accuracy less the second's, and `interval` is around that.
    """
    rows = len(right)
    found: dict[str, Any] = {"accuracy": right.count("1") / rows if rows else None, "rows": rows}
    found |= dict.fromkeys(("reference_accuracy", "lost", "gained", "difference", "interval"))
    found |= dict.fromkeys(("too_few_rows", "rows_needed"))
    if rows and reference_right is not None:
        pairs = list(zip(right, reference_right, strict=True))
        lost, gained = pairs.count(("0", "1")), pairs.count(("1", "0"))
        low, high = paired_interval(lost, gained, rows)
        is_open, each_way = low < -TELLING_DROP and high >= 0, (lost + gained) / 2
        needed = rows_to_rule_out(TELLING_DROP, each_way, each_way, rows) if is_open else None
        found |= {
            "reference_accuracy": reference_right.count("1") / rows,
            "lost": lost,
            "gained": gained,
            "difference": (gained - lost) / rows,
            "interval": [low, high],
            "too_few_rows": is_open,
            "rows_needed": needed,
        }
    return found | {"right": right, "reference_right": reference_right}


def paired_interval(lost: float, gained: float, rows: float) -> tuple[float, float]:
    """Tango's score interval (1998) for the difference of two accuracies on the same rows.

    Unlike mean ± 2 standard errors, it holds for few rows, and has a width when no row changed.
    """
    return -_upper_end(gained, lost, rows), _upper_end(lost, gained, rows)


def rows_to_rule_out(drop: float, lost: float, gained: float, rows: int) -> int | None:
    """With how many rows, lost and gained at these rates, the interval would exclude that fall.

    It is a round number above `rows`, or None if no set of a practical size would do.
    """
    needed = rows
    while needed < _MOST_ROWS:
        step = 10 ** max(1, len(str(needed)) - 2)
        needed = (needed // step + 1) * step
        if _upper_end(gained * needed / rows, lost * needed / rows, needed) <= drop:
            return needed
    return None


def _upper_end(lost: float, gained: float, rows: float) -> float:
    inside, outside = (gained - lost) / rows, 1.0
    for _ in range(_HALVINGS):
        tried = (inside + outside) / 2
        # The likeliest share of lost rows, if `tried` were the true difference.
        linear = (2 * rows - gained + lost) * tried - gained - lost
        root = math.sqrt(max(linear**2 + 8 * rows * lost * tried * (1 - tried), 0))
        variance = rows * ((root - linear) / (2 * rows) + tried * (1 - tried))
        if (gained - lost - rows * tried) ** 2 <= _Z**2 * variance:
            inside = tried
        else:
            outside = tried
    return inside
