"""What to write so that a release of a server loads its KV cache rightly."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from qconvert.findings import Finding
from qconvert.models.layout import Layout
from qconvert.servers.base import ServedModel
from qconvert.servers.cache_faults import Q_SCALE, cache_faults
from qconvert.servers.deployment import Deployment
from qconvert.servers.faults import matching_faults
from qconvert.servers.loaders.faults import KV_FAULT, has_use_for_q
from qconvert.servers.served_model import served_model
from qconvert.servers.vllm.attention_faults import KV_FAULTS
from qconvert.servers.vllm.kv_cache import KINDS


def kv_scale_kinds(
    config: Mapping[str, Any], layout: Layout, deployment: Deployment
) -> tuple[str, ...]:
    """Those that an fp8 cache gets. Without a scale of their own, queries take 1.0."""
    fails_on_q = any(x.where == Q_SCALE for x in _cache_faults(config, layout, deployment, KINDS))
    is_used = has_use_for_q(_as_written(config, layout, deployment))
    return KINDS if is_used and not fails_on_q else ("k", "v")


def fp8_cache_fault(
    config: Mapping[str, Any], layout: Layout, deployment: Deployment
) -> Finding | None:
    """Why this release would not serve the model rightly with our fp8 cache, or might not."""
    faults = _cache_faults(config, layout, deployment, kv_scale_kinds(config, layout, deployment))
    return next((fault for fault in faults if fault.code != "kv-flag-needed"), None)


def _as_written(config: Mapping[str, Any], layout: Layout, deployment: Deployment) -> ServedModel:
    served = served_model(config, layout, {}, deployment.target, deployment.server, "fp8_e4m3")
    return replace(served, quant_method="compressed-tensors", quantization_config=None)


def _cache_faults(
    config: Mapping[str, Any], layout: Layout, deployment: Deployment, kinds: Collection[str]
) -> list[Finding]:
    ours = _as_written(config, layout, deployment)
    on_members = (replace(ours, target=x.target).with_kv_scales(kinds) for x in deployment.members)
    found = ((x, *pair) for x in on_members for pair in matching_faults(x))
    return [
        finding
        for x, fault, finding in found
        if fault.code == KV_FAULT or fault in (*KV_FAULTS, *cache_faults(x))
    ]
