"""A plan or a checkpoint, described for the table of faults."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.dialects import DIALECTS, dialect_of, parse
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme
from qconvert.models.blueprint import Blueprint
from qconvert.models.layout import Layout
from qconvert.models.lookup import blueprint_of
from qconvert.models.sections import architectures_in, text_section
from qconvert.servers.base import Attention, Release, ServedModel
from qconvert.servers.deployment import Deployment
from qconvert.servers.faults import check_faults
from qconvert.servers.interface import server_of
from qconvert.servers.loaders.tensors import planned_tensors
from qconvert.servers.lookup import default_scheme
from qconvert.servers.releases.quantization import check_quantization
from qconvert.servers.releases.registry import check_registry, runs_transformers
from qconvert.servers.transforms import check_transforms, find_uses, survey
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
    claiming = [x for x in DIALECTS.values() if declared and x.claims(declared)]
    dialects = claiming[:1] or {dialect_of(x) for x in set(schemes.values()) if not x.is_online}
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
        attention=attention_of(config, layout),
        tensors=planned_tensors(config, layout),
        has_common_kv_loader=any(x.has_common_kv_loader for x in dialects),
        has_mixed_experts=experts != {by_class} if by_class else bool(experts and not schemes),
        runs_transformers=layout is not None and runs_transformers(server, layout.architectures),
        is_online=any(scheme.is_online for scheme in schemes.values()),
        has_group_index=any(scheme.weights.reordered for scheme in schemes.values()),
    )


def attention_of(config: Mapping[str, Any], layout: Layout | None) -> Attention:
    """Without a model that can be built, it goes by the config's usual keys."""
    blueprint = layout.blueprint if layout else blueprint_of(config)
    text = text_section(config)
    sizes, latents, has_sinks = {loosely(text, "head_dim", int)}, set(), False
    if isinstance(blueprint, Blueprint):
        text = blueprint.decoder.settings
        kinds = (blueprint.kinds[kind] for kind in set(blueprint.decoder.kinds))
        layers = [x for kind in kinds for x in kind.attention.values()]
        sizes, latents = {x.key_size for x in layers}, {x.latent for x in layers if x.latent}
        has_sinks = any("sink" in name.rpartition(".")[2] for name in blueprint.tensors)
    return Attention(
        sizes=tuple(sorted(filter(None, latents or sizes))) or Attention().sizes,
        is_latent=bool(latents),
        is_sparse=bool(text.get("index_topk")),
        has_sinks=has_sinks,
        model_type=str(config.get("model_type")),
        architectures=tuple(layout.architectures if layout else architectures_in(config)),
        stated=frozenset((key, x) for key, x in text.items() if isinstance(x, str)),
    )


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
    yield from check_registry(deployment.server, config, layout)
    yield from check_quantization(deployment.server, config)
    yield from _check_experts(layout, schemes, deployment)
    yield from server.check_entries(layout, declared := parse(config), schemes)
    transforms = survey(layout, declared, schemes, find_uses(layout, declared, None), None)
    yield from check_transforms(transforms, deployment.server, deployment.target, deployment.tp)
    if all(dialect_of(x) is COMPRESSED_TENSORS for x in set(schemes.values()) if not x.is_online):
        yield from server.check_loader(layout, schemes, bool(kv_kinds))


def _check_experts(
    layout: Layout, schemes: Mapping[str, Scheme], deployment: Deployment
) -> Iterator[Finding]:
    """Says why the default has 4 bits."""
    target, server = deployment.target, deployment.server
    usual = default_scheme(target, server, has_experts=True)
    if usual.is_sub_byte and usual in layout.expert_schemes(schemes):
        message = (
            f"{server.title} has no kernel for experts in 8 bits on {target.name}, so the "
            f"default for this model is {usual.name}, which loses more"
        )
        fix = "nothing; for 8 bits, choose a --target with fp8, or another --server"
        yield rules.finding("scheme-substituted", "--scheme", message, fix)
