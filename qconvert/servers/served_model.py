"""A plan or a checkpoint, described for the table of faults."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.quantization.dialects import parse
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.blueprint import Blueprint
from qconvert.models.layout import Layout
from qconvert.models.lookup import blueprint_of
from qconvert.models.sections import text_section
from qconvert.servers.base import Release, ServedModel
from qconvert.servers.deployment import Deployment
from qconvert.servers.faults import check_faults
from qconvert.servers.interface import server_of
from qconvert.targets.gpus import Target


def served_model(
    config: Mapping[str, Any],
    layout: Layout | None,
    schemes: Mapping[str, Scheme],
    target: Target | None,
    server: Release,
    kv_cache_dtype: str,
) -> ServedModel:
    """But for its KV scales. A format that qconvert cannot run has no layout."""
    declared = quantization_config.find(config)
    declared = declared if isinstance(declared, dict) else None
    method = (declared or {}).get("quant_method") or next((x.dialect for x in schemes.values()), "")
    experts = layout.expert_schemes(schemes) if layout else None
    by_class = dict(parse(config).targets).get("Linear") if experts else None
    return ServedModel(
        target=target,
        server=server,
        model_type=str(config.get("model_type")),
        quant_method=str(method) or None,
        schemes=frozenset(scheme.family for scheme in schemes.values()),
        tower_schemes=frozenset(
            s.family for module, s in schemes.items() if layout and layout.is_multimodal(module)
        ),
        expert_schemes=frozenset(s.family for name, s in schemes.items() if ".experts." in name),
        kv_cache_dtype=kv_cache_dtype,
        quantization_config=declared,
        text_type=str(loosely(config, "text_config", dict).get("model_type") or ""),
        head_size=_head_size(config, layout),
        has_mixed_experts=experts != {by_class} if by_class else bool(experts and not schemes),
        is_online=any(scheme.is_online for scheme in schemes.values()),
    )


def _head_size(config: Mapping[str, Any], layout: Layout | None) -> int | None:
    """Of several, the one that fewest kernels take. None for a latent, or if nothing tells."""
    blueprint = layout.blueprint if layout else blueprint_of(config)
    if not isinstance(blueprint, Blueprint):
        return loosely(text_section(config), "head_dim", int) or None
    kinds = (blueprint.kinds[kind] for kind in blueprint.decoder.kinds)
    sizes = {x.key_size for kind in kinds for x in kind.attention.values() if not x.latent}
    return max(sizes, key=lambda size: (size.bit_count() > 1, size), default=None)


def check_planned(
    config: Mapping[str, Any],
    layout: Layout,
    schemes: Mapping[str, Scheme],
    deployment: Deployment,
    kv_kinds: Collection[str],
) -> Iterator[Finding]:
    """The release's faults for a checkpoint with this config, and KV scales of these kinds."""
    server = server_of(deployment.server)
    cache = "fp8_e4m3" if kv_kinds else server.dtype(config, deployment.target)
    served = served_model(config, layout, schemes, deployment.target, deployment.server, cache)
    yield from check_faults(served.with_kv_scales(kv_kinds))
    yield from server.check_architecture(layout.architectures, layout)
    yield from server.check_loader(layout, schemes, bool(kv_kinds))
