"""What to write so that a release of vLLM loads it rightly, and the faults that remain."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.quantization.compressed_tensors import without_new_arguments
from qconvert.checkpoint.quantization.dialects import parse
from qconvert.checkpoint.rope import with_old_rope
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.families import attention_head_size, text_section, vision_section
from qconvert.models.layout import Layout
from qconvert.models.names import tower_root
from qconvert.planning.deployment import Deployment
from qconvert.planning.ignore_list import expert_schemes
from qconvert.servers.faults import check_faults, matching_faults
from qconvert.servers.situation import Situation
from qconvert.servers.versions import Release
from qconvert.servers.vllm.dtypes import serving_dtype
from qconvert.servers.vllm.kv_cache import KINDS
from qconvert.servers.vllm.kv_faults import KV_FAULTS, Q_SCALE
from qconvert.servers.vllm.libraries import MAY_HAVE_TRANSFORMERS_4, STRICT_ARGUMENTS
from qconvert.targets.gpus import Target


def situation_of(
    config: Mapping[str, Any],
    schemes: Mapping[str, Scheme],
    target: Target | None,
    server: Release,
    kv_cache_dtype: str,
) -> Situation:
    """But for its KV scales. Needs no layout, so it serves formats that qconvert cannot run."""
    declared = quantization_config.find(config)
    declared = declared if isinstance(declared, dict) else None
    method = (declared or {}).get("quant_method") or next((x.dialect for x in schemes.values()), "")
    return Situation(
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
        has_kv_scales=False,
        tower_type=vision_section(config).get("model_type"),
        quantization_config=declared,
        text_type=str(loosely(config, "text_config", dict).get("model_type") or ""),
        head_size=attention_head_size(text_section(config)),
    )


def has_experts_apart(
    config: Mapping[str, Any], layout: Layout, schemes: Mapping[str, Scheme]
) -> bool:
    if not (stored := expert_schemes(layout, schemes)):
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
    situation = situation_of(config, schemes, deployment.target, deployment.server, cache)
    situation = replace(situation, has_experts_apart=has_experts_apart(config, layout, schemes))
    return check_faults(_with_scales(situation, kv_kinds))


def kv_scale_kinds(config: Mapping[str, Any], deployment: Deployment) -> tuple[str, ...]:
    """Those that an fp8 cache gets. Without a scale of their own, queries take 1.0."""
    fails_on_q = any(x.where == Q_SCALE for x in _cache_faults(config, deployment, KINDS))
    return ("k", "v") if fails_on_q else KINDS


def fp8_cache_fault(config: Mapping[str, Any], deployment: Deployment) -> Finding | None:
    """Why this release would not serve the model rightly with our fp8 cache, or might not."""
    faults = _cache_faults(config, deployment, kv_scale_kinds(config, deployment))
    return next((fault for fault in faults if fault.code != "kv-flag-needed"), None)


def spelled_for(config: Mapping[str, Any], server: Release) -> dict[str, Any]:
    """A checkpoint's config with the same meaning, in words that the release's libraries read."""
    if STRICT_ARGUMENTS.holds(server):
        config = without_new_arguments(config)
    return with_old_rope(config, any_family=MAY_HAVE_TRANSFORMERS_4.holds(server))


def _cache_faults(
    config: Mapping[str, Any], deployment: Deployment, kinds: Collection[str]
) -> list[Finding]:
    situation = situation_of(config, {}, deployment.target, deployment.server, "fp8_e4m3")
    ours = replace(situation, quant_method="compressed-tensors", quantization_config=None)
    found = matching_faults(_with_scales(ours, kinds))
    return [finding for fault, finding in found if fault in KV_FAULTS]


def _with_scales(situation: Situation, kinds: Collection[str]) -> Situation:
    stored = frozenset(kinds)
    return replace(situation, has_kv_scales=bool(stored), kv_stored=stored, kv_scaled=stored)
