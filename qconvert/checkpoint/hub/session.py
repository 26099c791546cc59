"""Gives each request that huggingface_hub makes for us a time limit, and retries it.

The library retries some requests and not others, waits for as long as a header says, and sets no
time limit on a listing or a commit. So we retry below it, in its HTTP session, and give up with an
exception that it does not know: its own retries then never multiply ours. It still resumes a
download that was cut, and retries the transfers of large files.
"""

import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from huggingface_hub import constants, get_session

from qconvert.checkpoint.hub.errors import Reason, causes, failure, quoted, reason_for, said_in
from qconvert.errors import QconvertError
from qconvert.retries import RetryPolicy, TransientError, asked_wait, is_transient, retry

# The waits are the library's, and may add up to two of the Hub's five-minute windows.
RETRIES = RetryPolicy(tries=6, first_wait=1, all_waits=610)
# For when the cache can answer instead.
FEW_RETRIES = RetryPolicy(tries=3, first_wait=0.5, all_waits=5, deadline=5)

_READ_SECONDS, _WRITE_SECONDS = 30, 120
# By name, since huggingface_hub 1 uses httpx, and 2 uses httpx2.
_NETWORK_ERRORS = {"TimeoutException", "NetworkError", "RemoteProtocolError", "DecodingError"}
# Not telemetry or the data set viewer, which the libraries can do without.
_NEEDED = re.compile(r"/api/(models|datasets|repos|validate-yaml|resolve-cache)\b|/resolve/")
_COMMIT = re.compile(r"/api/models/[^/]+/[^/]+/commit/")

_policy = ContextVar("policy", default=RETRIES)
_calls: list[None] = []  # those under way; not by thread, since the libraries start their own


class Unconfirmed(TransientError):
    """Of a commit, which is never sent again blindly: it may have been applied."""


@contextmanager
def retrying(policy: RetryPolicy = RETRIES) -> Iterator[None]:
    """The session is shared with the program that imports us, and is as before outside of this."""
    session: Any = get_session()
    if getattr(session.send, "func", None) is not _send:
        session.send = partial(_send, session.send)
    earlier = _policy.set(policy)
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()
        _policy.reset(earlier)


@contextmanager
def explained(
    explain: Callable[[Reason], tuple[str, str]], policy: RetryPolicy = RETRIES
) -> Iterator[None]:
    """As `retrying`. What still fails gets the message and the hint that `explain` gives."""
    try:
        with retrying(policy):
            yield
    except QconvertError:
        raise
    except Exception as error:  # the Hub's client lets its HTTP library's errors through too
        reason = reason_for(error)
        raise failure(reason, *explain(reason)) from error


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    is_download = request.method == "GET" and options.get("stream")
    if not _calls or not (is_download or _NEEDED.search(request.url.path)):
        return send(request, **options)
    seconds = _READ_SECONDS if request.method in ("GET", "HEAD") else _WRITE_SECONDS
    seconds = max(seconds, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = given | {
        step: given.get(step) or seconds for step in ("connect", "read", "write")
    }
    attempt = partial(_send_once, send, request, options)
    if request.method == "POST" and _COMMIT.search(request.url.path):
        try:
            return attempt()
        except TransientError as fault:
            raise Unconfirmed(str(fault), fault.status, fault.asked) from None
    return retry(attempt, _policy.get(), "The Hub")


def _send_once(send: Callable[..., Any], request: Any, options: dict[str, Any]) -> Any:
    try:
        response = send(request, **options)
        if not is_transient(response.status_code):
            return response
        response.read()
    except Exception as error:
        is_network = _NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}
        if not is_network:
            raise
        message = f"no answer ({quoted(str(error) or type(error).__name__)})"
        if any(isinstance(x, ssl.SSLCertVerificationError) for x in causes(error)):
            raise ConnectionError(message) from None
        raise TransientError(message) from None
    raise TransientError(said_in(response), response.status_code, asked_wait(response.headers))
