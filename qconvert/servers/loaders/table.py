"""Reads what one release's loader does with one architecture's tensors.

scripts/server_rules/parts/loaders/ makes the table, and docs/extending.md describes its keys.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from qconvert.servers.base import Release
from qconvert.servers.generated import Part, part
from qconvert.servers.loaders.names import COMPRESSED_TENSORS, Fate, core_of, in_block, nestings
from qconvert.servers.vllm.architectures.names import without_wrappers
from qconvert.servers.vllm.architectures.table import architecture_named, table_release

BACKEND = "TransformersForCausalLM"  # serves the architectures that a release does not list
_GENERATES = ("ForCausalLM", "ForConditionalGeneration")
_AS_BUILT = {"loaded": Fate.LOADED, "skipped": Fate.DROPPED, "error": Fate.ERROR}


def table_of(release: Release) -> Part:
    return part(release.name, "loaders")


@dataclass(frozen=True)
class Loader:
    """`row` is the architecture's, and `decoder` that of the class that loads its decoder."""

    release: Release
    architectures: tuple[str, ...]
    row: Mapping[str, Any]
    decoder: Mapping[str, Any]
    _known: dict[tuple[str, str], dict[str, Fate]] = field(default_factory=dict)

    def fate(self, dialect: str, attention: str, spelling: str) -> Fate:
        """Of a tensor within an attention module, which is named as in its block."""
        fates = self._fates(dialect, attention)
        as_for_keys = re.sub(r"\bv_", "k_", spelling)
        if found := fates.get(spelling) or fates.get(as_for_keys):
            return found
        if spelling.endswith(("scale", "zero_point")):
            return Fate.UNKNOWN
        # No format has a word on buffers.
        fates = self._fates(COMPRESSED_TENSORS, attention)
        return fates.get(spelling.replace("sin_", "cos_"), Fate.UNKNOWN)

    def fate_of_other(self, kind: str) -> Fate:
        """Of a tied head, or of MTP layers. The table has only what stops a loader."""
        return Fate(self.row.get("others", {}).get(kind, Fate.UNKNOWN))

    def builds_plain(self, module: str) -> bool:
        """Whether it was seen to build this stored matrix without asking the config."""
        return core_of(module) in self.plain

    @cached_property
    def plain(self) -> frozenset[str]:
        return frozenset(self.row.get("plain", ()))

    @property
    def cannot_tie(self) -> bool:
        """Whether it fails to tie a head to the embeddings under ModelOpt's config."""
        return bool(self.decoder.get("tie_fails"))

    def roots(self, prefix: str) -> list[str] | None:
        """The prefixes under which a run of blocks loads. None unless this one was tried too."""
        taken: list[str] = self.row.get("roots", {}).get(without_wrappers(prefix), [])
        return taken if taken and prefix in (*taken, *nestings(prefix)) else None

    def _fates(self, dialect: str, attention: str) -> dict[str, Fate]:
        if (dialect, attention) not in self._known:
            self._known[dialect, attention] = self._read(dialect, attention)
        return self._known[dialect, attention]

    def _read(self, dialect: str, attention: str) -> dict[str, Fate]:
        spellings = table_of(self.release).get(self.release, "spellings").get(dialect, ())
        letters = self.decoder.get("attention", {}).get(attention, {}).get(dialect, "")
        fates = dict(zip(spellings, map(Fate, letters), strict=False))
        if dialect == COMPRESSED_TENSORS:
            for spelling, fate in self._as_built(attention).items():
                if not (fate.is_fatal and fates.get(spelling, Fate.UNKNOWN).is_fatal):
                    fates[spelling] = fates[re.sub(r"\bk_", "v_", spelling)] = fate
        return fates

    def _as_built(self, attention: str) -> dict[str, Fate]:
        """The newest vLLM's classes were also really built, which counts for more."""
        if table_of(self.release).nearest(self.release) != table_release():
            return {}
        rows = architecture_named(self.architectures).row.get("kv_scales", {})
        alike = [x for name, x in rows.items() if in_block(name.replace("#", "0")) == attention]
        # A tower's attention has no scales, and may be named as the decoder's is.
        fates: dict[str, str] = max(alike, key=lambda x: "loaded" in x.values(), default={})
        return {spelling: _AS_BUILT[fate] for spelling, fate in fates.items()}


@cache
def loader_of(release: Release, architectures: tuple[str, ...], types: tuple[str, str]) -> Loader:
    """`types` are the config's `model_type`, and its text_config's or none."""
    table, (model_type, text_type) = table_of(release), types

    def row_of_type(name: str) -> Any:
        listed = table.get(release, "types").get(name)
        listed = listed or table.get(release, "types").get(f"{name}_text")
        return listed and (table.get(release, listed) or table.get(release, BACKEND))

    own = (table.get(release, x) for x in architectures if x not in ("types", "spellings"))
    row = next(filter(None, own), None)
    if row is None and not text_type:
        is_converted = not any(x.endswith(_GENERATES) for x in architectures)
        row = row_of_type(model_type) if is_converted else table.get(release, BACKEND)
    row = row or {}
    # Some classes build whichever decoder their config names.
    is_other = row.get("decoder", text_type) != text_type
    return Loader(release, architectures, row, (row_of_type(text_type) or {}) if is_other else row)


@cache
def unlike_types(release: Release) -> list[str]:
    """A model type for each way to treat q's and k's scales and a tied head, if it is listed."""
    table, firsts = table_of(release), dict[object, str]()
    for name, listed in table.get(release, "types").items():
        loader = loader_of(release, (listed,), (name, ""))
        fates = [loader.fate(COMPRESSED_TENSORS, "self_attn", f"{x}_scale") for x in "qk"]
        if table.get(release, listed) and Fate.UNKNOWN not in fates:
            firsts.setdefault((*fates, loader.cannot_tie), name)
    return list(firsts.values())
