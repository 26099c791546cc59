"""Server versions, and the evidence that ties a rule to some of them."""

import re
from dataclasses import dataclass
from importlib import metadata

from qconvert.errors import QconvertError


@dataclass(frozen=True, order=True)
class Server:
    """A release of vLLM. A development build or release candidate counts as its number."""

    major: int
    minor: int
    patch: int = 0

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"

    def __str__(self) -> str:
        return f"vllm=={self.version}"


NEWEST = Server(0, 35)

_SPELLING = re.compile(r"(?:vllm\s*(?:==?|[-:@])?\s*)?v?(\d+)\.(\d+)(?:\.(\d+))?\S*")


def parse_server(text: str | None) -> Server:
    if text is None:
        return NEWEST
    if match := _SPELLING.fullmatch(text.strip().lower()):
        return Server(*(int(number or 0) for number in match.groups()))
    raise QconvertError(f"unknown server {text!r}", f"name a version of vLLM, such as {NEWEST}")


def installed_server() -> Server | None:
    try:
        return parse_server(metadata.version("vllm"))
    except (metadata.PackageNotFoundError, QconvertError):
        return None
