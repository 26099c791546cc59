"""Findings for the known faults that a checkpoint would meet on a server."""

from collections.abc import Iterator

from qconvert import rules
from qconvert.findings import Finding
from qconvert.formats.schemes import SCHEMES
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.situation import Fault, Situation
from qconvert.servers.versions import NEWEST, OLDEST, Release
from qconvert.servers.vllm.known_faults import FAULTS


def check_faults(situation: Situation) -> Iterator[Finding]:
    yield from (finding for _, finding in matching_faults(situation))
    yield from _check_environment(situation)
    yield from check_server(situation.server)


def matching_faults(situation: Situation) -> Iterator[tuple[Fault, Finding]]:
    """The fault that lasted longest comes first: a merged finding shows only the first remedy."""
    server, target = situation.server, situation.target
    for fault in sorted(FAULTS, key=lambda fault: fault.rule.until or NEWEST, reverse=True):
        if fault.targets and not (target and target.name in fault.targets.split()):
            continue
        if not fault.applies(situation):
            continue
        if fault.rule.holds(server):
            yield fault, _finding(fault, situation, fault.rule.doubt_for(server))
        elif server.is_preview and server == fault.rule.until and not _goes_on(fault, situation):
            yield fault, _finding(fault, situation, "a preview build may predate the remedy")


def _goes_on(fault: Fault, situation: Situation) -> bool:
    """Whether another row takes over where this one ends."""
    return any(
        other.where == fault.where
        and other.targets == fault.targets
        and other.rule.since == fault.rule.until
        and other.applies(situation)
        for other in FAULTS
    )


def _finding(fault: Fault, situation: Situation, doubt: str) -> Finding:
    words = {
        "server": f"vLLM {situation.server.version}",
        "target": situation.target.name if situation.target else "",
        "model_type": situation.model_type,
        "head_size": situation.head_size,
        "until": fault.rule.until.version if fault.rule.until else "",
    }
    message = fault.message.format_map(words) + (f" (unconfirmed: {doubt})" if doubt else "")
    severity = "warning" if doubt else fault.severity
    return rules.finding(
        fault.code,
        fault.where,
        message,
        fault.fix.format_map(words),
        severity=severity,
        subject=fault.subject,
    )


def _check_environment(situation: Situation) -> Iterator[Finding]:
    """Before vLLM had a flag to choose a kernel, it took an environment variable."""
    server, target = situation.server, situation.target
    for name in sorted(situation.schemes & SCHEMES.keys()):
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
    elif Release(server.major, server.minor) > NEWEST:
        message = f"vLLM {server.version} is newer than {NEWEST.version}, whose rules were applied"
        fix = "upgrade qconvert, or try the checkpoint on that server"
    else:
        return
    yield rules.finding("server-unknown", str(server), message, fix)
