"""Findings for the known faults that a checkpoint would meet on a server."""

from collections.abc import Iterator

from qconvert import rules
from qconvert.findings import Finding
from qconvert.formats.schemes import SCHEMES
from qconvert.servers.base import Fault, Release, ServedModel
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.vllm.known_faults import FAULTS
from qconvert.servers.vllm.versions import NEWEST, OLDEST


def check_faults(served: ServedModel) -> Iterator[Finding]:
    yield from (finding for _, finding in matching_faults(served))
    yield from _check_environment(served)
    yield from check_server(served.server)


def matching_faults(served: ServedModel) -> Iterator[tuple[Fault, Finding]]:
    """The fault that lasted longest comes first: a merged finding shows only the first remedy."""
    server, target = served.server, served.target
    for fault in sorted(FAULTS, key=lambda fault: fault.evidence.until or NEWEST, reverse=True):
        if fault.targets and not (target and target.is_in(fault.targets)):
            continue
        if not fault.applies(served):
            continue
        if fault.evidence.holds(server):
            yield fault, _finding(fault, served, fault.evidence.doubt_for(server))
        elif server.is_preview and server == fault.evidence.until and not _goes_on(fault, served):
            yield fault, _finding(fault, served, "a preview build may predate the remedy")


def _goes_on(fault: Fault, served: ServedModel) -> bool:
    """Whether another row takes over where this one ends."""
    return any(
        other.where == fault.where
        and other.targets == fault.targets
        and other.evidence.since == fault.evidence.until
        and other.applies(served)
        for other in FAULTS
    )


def _finding(fault: Fault, served: ServedModel, doubt: str) -> Finding:
    words = {
        "server": f"vLLM {served.server.version}",
        "target": served.target.name if served.target else "",
        "model_type": served.model_type,
        "head_size": served.head_size,
        "until": fault.evidence.until.version if fault.evidence.until else "",
    }
    message = fault.message.format_map(words) + (f" (unconfirmed: {doubt})" if doubt else "")
    fix, severity = fault.fix.format_map(words), "warning" if doubt else fault.severity
    return rules.finding(fault.code, fault.where, message, fix, severity=severity, subject="server")


def _check_environment(served: ServedModel) -> Iterator[Finding]:
    """Before vLLM had a flag to choose a kernel, it took an environment variable."""
    server, target = served.server, served.target
    for name in sorted(served.schemes & SCHEMES.keys()):
        kernel = serving_kernel(SCHEMES[name], target, server) if target else None
        if target and kernel and kernel.server_env:
            setting = " ".join(kernel.server_env)
            message = (
                f"the default kernel of vLLM {server.version} fails for {name} on {target.name} "
                f"(`Int8 not supported on SM...`): the server needs `{setting}`"
            )
            fix = f"start vLLM with `{setting}` set, or quantize with --scheme fp8-dynamic"
            yield rules.finding("server-flag-needed", target.name, message, fix)


def check_server(server: Release) -> Iterator[Finding]:
    """A note for a release outside those that the rules were read from."""
    if server < OLDEST:
        message = f"vLLM {server.version} is older than {OLDEST.version}, where the rules begin"
        fix = "upgrade vLLM: this release may have faults that qconvert does not know"
        yield rules.finding("server-unknown", str(server), message, fix)
    elif Release(server.major, server.minor) > NEWEST:
        message = f"vLLM {server.version} is newer than {NEWEST.version}, whose rules were applied"
        yield rules.finding("server-unknown", str(server), message)
