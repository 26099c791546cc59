"""Which scheme vLLM builds for each stored module, given what the config declares."""

import re
from dataclasses import replace
from functools import cache

from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS
from qconvert.checkpoint.quantization.declared import Quantization
from qconvert.formats.schemes import FP8_BLOCKWISE, FP8_DYNAMIC, INT8, NVFP4, NVFP4A16, Scheme
from qconvert.models import roles
from qconvert.models.layout import HEAD, Layout, Linear
from qconvert.servers.base import Release
from qconvert.servers.vllm.architectures.names import renamed_entry
from qconvert.servers.vllm.architectures.table import (
    LINEAR,
    Architecture,
    Module,
    architecture_named,
)
from qconvert.servers.vllm.drafts import draft_schemes
from qconvert.servers.vllm.versions import NEWEST

SIGLIP_MULTIPLE = 64  # vLLM builds SigLIP's MLP in 16 bits unless both its sizes divide by this
EMBEDDING, LM_HEAD = "VocabParallelEmbedding", "ParallelLMHead"
_OF_ONE_BYTE = (INT8, FP8_DYNAMIC, FP8_BLOCKWISE)
_STACKS_SINCE = Release(0, 36)  # compressed_tensors_moe.py then tries the names of stacks too

# KV scales and old buffers, which are no part of the model. The table of loaders has their fates.
SKIPPED_TENSORS = re.compile(
    r"\.([qkv]|kv|prob)_(scale|zero_point)$|\.(q|[kv]_cache)\.scale$"
    r"|\.(masked_)?bias$|rotary_emb\.|position_ids$"
)
SKIPPED_IN_FP8 = re.compile(r"\.([qkv]_proj\.|prob_)output_scale$")


def architecture_of(layout: Layout) -> Architecture:
    return architecture_named(layout.architectures)


def is_siglip(layout: Layout) -> bool:
    return bool(layout.tower and layout.tower.settings.get("model_type") == "siglip_vision_model")


def breaks_siglip_rule(layout: Layout) -> bool:
    return is_siglip(layout) and any(size % SIGLIP_MULTIPLE for size in layout.tower_sizes)


def is_table(layout: Layout, module: str) -> bool:
    """Whether it holds embeddings. An MTP layer may have a copy of the model's."""
    is_copy = module.rpartition(".")[2] == layout.embeddings.rpartition(".")[2]
    return is_copy or layout.is_embedding(module)


def served_module(layout: Layout, stored: str) -> Module:
    """Of any module but an expert's."""
    architecture, linear = architecture_of(layout), layout.linears.get(stored)
    found = architecture.module(
        stored, layout.naming.neutral(stored), linear.stack.layers if linear else 0
    )
    if linear and found.fused and not linear.role.fused:  # the rest of its matrix is absent
        name = f"{found.name.rpartition('.')[0]}.{stored.rpartition('.')[2]}"
        return found._replace(name=name, fused="", parts=())
    if linear:
        return found
    if is_table(layout, stored):
        return found._replace(kind=EMBEDDING)
    if stored == layout.head or stored.endswith((HEAD, "shared_head.head")):
        return found if found.is_seen and found.kind != EMBEDDING else found._replace(kind=LM_HEAD)
    is_convolution = len(layout.other_matrices.get(stored, (0, 0))) != 2
    if is_convolution or _is_plain_in_mtp(layout, stored, found):
        return found._replace(kind="", is_seen=True)
    return found


def _is_plain_in_mtp(layout: Layout, stored: str, found: Module) -> bool:
    """Whether neither its MTP class nor its decoder looks up a layer of that last name."""
    row = architecture_of(layout).row
    if "mtp_names" not in row or found.is_seen or not layout.is_speculative(stored):
        return False
    asked = (*row["mtp_names"], *(x["name"] for x in row["modules"].values() if "asks" in x))
    end = "." + found.name.rpartition(".")[2]
    return ".experts." not in stored and not any(name.endswith(end) for name in asked)


def expert_names(layout: Layout, linear: Linear) -> list[str]:
    """The names under which vLLM looks up all the experts of its layer."""
    architecture = architecture_of(layout)
    if (seen := architecture.experts(linear.unit)) and seen.names:
        return seen.names
    firsts = (x for x in layout.by_block[linear.block] if x.expert == 0 and x.unit == linear.unit)
    return [architecture.served_name(x.name, layout.naming.neutral(x.name)) for x in firsts]


def tried_as(scheme: Scheme) -> str:
    """Its name in the table, or that of the one whose tensors are most like its own."""
    if scheme.format.has_e8m0_scales:
        return NVFP4.name if scheme.is_sub_byte else FP8_BLOCKWISE.name
    if scheme.format.is_packed_in_words or scheme == NVFP4A16:
        return NVFP4.name
    return next((x.name for x in _OF_ONE_BYTE if x.format is scheme.format), scheme.name)


def loads(layout: Layout, module: str, scheme: Scheme) -> bool:
    """False if vLLM was seen to refuse this module in compressed-tensors, or to load it wrongly.

    That may have been in another scheme, as which this one is `tried_as`.
    """
    if (linear := layout.linears.get(module)) is None or linear.expert is None:
        return tried_as(scheme) not in served_module(layout, module).fails
    if not (seen := architecture_of(layout).experts(linear.unit)):
        return True
    form = seen.best
    if form and form.form == "stacked" and scheme.format.codes_per_byte > 1:
        return False  # qconvert stacks no global scales
    return tried_as(scheme) not in set(seen.tried) - set(form.schemes if form else ())


