"""Findings for the known faults that a checkpoint would meet on a server."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from qconvert import rules
from qconvert.findings import Finding
from qconvert.formats.schemes import FP8_DYNAMIC, SCHEMES
from qconvert.servers.base import Fault, Release, ServedModel
from qconvert.servers.cache_faults import cache_faults
from qconvert.servers.interface import tables_of
from qconvert.servers.loaders.faults import loader_faults
from qconvert.servers.lookup import serving_kernel


def check_faults(served: ServedModel) -> Iterator[Finding]:
    met = list(_met(served))
    for fault, doubt in met:
        yield _finding(fault, served, doubt, _upgrade(fault, served, _errors(met)))
    yield from _check_environment(served)
    yield from check_server(served.server)


def matching_faults(served: ServedModel) -> Iterator[tuple[Fault, Finding]]:
    """Each by itself: an upgrade names the release that ends it, whatever else that has."""
    return ((x, _finding(x, served, doubt, x.evidence.until)) for x, doubt in _met(served))


def _met(served: ServedModel) -> Iterator[tuple[Fault, str]]:
    """Each with its doubt.

    The fault that lasted longest comes first: a merged finding shows only the first remedy.
    """
    server, target = served.server, served.target
    every = (*tables_of(server).faults, *cache_faults(served), *loader_faults(served))
    here = (x for x in every if not x.targets or (target and target.is_in(x.targets)))
    faults = [fault for fault in here if fault.applies(served)]
    newest = tables_of(server).releases[-1]
    for fault in sorted(faults, key=lambda fault: fault.evidence.until or newest, reverse=True):
        if fault.evidence.holds(server):
            yield fault, fault.evidence.doubt_for(server)
        elif server.is_preview and server == fault.evidence.until and not _goes_on(fault, served):
            yield fault, "a preview build may predate the remedy"


def _errors(met: Iterable[tuple[Fault, str]]) -> set[tuple[str, str]]:
    return {(x.code, x.where) for x, doubt in met if x.severity == "error" and not doubt}


def _upgrade(fault: Fault, served: ServedModel, errors: set[tuple[str, str]]) -> Release | None:
    """The first release without this fault that brings no new error, or else the first without."""
    until, others = fault.evidence.until, errors - {(fault.code, fault.where)}
    if until is None or "{until}" not in fault.fix:
        return until
    later = (x for x in tables_of(until).releases if x >= until)
    return next((x for x in later if _errors(_met(replace(served, server=x))) <= others), until)


def _goes_on(fault: Fault, served: ServedModel) -> bool:
    """Whether another row takes over where this one ends."""
    return any(
        other.where == fault.where
        and other.targets == fault.targets
        and other.evidence.since == fault.evidence.until
        and other.applies(served)
        for other in tables_of(served.server).faults
    )


def _finding(fault: Fault, served: ServedModel, doubt: str, until: Release | None) -> Finding:
    words = {
        "server": served.server.title,
        "product": served.server.product,
        "target": served.target.name if served.target else "",
        "model_type": served.model_type,
        "until": until.version if until else "",
    }
    message = fault.message.format_map(words) + (f" (unconfirmed: {doubt})" if doubt else "")
    fix, severity = fault.fix.format_map(words), "warning" if doubt else fault.severity
    return rules.finding(
        fault.code, fault.where, message, fix, severity=severity, subject=fault.subject
    )


def _check_environment(served: ServedModel) -> Iterator[Finding]:
    """Before vLLM had a flag to choose a kernel, it took an environment variable."""
    server, target = served.server, served.target
    for name in sorted(served.schemes & SCHEMES.keys()):
        kernel = serving_kernel(SCHEMES[name], target, server) if target else None
        if target and kernel and kernel.server_env:
            setting = " ".join(kernel.server_env)
            message = (
                f"the default kernel of {server.title} fails for {name} on {target.name} "
                f"(`Int8 not supported on SM...`): the server needs `{setting}`"
            )
            fix = f"start {server.product} with `{setting}` set, or quantize with --scheme "
            fix += FP8_DYNAMIC.name
            yield rules.finding("server-flag-needed", target.name, message, fix)


def check_server(server: Release) -> Iterator[Finding]:
    """A note for a release outside those that the rules were read from."""
    releases = tables_of(server).releases
    oldest, newest = releases[0], releases[-1]
    if server < oldest:
        message = f"{server.title} is older than {oldest.version}, where the rules begin"
        fix = f"upgrade {server.product}: this release may have faults that qconvert does not know"
        yield rules.finding("server-unknown", str(server), message, fix)
    elif Release(server.major, server.minor, name=server.name) > newest:
        message = f"{server.title} is newer than {newest.version}, whose rules were applied"
        yield rules.finding("server-unknown", str(server), message)
