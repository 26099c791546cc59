"""Server versions, and the evidence that ties a rule to some of them."""

import re
from dataclasses import dataclass, field

from qconvert.errors import QconvertError


@dataclass(frozen=True, order=True)
class Release:
    """A release of vLLM. A development build or release candidate counts as its number."""

    major: int
    minor: int
    patch: int = 0
    is_preview: bool = field(default=False, compare=False)

    @property
    def version(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"

    def __str__(self) -> str:
        return f"vllm=={self.version}"


# The first and last releases whose code was read.
OLDEST = Release(0, 9, 1)
NEWEST = Release(0, 35)

_LAST_PATCH = {9: 2, 10: 2, 11: 2, 14: 1, 15: 1, 17: 1, 18: 1, 19: 1, 20: 2, 22: 1, 25: 1, 27: 1}
RELEASES = tuple(
    release
    for minor in range(OLDEST.minor, NEWEST.minor + 1)
    for patch in range(_LAST_PATCH.get(minor, 0) + 1)
    if (release := Release(0, minor, patch)) >= OLDEST
)


@dataclass(frozen=True)
class Evidence:
    """Where a fact comes from, and the releases it holds for: `since` <= server < `until`.

    `source` names files of the vllm package, or issues and pull requests (`#123`) of
    vllm-project/vllm. `doubt` says why the fact is unconfirmed, if it is. The releases from
    `unread_from` up to `until` were not read, so any of them may be the one that ended it.
    """

    source: str
    since: Release | None = None
    until: Release | None = None
    doubt: str = ""
    unread_from: Release | None = None

    def holds(self, server: Release) -> bool:
        return (not self.since or self.since <= server) and (not self.until or server < self.until)

    def doubt_for(self, server: Release) -> str:
        """Empty where the rule is confirmed for `server`."""
        if self.unread_from and self.until and server >= self.unread_from and not self.doubt:
            return f"it ended in a release from {self.unread_from.version} to {self.until.version}"
        return self.doubt

    @property
    def versions(self) -> str:
        """As a pip specifier, or `all`."""
        bounds = ((">=", self.since), ("<", self.until))
        return ",".join(sign + server.version for sign, server in bounds if server) or "all"


_SPELLING = re.compile(
    r"(?:vllm\s*(?:==?|[-:@])?\s*)?v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4})(?:\.\d+)?)?"
    r"(?P<preview>[.-]?(?:a|b|rc)\d*)?(?P<post>\.post\d+)?(?P<dev>[.-]?dev\d*)?(?:\+\S+)?"
)
_NEWEST_SPELLING = re.compile(r"vllm|(?:vllm\s*(?:==?|[-:@])?\s*)?(?:latest|newest)")
_OTHER_SERVER = re.compile(r"(?!v\d|vllm)[a-z][a-z-]*[a-z]")


def parse_server(text: str | None) -> Release:
    """A version as people type it: `vllm==0.9.1`, `vLLM 0.11`, `v0.13.0rc1`. None is the newest."""
    spelling = "vllm" if text is None else text.strip().lower()
    if _NEWEST_SPELLING.fullmatch(spelling):
        return NEWEST
    if match := _SPELLING.fullmatch(spelling):
        major, minor, patch = (int(number or 0) for number in match.group(1, 2, 3))
        is_preview = bool(match["preview"] or (match["dev"] and not match["post"]))
        return Release(major, minor, patch, is_preview)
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
