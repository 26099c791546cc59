"""JSON over HTTP, retried, and bounded in time and size. Every failure can be shown."""

import json
import os
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2

from qconvert.checks.endpoint.address import Address
from qconvert.errors import QconvertError, first_line
from qconvert.retries import RetryPolicy, TransientError, asked_wait, is_transient, retry

TIMEOUT_VARIABLE = "QCONVERT_ENDPOINT_TIMEOUT"
DEFAULT_SECONDS = 300.0
GREETING_SECONDS = 20.0  # for connecting, and for routes that compute nothing
MAX_BYTES = 64 << 20

# OpenAI's client waits as long, but tries once less.
_RETRIES = RetryPolicy(tries=4, first_wait=0.5, all_waits=120)
_ONCE = RetryPolicy(tries=1, first_wait=0, all_waits=0)

_BUSY = (408, 429, 502, 503, 504)
_NOT_FINITE = re.compile(r"out of range float|\bnan\b", re.IGNORECASE)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# "refused" is the server's objection to a request; "broken" is its failure to answer one.
Trouble = Literal["not-finite", "refused", "denied", "redirected", "busy", "slow", "gone", "broken"]


@dataclass(eq=False)
class RequestError(Exception):
    """`asked` is the wait that the server asked for, and `said` is its own complaint."""

    kind: Trouble
    message: str
    is_transient: bool = False
    asked: float | None = None
    said: str = ""

    def __str__(self) -> str:
        return self.message


@dataclass
class History:
    """Of all the requests to one server. `recovered` has a fault of each that a retry got past."""

    requests: int = 0
    recovered: list[RequestError] = field(default_factory=list)
    is_failing: bool = False


def timeout_seconds() -> float:
    """The seconds that one request may take."""
    return seconds_in(TIMEOUT_VARIABLE, DEFAULT_SECONDS)


def seconds_in(variable: str, usual: float) -> float:
    try:
        seconds = float(os.environ.get(variable) or usual)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 86_400:
        raise QconvertError(f"{variable} is not a time", "give seconds, such as 600")
    return seconds


def is_ready(address: Address, seconds: float) -> bool:
    """While it loads, vLLM does not listen, and SGLang answers /health with HTTP 503."""
    try:
        return all(_exchange(address, x, None, seconds)[0] < 500 for x in ("/health", "/v1/models"))
    except (httpx2.HTTPError, TimeoutError, RequestError):
        return False


def request(
    address: Address, history: History, route: str, body: dict[str, Any] | None = None
) -> dict[str, Any]:
    """GET, or POST if there is a `body`. Once retries have failed, none follow until an answer."""
    faults: list[RequestError] = []

    def attempt() -> dict[str, Any]:
        try:
            return _request_once(address, route, body)
        except RequestError as error:
            faults.append(error)
            if error.is_transient:
                raise TransientError(str(error), asked=error.asked) from None
            raise

    history.requests += 1
    try:
        document = retry(attempt, _ONCE if history.is_failing else _RETRIES, "The server")
    except (TransientError, RequestError):
        history.is_failing |= faults[-1].is_transient
        is_answer = faults[-1].kind in ("refused", "denied", "redirected", "not-finite")
        raise (faults[-1] if is_answer else _gravest(faults)) from None
    history.is_failing = False
    if faults:
        history.recovered.append(_gravest(faults))
    return document


def _gravest(faults: list[RequestError]) -> RequestError:
    """A server that died on a request is then gone, or behind a proxy, seems only busy."""
    return next((x for x in faults if x.kind == "broken"), faults[-1])


def _request_once(address: Address, route: str, body: dict[str, Any] | None) -> dict[str, Any]:
    seconds = timeout_seconds() if body else min(timeout_seconds(), GREETING_SECONDS)
    try:
        status, headers, content = _exchange(address, route, body, seconds)
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL, UnicodeError) as error:
        message = f"no connection: {_quote(address, error)}"
        raise RequestError("gone", message, isinstance(error, httpx2.ConnectError)) from None
    except (httpx2.TimeoutException, TimeoutError):
        raise RequestError("slow", f"{route} gave no answer within {seconds:g} s") from None
    except httpx2.HTTPError as error:
        is_dropped = isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError)
        message = f"{route} broke off: {_quote(address, error)}"
        raise RequestError("broken", message, is_dropped) from None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if status != 200:
        said = _quote(address, _complaint(document))
        message = f"{route} gave HTTP {status}" + (f": {said}" if said else "")
        kind = _trouble(status, said)
        is_final = kind == "not-finite" or headers.get("x-should-retry") == "false"
        can_retry = (is_transient(status) or status == 409) and not is_final
        raise RequestError(kind, message, can_retry, asked_wait(headers), said)
    if not isinstance(document, dict):
        raise RequestError("broken", f"the answer of {route} is not a JSON object")
    return document


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # slower than most requests


def _exchange(
    address: Address, route: str, body: dict[str, Any] | None, seconds: float
) -> tuple[int, Mapping[str, str], bytes]:
    # Uncompressed, so that the limit on size holds. A connection for each request, so that none
    # goes stale during the forward pass.
    headers = {"Accept-Encoding": "identity"}
    if address.authorization:
        headers["Authorization"] = address.authorization
    place = urlsplit(address.root)
    is_plain = place.scheme == "http"
    deadline = time.monotonic() + seconds
    with httpx2.stream(
        "POST" if body else "GET",
        address.root + route + (f"?{address.query}" if address.query else ""),
        json=body,
        headers=headers,
        timeout=httpx2.Timeout(seconds, connect=min(seconds, GREETING_SECONDS)),
        follow_redirects=False,
        verify=_certificates(),
        trust_env=not (is_plain and place.hostname in _LOOPBACK),  # a proxy has its own localhost
    ) as response:
        if response.is_redirect:
            raise RequestError("redirected", f"{route} redirects, and qconvert does not follow")
        content = bytearray()
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > MAX_BYTES:
                raise RequestError("broken", f"the answer of {route} is over {MAX_BYTES:,} bytes")
            if time.monotonic() > deadline:  # the library's own limit starts again at each byte
                raise TimeoutError
        return response.status_code, response.headers, bytes(content)


def _complaint(document: Any) -> str:
    """vLLM nests its message under `error`; SGLang and FastAPI do not."""
    if not isinstance(document, dict):
        return ""
    said = document.get("error") or document.get("message") or document.get("detail") or ""
    return str(said.get("message", "") if isinstance(said, dict) else said)


def _quote(address: Address, said: object) -> str:
    text = address.hide(str(said))  # before it is cut, which could leave half a key
    line = text and first_line(Exception(text))
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)


def _trouble(status: int, said: str) -> Trouble:
    if status in (401, 403, 407):
        return "denied"
    if _NOT_FINITE.search(said):  # vLLM cannot write NaN as JSON, and calls that a bad request
        return "not-finite"
    if status in _BUSY:
        return "busy"
    return "refused" if 400 <= status < 500 else "broken"