def can_store(layout: Layout, module: str, scheme: Scheme) -> bool:
    """Where experts are stacked or transposed, qconvert arranges only bytes and their scales."""
    linear = layout.linears[module]
    seen = architecture_of(layout).experts(linear.unit) if linear.expert is not None else None
    if not (seen and seen.best and seen.best.form in ("stacked", "split transposed")):
        return True
    return not (scheme.format.is_packed_in_words or scheme.per_tensor or scheme.static_inputs)


def is_always_16_bit(layout: Layout, module: str, only_if_sure: bool = False) -> bool:
    """vLLM does not ask the config about these. Of a class that was not built, that is a guess."""
    linear = layout.linears.get(module)
    if linear and linear.expert is not None:
        seen = architecture_of(layout).experts(linear.unit)
        return bool(seen and not seen.names)
    if linear and linear.role.group == roles.TOWER_MLP and breaks_siglip_rule(layout):
        return True
    found = served_module(layout, module)
    return not found.kind and (found.is_seen or not only_if_sure)


def needs_no_entry(layout: Layout, module: str) -> bool:
    """Whether a 16-bit module may be absent from `ignore`. Most classes' routers may."""
    linear = layout.linears.get(module)
    is_gate = linear.role.group == roles.GATES if linear else module.endswith(".gate")
    return is_always_16_bit(layout, module) or (
        is_gate and not served_module(layout, module).is_seen
    )


def declared_schemes(
    layout: Layout, declared: Quantization, server: Release = NEWEST
) -> dict[str, Scheme]:
    """The modules that the config quantizes, matched under vLLM's names as vLLM matches them."""
    if layout.blueprint.draft:
        return draft_schemes(layout, declared)

    @cache
    def renamed(unseen: int) -> Quantization:
        mappers = architecture_of(layout).config_renames[: -unseen or None]
        return replace(
            declared,
            targets=tuple((renamed_entry(x, mappers), scheme) for x, scheme in declared.targets),
            ignore=tuple(renamed_entry(entry, mappers) for entry in declared.ignore),
        )

    def of_module(stored: str) -> Scheme | None:
        found = served_module(layout, stored)
        config = renamed(found.unseen_renames)
        if declared.dialect is COMPRESSED_TENSORS and found.is_seen and found.kind:
            return _as_seen(config, layout, stored, found)
        return _as_inferred(config, declared, layout, stored, found)

    schemes: dict[str, Scheme | None] = {}
    of_first_expert: dict[tuple[str, str], Scheme | None] = {}
    for name, linear in layout.linears.items():
        if linear.expert is None:
            schemes[name] = of_module(name)
            continue
        if (key := (linear.block, linear.path)) not in of_first_expert:
            of_first_expert[key] = _of_experts(renamed(0), layout, linear, server)
        schemes[name] = of_first_expert[key]
    schemes |= {name: of_module(name) for name in layout.other_matrices}
    return {name: scheme for name, scheme in schemes.items() if scheme}


def _as_seen(config: Quantization, layout: Layout, stored: str, found: Module) -> Scheme | None:
    """The parts that count are those that the class declares, stored or not."""
    owner = found.name.rpartition(".")[0]
    names = [f"{owner}.{part}" for part in found.parts] or [found.name]
    each = [config.scheme_of(name, found.name, found.kind) for name in names]
    if linear := layout.linears.get(stored):
        is_whole = len(each) == len(layout.served_groups[linear.fused_name])
        own = linear.role.position if is_whole else None
    else:
        own = found.position if found.fused and found.position < len(each) else None
    return next(filter(None, each), None) if own is None else each[own]


def _as_inferred(
    config: Quantization, declared: Quantization, layout: Layout, stored: str, found: Module
) -> Scheme | None:
    """For another format, or a module that was not seen. `config` is `declared`, renamed."""
    kind = found.kind if found.kind in (EMBEDDING, LM_HEAD) else LINEAR
    owner, leaf = found.name.rpartition(".")[0], stored.rpartition(".")[2]
    scheme = config.scheme_of(f"{owner}.{leaf}" if found.fused else found.name, found.name, kind)
    if found.kind and (found.is_seen or not layout.blueprint.multimodal):
        return scheme
    # Its name in vLLM is in doubt, or of no consequence, so the one on disk counts as well.
    fused = layout.linears[stored].fused_name if stored in layout.linears else stored
    return scheme if declared.scheme_of(stored, fused, kind) else None


def _of_experts(
    config: Quantization, layout: Layout, linear: Linear, server: Release
) -> Scheme | None:
    names = expert_names(layout, linear)
    if config.dialect is not COMPRESSED_TENSORS:
        names = [f"{names[0].rpartition('.')[0]}.{linear.path.rpartition('.')[2]}"]
    elif (seen := architecture_of(layout).experts(linear.unit)) and _is_silent(config, names):
        names = list(seen.stack_names) if seen.stack_names and server >= _STACKS_SINCE else names
    *others, last = (config.scheme_of(name, name, LINEAR) for name in names)
    # vLLM refuses a config that treats the matrices differently, so a difference must show.
    differing = (scheme for scheme in others if scheme != last)
    return last if linear.role.split == "columns" else next(differing, last)


def _is_silent(config: Quantization, names: list[str]) -> bool:
    """Whether it neither targets nor ignores any of these."""
    return not any(
        config.scheme_of(name, name, LINEAR) or config.dialect.ignores(config, name, name)
        for name in names
    )
