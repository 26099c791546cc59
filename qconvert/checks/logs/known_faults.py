"""What the servers' tables of faults say of a logged error, so that `verify` says the same."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from qconvert.checks.logs.facts import Setup
from qconvert.findings import Finding
from qconvert.rules import LoggedError
from qconvert.servers.base import Fault, Release, ServedModel
from qconvert.servers.faults import matching_faults
from qconvert.servers.interface import tables_of
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS, Target


def could_be_known(row: LoggedError, setup: Setup) -> bool:
    """False if the row stands for a fault that the log's release or GPU does not have."""
    if not row.served:
        return True
    releases = [setup.release] if setup.release else tables_of(_newest(setup)).releases
    targets = [setup.target] if setup.target else list(TARGETS.values())
    pairs = product(releases, targets)
    return any(next(_faults(row.code, row.served[0], *pair), None) for pair in pairs)


def known_fault(row: LoggedError, setup: Setup) -> tuple[str, str] | None:
    """The tables' message and fix, where the log names both the release and the GPU.

    A row may stand for several checkpoints, as a user who meets one fault will try the other.
    """
    if not (setup.release and setup.target):
        return None
    each = (next(_faults(row.code, x, setup.release, setup.target), None) for x in row.served)
    found = sorted(filter(None, each), key=lambda x: x[0].evidence.until or _newest(setup))
    if not found:
        return None
    fixes = [f"for {x.where}, {x.fix}" if len(found) > 1 else x.fix for _, x in found]
    if until := found[0][0].evidence.until:
        fixes[0] += f": `pip install --upgrade '{until.name}>={until.version}'`"
    return "; and ".join(x.message for _, x in found), "; ".join(fixes)


def _newest(setup: Setup) -> Release:
    return parse_server(setup.server or None)


def _faults(
    code: str, changes: Mapping[str, Any], release: Release, target: Target
) -> Iterator[tuple[Fault, Finding]]:
    plain = ServedModel(target, release, "llama", "compressed-tensors")
    fields: dict[str, Any] = {k: frozenset(x) if type(x) is list else x for k, x in changes.items()}
    return (x for x in matching_faults(replace(plain, **fields)) if x[0].code == code)
