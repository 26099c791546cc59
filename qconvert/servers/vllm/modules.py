"""Which scheme vLLM builds for each stored module, given what the config declares."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.formats.schemes import Scheme
from qconvert.models import roles
from qconvert.models.layout import HEAD, TOWER_WIDTH, Layout
from qconvert.servers.vllm.families import LIKELY_RENAMES, Renames, server_renames

SIGLIP_MULTIPLE = 64  # vLLM builds SigLIP's MLP in 16 bits unless both its sizes divide by this

# The families whose router vLLM builds in 16 bits, whatever the config says.
_PLAIN_ROUTERS = (
    "mixtral",
    "deepseek_v2",
    "deepseek_v3",
    "qwen2_moe",
    "qwen3_next",
    "qwen3_5_moe",
    "glm4_moe",
    "minimax_m2",
    "phimoe",
    "ernie4_5_moe",
)
_DECLARED_ROUTERS = ("qwen3_moe", "qwen3_vl_moe")  # and those for which it asks the config
_ROUTERS = (".mlp.gate", ".block_sparse_moe.gate")
_PLAIN = re.compile(
    r"shared_expert_gate$|\.eh_proj$|\.indexer\.weights_proj$|\.connector\."
    r"|pos_embed|embedding|patch_embed"
)
# What the loader takes as a KV scale, or passes over.
SKIPPED_TENSORS = re.compile(
    r"\.([qkv]|kv|prob)_(scale|zero_point)$|\.(q|[kv]_cache)\.scale$"
    r"|\.bias$|rotary_emb\.|position_ids$"
)
SKIPPED_IN_FP8 = re.compile(r"\.([qkv]_proj\.|prob_)output_scale$")


def is_siglip(layout: Layout) -> bool:
    return bool(layout.tower and layout.tower.settings.get("model_type") == "siglip_vision_model")


def breaks_siglip_rule(layout: Layout) -> bool:
    if not (layout.tower and is_siglip(layout)):
        return False
    sizes = layout.tower.hidden, layout.widths.get(TOWER_WIDTH, 0)
    return any(size % SIGLIP_MULTIPLE for size in sizes)


def is_always_16_bit(layout: Layout, module: str) -> bool:
    """vLLM does not ask the config about these."""
    if linear := layout.linears.get(module):
        if linear.role.group == roles.TOWER_MLP:
            return breaks_siglip_rule(layout)
        if linear.role.group != roles.GATES:
            return False
    elif len(layout.other_matrices[module]) != 2:
        return True
    is_router = module.endswith(_ROUTERS)
    return layout.model_type in _PLAIN_ROUTERS if is_router else bool(_PLAIN.search(module))


def needs_no_entry(layout: Layout, module: str) -> bool:
    """Whether a 16-bit module may be absent from `ignore`, as most families' routers may."""
    is_usual_router = module.endswith(_ROUTERS) and layout.model_type not in _DECLARED_ROUTERS
    return is_usual_router or is_always_16_bit(layout, module)


def declared_schemes(
    layout: Layout, config: Mapping[str, Any], declared: Quantization
) -> dict[str, Scheme]:
    """The modules that the config quantizes, matched under vLLM's names as vLLM matches them."""
    renames = server_renames(config)
    is_known = renames is not None
    renames = LIKELY_RENAMES if renames is None else renames
    served = replace(
        declared,
        targets=tuple((_renamed_entry(x, renames), scheme) for x, scheme in declared.targets),
        ignore=tuple(_renamed_entry(entry, renames) for entry in declared.ignore),
    )

    def scheme_of(module: str, fused: str, server_class: str) -> Scheme | None:
        scheme = served.scheme_of(_renamed(module, renames), _renamed(fused, renames), server_class)
        # Of a family that is not known, `ignore` holds if it does so under either spelling.
        return scheme if is_known or declared.scheme_of(module, fused, server_class) else None

    schemes: dict[str, Scheme | None] = {}
    of_first_expert: dict[tuple[int, str], Scheme | None] = {}
    for name, linear in layout.linears.items():
        if linear.expert is None:
            schemes[name] = scheme_of(name, linear.fused_name, "ParallelLinear")
            continue
        if (key := (linear.layer, linear.path)) not in of_first_expert:
            first = f"{linear.unit}.0.{name.rpartition('.')[2]}"
            of_first_expert[key] = scheme_of(first, first, "ParallelLinear")
        schemes[name] = of_first_expert[key]
    for name in layout.other_matrices:
        schemes[name] = scheme_of(name, _fused_name(layout, name), _server_class(layout, name))
    return {name: scheme for name, scheme in schemes.items() if scheme}


def _fused_name(layout: Layout, module: str) -> str:
    """For the layers of an MTP block, which have no place in the layout."""
    end = ".".join(module.split(".")[-2:])
    alike = (
        (x for x in layout.by_block[f"{layout.decoder.prefix}.0"][:20] if x.path == end)
        if f"{layout.decoder.prefix}.0" in layout.by_block
        else iter(())
    )
    role = next((x.role for x in alike), None)
    return f"{module.rpartition('.')[0]}.{role.fused}" if role and role.fused else module


def _server_class(layout: Layout, module: str) -> str:
    if "embed_tokens" in module or layout.is_embedding(module):
        return "VocabParallelEmbedding"
    is_head = module == layout.head or module.endswith((HEAD, "shared_head.head"))
    return "ParallelLMHead" if is_head else "ReplicatedLinear"


def _renamed(name: str, renames: Renames) -> str:
    old, new = next(((old, new) for old, new in renames if name.startswith(old)), ("", ""))
    return new + name.removeprefix(old)


def _renamed_entry(entry: str, renames: Renames) -> str:
    """In a pattern, only a prefix that is spelled out at its very start is renamed."""
    if not entry.startswith("re:"):
        return _renamed(entry, renames)
    body = entry[3:].removeprefix("^")
    for old, new in renames:
        if found := re.match(r"\\?\.".join(old.split(".")), body):
            return f"re:{re.escape(new) if chr(92) in found[0] else new}{body[found.end() :]}"
    return entry
