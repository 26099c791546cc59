"""Which cases CI has no time for."""

import pytest


def swept(cases, *slow, values=1):
    """The cases of a test. Those with a `slow` one among their first `values` need --sweep."""
    rows = (x if isinstance(x, tuple) else (x,) for x in cases)

    def is_slow(row):
        return any(value in slow for value in row[:values])

    return [pytest.param(*x, marks=[pytest.mark.sweep] * is_slow(x)) for x in rows]
