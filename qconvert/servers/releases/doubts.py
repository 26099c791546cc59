"""An error that rests on a release that was not read is only a warning."""

from collections.abc import Callable
from dataclasses import replace

from qconvert.findings import Finding
from qconvert.servers.base import Release
from qconvert.servers.generated import part


def doubt_in(name: str, release: Release, holds: Callable[[Release], object]) -> str:
    """Empty unless `release` lies where the fault begins or ends, by the part of that name.

    Outside all the releases that were read, the nearest one's rules are applied as they are.
    """
    table = part(release.name, name)
    is_among = table.releases[0] < release < table.releases[-1]
    return table.evidence(release, holds).doubt if is_among else ""


def with_doubt(finding: Finding, doubt: str) -> Finding:
    message = f"{finding.message} (unconfirmed: {doubt})"
    return replace(finding, message=message, severity="warning") if doubt else finding
