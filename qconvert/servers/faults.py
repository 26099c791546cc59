"""Findings for the known faults that a checkpoint would meet on a server."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.quantization.dialects import parse
from qconvert.findings import Finding
from qconvert.formats.schemes import SCHEMES, Scheme
from qconvert.models.families import attention_head_size, text_section
from qconvert.models.layout import Layout
from qconvert.models.names import tower_root
from qconvert.servers.base import Fault, Release, ServedModel
from qconvert.servers.deployment import Deployment
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.vllm.dtypes import serving_dtype
from qconvert.servers.vllm.known_faults import FAULTS
from qconvert.servers.vllm.versions import NEWEST, OLDEST
from qconvert.targets.gpus import Target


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
    severity = "warning" if doubt else fault.severity
    return rules.finding(
        fault.code,
        fault.where,
        message,
        fault.fix.format_map(words),
        severity=severity,
        subject=fault.subject,
    )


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
    elif Release(server.major, server.minor) > NEWEST:
        message = f"vLLM {server.version} is newer than {NEWEST.version}, whose rules were applied"
        fix = "upgrade qconvert, or try the checkpoint on that server"
    else:
        return
    yield rules.finding("server-unknown", str(server), message, fix)


def served_model(
    config: Mapping[str, Any],
    schemes: Mapping[str, Scheme],
    target: Target | None,
    server: Release,
    kv_cache_dtype: str,
) -> ServedModel:
    """But for its KV scales. Needs no layout, so it serves formats that qconvert cannot run."""
    declared = quantization_config.find(config)
    declared = declared if isinstance(declared, dict) else None
    method = (declared or {}).get("quant_method") or next((x.dialect for x in schemes.values()), "")
    return ServedModel(
        target=target,
        server=server,
        model_type=str(config.get("model_type")),
        quant_method=str(method) or None,
        schemes=frozenset(scheme.family for scheme in schemes.values()),
        tower_schemes=frozenset(
            s.family for module, s in schemes.items() if "vis" in module and tower_root(module)
        ),
        expert_schemes=frozenset(s.family for name, s in schemes.items() if ".experts." in name),
        kv_cache_dtype=kv_cache_dtype,
        quantization_config=declared,
        text_type=str(loosely(config, "text_config", dict).get("model_type") or ""),
        head_size=attention_head_size(text_section(config)),
    )


def has_mixed_experts(
    config: Mapping[str, Any], layout: Layout, schemes: Mapping[str, Scheme]
) -> bool:
    if not (stored := layout.expert_schemes(schemes)):
        return False
    by_class = dict(parse(config).targets).get("Linear")
    return by_class is not None and stored != {by_class}


def check_planned(
    config: Mapping[str, Any],
    layout: Layout,
    schemes: Mapping[str, Scheme],
    deployment: Deployment,
    kv_kinds: Collection[str],
) -> Iterator[Finding]:
    """The release's faults for a checkpoint with this config, and KV scales of these kinds."""
    cache = "fp8_e4m3" if kv_kinds else serving_dtype(config, deployment.target)
    served = served_model(config, schemes, deployment.target, deployment.server, cache)
    served = replace(served, has_mixed_experts=has_mixed_experts(config, layout, schemes))
    return check_faults(served.with_kv_scales(kv_kinds))
