"""JSON over HTTP, bounded in time and size. Every failure is one exception that can be shown."""

import json
import os
import re
import ssl
import time
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2

from qconvert.checks.endpoint.address import Address
from qconvert.errors import QconvertError, first_line

TIMEOUT_VARIABLE = "QCONVERT_ENDPOINT_TIMEOUT"
DEFAULT_SECONDS = 300.0
GREETING_SECONDS = 20.0  # for connecting, and for routes that compute nothing
MAX_BYTES = 64 << 20

_BUSY = (408, 429, 502, 503, 504)
_NOT_FINITE = re.compile(r"out of range float|\bnan\b", re.IGNORECASE)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# "refused" is the server's objection to a request; "broken" is its failure to answer one.
Trouble = Literal["not-finite", "refused", "denied", "busy", "slow", "gone", "broken"]


class RequestError(Exception):
    def __init__(self, kind: Trouble, message: str) -> None:
        super().__init__(message)
        self.kind: Trouble = kind


def patience() -> float:
    """The seconds that one request may take."""
    try:
        seconds = float(os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_SECONDS)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 86_400:
        raise QconvertError(f"{TIMEOUT_VARIABLE} is not a time", "give seconds, such as 600")
    return seconds


def request(address: Address, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
    """GET, or POST if there is a `body`."""
    seconds = patience() if body else min(patience(), GREETING_SECONDS)
    try:
        status, content = _exchange(address, route, body, seconds)
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL, UnicodeError) as error:
        raise RequestError("gone", f"no connection: {_quote(address, error)}") from None
    except (httpx2.TimeoutException, TimeoutError):
        raise RequestError("slow", f"{route} gave no answer within {seconds:g} s") from None
    except httpx2.HTTPError as error:
        raise RequestError("broken", f"{route} broke off: {_quote(address, error)}") from None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        document = None
    if status != 200:
        said = _quote(address, _complaint(document))
        message = f"{route} gave HTTP {status}" + (f": {said}" if said else "")
        raise RequestError(_trouble(status, said), message)
    if not isinstance(document, dict):
        raise RequestError("broken", f"the answer of {route} is not a JSON object")
    return document


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # slower than most requests


def _exchange(
    address: Address, route: str, body: dict[str, Any] | None, seconds: float
) -> tuple[int, bytes]:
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
            raise RequestError("denied", f"{route} redirects, and qconvert does not follow")
        content = bytearray()
        for chunk in response.iter_raw():
            content += chunk
            if len(content) > MAX_BYTES:
                raise RequestError("broken", f"the answer of {route} is over {MAX_BYTES:,} bytes")
            if time.monotonic() > deadline:  # the library's own limit starts again at each byte
                raise TimeoutError
        return response.status_code, bytes(content)


def _complaint(document: Any) -> str:
    """vLLM nests its message under `error`; SGLang and FastAPI do not."""
    if not isinstance(document, dict):
        return ""
    said = document.get("error") or document.get("message") or document.get("detail") or ""
    return str(said.get("message", "") if isinstance(said, dict) else said)


def _quote(address: Address, said: object) -> str:
    text = address.hide(str(said))  # before it is cut, which could leave half a key
    return text and first_line(Exception(text))


def _trouble(status: int, said: str) -> Trouble:
    if status in (401, 403, 407):
        return "denied"
    if _NOT_FINITE.search(said):  # vLLM cannot write NaN as JSON, and calls that a bad request
        return "not-finite"
    if status in _BUSY:
        return "busy"
    return "refused" if 400 <= status < 500 else "broken"
