"""Which release of a server is meant: as it is typed, or as it is installed."""

import re
from contextlib import suppress

from packaging.version import Version

from qconvert.errors import QconvertError
from qconvert.servers.base import Release
from qconvert.servers.vllm.versions import NEWEST

_NAME = re.compile(r"^vllm\s*(?:==?|[-:@])?\s*")
_OTHER_SERVER = re.compile(r"(?!v\d|vllm)[a-z][a-z-]*[a-z]")


def parse_server(text: str | None) -> Release:
    """A version as people type it: `vllm==0.9.1`, `vLLM 0.11`, `v0.13.0rc1`. None is the newest."""
    spelling = "vllm" if text is None else text.strip().lower()
    number = _NAME.sub("", spelling).partition("+")[0]
    if spelling == "vllm" or number in ("latest", "newest"):
        return NEWEST
    with suppress(ValueError):
        if len((version := Version(number)).release) > 1:
            is_preview = bool(version.pre) or (version.is_devrelease and not version.is_postrelease)
            return Release(version.major, version.minor, version.micro, is_preview)
    hint = f"name one version of vLLM, such as --server {NEWEST}"
    if other := _OTHER_SERVER.match(spelling):
        raise QconvertError(f"qconvert has rules only for vLLM, not for {other[0]!r}", hint)
    raise QconvertError(f"cannot read the server version {text!r}", hint)


def installed_server() -> Release | None:
    """The vLLM in this environment, which is not imported."""
    from importlib import metadata  # slow to import, and rarely needed

    try:
        server = parse_server(metadata.version("vllm"))
    except (metadata.PackageNotFoundError, QconvertError):
        return None
    # A build from a clone without tags calls itself 0.1.dev, whatever its age.
    return None if server.is_preview and server < Release(0, 2) else server
