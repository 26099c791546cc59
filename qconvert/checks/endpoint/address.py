"""Where a server is and how to be let in, with the secrets kept apart from what may be shown."""

import base64
import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from qconvert.errors import QconvertError

# Not OPENAI_API_KEY: that is a paid account's, and must not go to whatever URL is named.
KEY_VARIABLES = ("QCONVERT_API_KEY", "VLLM_API_KEY")

_ROUTE = re.compile(r"(/v1(/models|/completions|/chat/completions)?)?/*$")
_HINT = "give the server's address, such as http://localhost:8000"
_SHORTEST_SECRET = 4  # hiding anything shorter would only garble the text


@dataclass(frozen=True)
class Address:
    """`root` is the URL before /v1, with no credentials. `model` is what followed a `#`."""

    root: str
    model: str | None = None
    query: str = field(default="", repr=False)
    authorization: str | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def hide(self, text: str) -> str:
        """Servers and proxies quote the credentials that they refuse."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def parse_address(url: str, key: str = "") -> Address:
    """No error quotes the URL, which may hold a password. A variable gives the usual `key`."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        _ = parts.port
    except ValueError:
        raise QconvertError("--endpoint is not a valid URL", _HINT) from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise QconvertError("--endpoint is not an http or https URL", _HINT)
    if "@" in parts.path:  # a password with a slash in it would be taken for the path, and shown
        raise QconvertError("--endpoint has an @ in its path", "percent-encode the password")
    key = key or _key()
    authorization = f"Bearer {key}" if key else None
    password = unquote(parts.password or "")
    values = [pair.rpartition("=")[2] for pair in parts.query.split("&")]
    secrets = [key, password, parts.password or "", *values, *map(unquote, values)]
    if parts.username or password:
        user = unquote(parts.username or "")
        pair = base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode()
        authorization = f"Basic {pair}"
        secrets += [pair, "" if password else user]
    return Address(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{_ROUTE.sub('', parts.path, 1)}",
        unquote(parts.fragment) or None,
        parts.query,
        authorization,
        tuple(sorted((x for x in secrets if len(x) >= _SHORTEST_SECRET), key=len, reverse=True)),
    )


def _key() -> str:
    for variable in KEY_VARIABLES:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                message = f"{variable} holds characters that a header cannot"
                raise QconvertError(message, "set it to the key alone")
            return key
    return ""
