"""Reads what scripts/server_rules has found in the source of each release of a server.

A *part* is one kind of fact, in `<server>/generated/<part>.json`. It gives each release a JSON
object. The file holds each key's value only for the releases in which that changed.

A release that was not read goes by the nearest one before it in its series, or else by the first
of its series, or else by the nearest one before it. One older than all goes by the oldest. A
release and its post-releases count as a series of their own.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from qconvert.errors import QconvertError
from qconvert.servers.base import Evidence, Release

FORMAT = 1
FOLDER = Path(__file__).parent


class Part:
    """One server's file. `changes` has, for each key, its value from each version on."""

    def __init__(self, server: str, stored: Mapping[str, Any]) -> None:
        self.releases = tuple(release_named(server, x) for x in stored["releases"])
        self._positions = {version: at for at, version in enumerate(stored["releases"])}
        self._changes: Mapping[str, Mapping[str, Any]] = stored["changes"]
        self._whole: dict[int, dict[str, Any]] = {}

    def get(self, release: Release, key: str, default: Any = None) -> Any:
        """The value is shared, so do not change it."""
        found = self._value(key, self._position(release))
        return default if found is None else found

    def of(self, release: Release) -> Mapping[str, Any]:
        """All of a release's object. `get` is quicker for a few keys."""
        if (at := self._position(release)) not in self._whole:
            values = ((key, self._value(key, at)) for key in self._changes)
            self._whole[at] = {key: value for key, value in values if value is not None}
        return self._whole[at]

    def nearest(self, release: Release) -> Release:
        """The release that was read, and by which this one is judged."""
        return self.releases[self._position(release)]

    def doubt(self, release: Release) -> str:
        """Empty if this very release was read."""
        if (nearest := self.nearest(release)) == release:
            return ""
        return f"that is so in {nearest.version}, and the source of {release.version} was not read"

    def first(self, holds: Callable[[Release], object], after: Release) -> Release | None:
        """The release to upgrade to: the first one after `after` for which something holds."""
        return next((x for x in self.releases if x > after and holds(x)), None)

    def runs(self, holds: Callable[[Release], object], source: str = "") -> list[Evidence]:
        """Each unbroken run of releases for which something holds.

        Those between a run's last and the next that was read are its `unread_from`.
        """
        found, start, count = [], 0, len(self.releases)
        for is_so, run in groupby(self.releases, lambda x: bool(holds(x))):
            end = start + len(list(run))
            if is_so:
                since = self.releases[start] if start else None
                until, last = self.releases[end] if end < count else None, self.releases[end - 1]
                unread = replace(last, post=last.post + 1) if until else None
                found.append(Evidence(source, since, until, "", unread, last.name))
            start = end
        return found

    def evidence(
        self, release: Release, holds: Callable[[Release], object], source: str = ""
    ) -> Evidence:
        """The unbroken run of releases around `release` for which something holds, as for it.

        It has a doubt if `release` was not read, unless it lies between two of the run.
        """
        at = self._position(release)
        start = next((i + 1 for i in reversed(range(at)) if not holds(self.releases[i])), 0)
        later = range(at + 1, len(self.releases))
        end = next((i for i in later if not holds(self.releases[i])), len(self.releases))
        is_within = self.releases[start] <= release <= self.releases[end - 1]
        return Evidence(
            source,
            since=min(self.releases[start], release) if start else None,
            until=self.releases[end] if end < len(self.releases) else None,
            doubt="" if is_within else self.doubt(release),
            server=release.name,
        )

    def _position(self, release: Release) -> int:
        if release.version in self._positions:
            return self._positions[release.version]
        after = bisect_right(self.releases, release)
        near = [i for i in (after - 1, after) if 0 <= i < len(self.releases)]
        numbers = release.numbers
        alike = (i for n in (3, 2) for i in near if self.releases[i].numbers[:n] == numbers[:n])
        return next(alike, near[0])

    def _value(self, key: str, at: int) -> Any:
        changes = reversed(list(self._changes.get(key, {}).items()))
        return next((x for version, x in changes if self._positions[version] <= at), None)


def release_named(server: str, version: str) -> Release:
    major, minor, patch, *post = map(int, version.replace("post", "").split("."))
    return Release(major, minor, patch, name=server, post=sum(post))


def file_of(server: str, name: str, folder: Path = FOLDER) -> Path:
    return folder / server / "generated" / f"{name}.json"


def read_part(server: str, file: Path) -> Part:
    stored = json.loads(file.read_bytes())
    if stored["format"] != FORMAT:
        raise QconvertError(f"{file} is of another release of qconvert", "install qconvert again")
    return Part(server, stored)


@cache
def part(server: str, name: str) -> Part:
    """`server` is a release's `name`."""
    return read_part(server, file_of(server, name))
