"""Which release of a server is meant: as it is typed, or as it is installed."""

import re
from contextlib import suppress

from packaging.version import Version

from qconvert.errors import QconvertError
from qconvert.servers.base import TITLES, Release
from qconvert.servers.sglang import versions as sglang
from qconvert.servers.vllm.versions import NEWEST

_NEWEST = {"vllm": NEWEST, "sglang": sglang.NEWEST}
_NAME = re.compile(rf"({'|'.join(TITLES)})(?:\[[\w, -]*\])?\s*(?:==?|[-:@])?\s*")
_OTHER_SERVER = re.compile(r"(?!v\d)[a-z][a-z-]*[a-z]")


def parse_server(text: str | None) -> Release:
    """A version as people type it: `vllm==0.9.1`, `SGLang 1.0`, `v0.13.0rc1`.

    A bare name is that server's newest release. A bare number, or None, means vLLM.
    """
    spelling = "vllm" if text is None else text.strip().lower()
    named = _NAME.match(spelling)
    name = named[1] if named else "vllm"
    number = spelling[named.end() if named else 0 :].partition("+")[0]
    if number in ("latest", "newest") or (named and not number and spelling[-1] not in "=-:@"):
        return _NEWEST[name]
    with suppress(ValueError):
        if len((version := Version(number)).release) > 1:
            is_preview = bool(version.pre) or (version.is_devrelease and not version.is_postrelease)
            post = (version.post or 0) if name == "sglang" else 0
            return Release(version.major, version.minor, version.micro, is_preview, name, post)
    if not named and (other := _OTHER_SERVER.match(spelling)):
        known, examples = " and ".join(TITLES.values()), " or ".join(map(str, _NEWEST.values()))
        message = f"qconvert has rules only for {known}, not for {other[0]!r}"
        raise QconvertError(message, f"name one of them, such as --server {examples}")
    hint = f"name one version of {TITLES[name]}, such as --server {_NEWEST[name]}"
    raise QconvertError(f"cannot read the server version {text!r}", hint)


def installed_server() -> Release | None:
    """The vLLM in this environment, which is not imported."""
    from importlib import metadata  # slow to import, and rarely needed

    try:
        return named_by_itself("vllm", metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return None


def named_by_itself(name: str, version: str | None) -> Release | None:
    """The release that a server or its package claims to be, if that tells anything."""
    try:
        server = parse_server(f"{name}=={version}")
    except QconvertError:
        return None
    # A build from a clone without tags calls itself 0.1.dev or 0.0.0, whatever its age.
    return server if names_version(version) and server.numbers >= (0, 2) else None


def names_version(text: str | None) -> bool:
    """Whether `--server` means one release, and not whichever is at hand."""
    return any(map(str.isdigit, text or ""))
