"""A layout's tensors in the terms of the table of loaders: which to write, and which not."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.read import Checkpoint
from qconvert.models.layout import HEAD, Layout
from qconvert.models.sections import architectures_in, text_section
from qconvert.servers.base import Release, ServedModel
from qconvert.servers.loaders import names
from qconvert.servers.loaders.faults import fate_of, loaded_form, written_spelling
from qconvert.servers.loaders.names import (
    COMPRESSED_TENSORS,
    Fate,
    Spare,
    Tensors,
    core_of,
    in_block,
    kind_of,
)
from qconvert.servers.loaders.table import Loader, loader_of

# The Transformers backend drops old masks by a list of transformers', which stand-ins lack.
_OLD_MASKS = {"masked_bias", "bias"}
_OF_KEYS = {x for spellings in names.SPELLINGS.values() for x in spellings} - _OLD_MASKS
_SPELLINGS = sorted(
    _OF_KEYS | {x.replace("k_", "v_").replace("cos_", "sin_") for x in _OF_KEYS},
)


def planned_tensors(config: Mapping[str, Any], layout: Layout | None) -> Tensors:
    if layout is None:
        return Tensors(architectures_in(config))
    # A draft has a class of its own, which is not in the table.
    modules = () if layout.blueprint.draft else layout.attention_modules
    attention = tuple(dict.fromkeys(map(in_block, modules)))
    return Tensors(layout.architectures, _decoder_type(layout), attention)


def _decoder_type(layout: Layout) -> str:
    own = str(layout.decoder.settings.get("model_type") or "")
    return "" if own == layout.model_type else own


def stored_tensors(checkpoint: Checkpoint, layout: Layout, quantized: Iterable[str]) -> Tensors:
    if layout.blueprint.draft:
        return Tensors(attention=(), spare=())
    spare: dict[tuple[str, str], Spare] = {}
    for tensor in spare_tensors(checkpoint, layout):
        spare.setdefault((tensor.attention, tensor.spelling), tensor)
    kinds = {core_of(x): x for x in reversed([x for x in quantized if ".experts." not in x])}
    planned = planned_tensors(checkpoint.config, layout)
    return planned._replace(spare=tuple(spare.values()), quantized=tuple(reversed(kinds.values())))


def spare_tensors(checkpoint: Checkpoint, layout: Layout) -> Iterator[Spare]:
    specs, is_guessed = checkpoint.specs, layout.blueprint.why_guessed
    for module in layout.attention_modules:
        for spelling in _SPELLINGS:
            # A guessed model has a place for any tensor.
            if (name := f"{module}.{spelling}") in specs and (
                is_guessed or not layout.naming.place(name)
            ):
                yield Spare(name, spelling, in_block(module))
    settings = layout.blueprint.settings.get("")
    is_tied = settings and settings.values.get("tie_word_embeddings")
    if is_tied and (head := f"{HEAD}.weight") in specs:
        yield Spare(head, names.TIED_HEAD)
    starts = {names.MTP: "mtp."}
    if any(loosely(text_section(checkpoint.config), x, int) for x in names.MTP_COUNTS):
        starts[names.NEXT_BLOCK] = f"{layout.decoder.prefix}.{layout.decoder.layers}."
    for kind, start in starts.items():
        if (first := next((x for x in specs if x.startswith(start)), None)) and (
            layout.is_speculative(first)
        ):
            yield Spare(first, kind, is_passed_over=layout.naming.is_passed_over(first))


def _as_ours(layout: Layout, release: Release, dialect: str = COMPRESSED_TENSORS) -> ServedModel:
    served = ServedModel(None, release, layout.model_type, dialect, kv_scaled=frozenset("qkv"))
    return replace(served, tensors=planned_tensors({}, layout))


def loader_of_layout(layout: Layout, release: Release) -> Loader:
    return loader_of(release, layout.architectures, (layout.model_type, _decoder_type(layout)))


def loads_kv_scales(layout: Layout, release: Release) -> bool:
    """Under any name that qconvert writes."""
    served = _as_ours(layout, release)
    return all(loaded_form(served, x) for x in served.tensors.attention)


def takes_stored_scales(checkpoint: Checkpoint, layout: Layout, release: Release) -> bool:
    """False if the release drops those of keys or values, or dies on them."""
    served = _as_ours(layout, release)
    scales = (x for x in spare_tensors(checkpoint, layout) if kind_of(x.spelling) in ("k", "v"))
    return all(fate_of(served, x) in (Fate.LOADED, Fate.UNKNOWN) for x in scales)


def written_scales(
    layout: Layout, kinds: Collection[str], release: Release, dialect: str = COMPRESSED_TENSORS
) -> dict[str, tuple[str, str]]:
    """Each one's attention and kind. A layer that shares a cache reads it by its own scales."""
    served = _as_ours(layout, release, dialect)
    return {
        f"{module}.{written_spelling(served, in_block(module), kind)}": (module, kind)
        for module in layout.attention_modules
        for kind in kinds
    }


def stopping_tensors(checkpoint: Checkpoint, layout: Layout, release: Release) -> list[str]:
    """Those that the release's loader dies on, and that the model does as well without."""
    if layout.blueprint.draft:
        return []
    served = _as_ours(layout, release)
    spare = (x for x in spare_tensors(checkpoint, layout) if kind_of(x.spelling) not in ("k", "v"))
    fatal = [x for x in spare if fate_of(served, x).is_fatal]
    # A release that dies on MTP layers cannot speculate with them either.
    has_mtp = any(x.spelling in (names.MTP, names.NEXT_BLOCK) for x in fatal)
    mtp = filter(layout.is_speculative, checkpoint.specs if has_mtp else ())
    return list(dict.fromkeys([*(x.name for x in fatal), *mtp]))
