"""Tries a request again after a transient fault, and says that it waits."""

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from time import sleep
from typing import TypeVar

from qconvert.progress import say

T = TypeVar("T")

_LONGEST_BACKOFF = 8.0
# As the Hub writes it: no requests remain, and the window ends in `t` seconds.
_SPENT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")


class TransientError(Exception):
    """A retry may succeed. Its text is fit to show; `asked` is the wait that the server named."""

    def __init__(self, message: str, status: int | None = None, asked: float | None = None) -> None:
        super().__init__(message)
        self.status, self.asked = status, asked


@dataclass(frozen=True)
class RetryPolicy:
    """In seconds. `all_waits` bounds their sum, and no try starts after `deadline`."""

    tries: int
    first_wait: float
    all_waits: float
    deadline: float = math.inf


def retry(attempt: Callable[[], T], policy: RetryPolicy, service: str) -> T:
    """Raises the last fault once the tries are used up, or the next wait would be too long."""
    from tenacity import (
        RetryCallState,
        Retrying,
        retry_if_exception_type,
        wait_exponential,
        wait_random,
    )

    first = policy.first_wait
    backoff = wait_exponential(first, _LONGEST_BACKOFF) + wait_random(0, first / 4)

    def fault(state: RetryCallState) -> TransientError:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, TransientError)
        return error

    def is_over(state: RetryCallState) -> bool:
        return (
            state.attempt_number >= policy.tries
            or state.idle_for + state.upcoming_sleep > policy.all_waits
            or (state.seconds_since_start or 0) + state.upcoming_sleep > policy.deadline
        )

    def announce(state: RetryCallState) -> None:
        which = f"try {state.attempt_number + 1} of {policy.tries}"
        say(f"{service}: {fault(state)}; waiting {state.upcoming_sleep:.1f} s to retry ({which})")

    return Retrying(
        retry=retry_if_exception_type(TransientError),
        wait=lambda state: max(backoff(state), fault(state).asked or 0),
        stop=is_over,
        before_sleep=announce,
        sleep=sleep,
        reraise=True,
    )(attempt)


def is_transient(status: int) -> bool:
    """501, 505 and 507 say what the server cannot do, and so will not change."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505, 507))


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The longest that any header asks for. `headers` must take names in lower case."""
    waits = [float(x) + 1 for x in _SPENT.findall(headers.get("ratelimit", ""))]  # `t` is rounded
    with suppress(ValueError):
        waits.append(float(headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        waits.append(float(headers.get("retry-after", "")))
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        waits.append(date.timestamp() - time.time())
    return max((x for x in waits if 0 <= x < math.inf), default=None)
