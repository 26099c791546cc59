"""Which cases CI has no time for."""

import pytest


def swept(cases, *slow):
    """The cases of a test. Those whose first value is `slow` run only with --sweep."""
    rows = (x if isinstance(x, tuple) else (x,) for x in cases)
    return [pytest.param(*x, marks=[pytest.mark.sweep] * (x[0] in slow)) for x in rows]
