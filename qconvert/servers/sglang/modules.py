"""Under which name SGLang looks each stored module up in the config, if it does at all.

scripts/server_rules/parts/lookups/ saw that in the newest release, by building its classes. For
any other class or module, the stored name has to do.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from qconvert.models import roles
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.generated import part
from qconvert.servers.vllm.architectures.names import numbered_as, pattern_of, without_wrappers


class Lookup(NamedTuple):
    """`parts` are the last names of what the class declares the matrix to be made of."""

    name: str
    kind: Literal["Linear", "experts", "head"] = "Linear"
    parts: tuple[str, ...] = ()
    is_seen: bool = False

    @property
    def texts(self) -> list[str]:
        """All that a config is tried on."""
        if self.kind == "experts":
            return [f"{self.name}.0.{leaf}" for leaf in roles.GATED]
        return [self.name, *self.with_leaves(self.parts)]

    def with_leaves(self, leaves: tuple[str, ...]) -> list[str]:
        return [self.name.replace(self.name.rpartition(".")[2], leaf) for leaf in leaves]


def seen_class(architectures: tuple[str, ...]) -> Mapping[str, Any]:
    """Its row, which is empty if no tiny model of it was built."""
    table = part("sglang", "lookups")
    return next(filter(None, (table.get(table.releases[-1], x) for x in architectures)), {})


def table_key(stored: str) -> str:
    """Alike however transformers has wrapped it, unless the wrapper is all that marks a tower."""
    is_tower = stored.removeprefix("model.").startswith("vision_model.")
    return "vision_model." * is_tower + without_wrappers(pattern_of(stored))


def was_built(release: Release) -> bool:
    """Whether the table speaks for this release. An older one may have other names."""
    return release >= part("sglang", "lookups").releases[-1]


def lookup_of(layout: Layout, stored: str) -> Lookup | None:
    """None for a module that is built in 16 bits whatever the config says."""
    guess, row = by_stored_name(layout, stored), seen_class(layout.architectures)
    found = (row.get("modules", {}).get(key) for key in _keys(layout, stored, guess))
    names = next((x for x in found if x is not None), None)
    if names is None or guess is None or layout.is_speculative(stored):
        return guess
    if not names:
        return None
    # Stored names that differ only by the kind of their block share a row.
    words = set(guess.name.split("."))
    name = numbered_as(max(names, key=lambda x: len(words & set(x.split(".")))), stored)
    parts = row.get("fusions", {}).get(name.rpartition(".")[2], ())
    return Lookup(name, guess.kind, tuple(parts), is_seen=True)


def by_stored_name(layout: Layout, stored: str) -> Lookup | None:
    """As most classes would ask. None for what is no linear layer."""
    if linear := layout.linears.get(stored):
        if linear.expert is not None:
            return Lookup(linear.unit, "experts")
        group = layout.served_groups[linear.fused_name]
        parts = tuple(x.name.rpartition(".")[2] for x in group) if len(group) > 1 else ()
        return Lookup(linear.fused_name, parts=parts)
    if stored == layout.head or stored.endswith(("lm_head", "shared_head.head")):
        return Lookup(stored, "head")
    is_table = layout.is_embedding(stored) or stored.endswith(layout.embeddings.rpartition(".")[2])
    return None if is_table or len(layout.other_matrices.get(stored, ())) != 2 else Lookup(stored)


def key_of(layout: Layout, stored: str) -> str:
    """A layer's experts have one row."""
    linear = layout.linears.get(stored)
    return table_key(linear.unit if linear and linear.expert is not None else stored)


def _keys(layout: Layout, stored: str, guess: Lookup | None) -> Iterator[str]:
    """A module that no tensor was seen to reach has its row under its own path in the class."""
    yield key_of(layout, stored)
    yield table_key(guess.name if guess else stored)
    for built in sorted(layout.spellings(stored)):
        if guess and guess.kind == "experts":  # the class that wraps transformers' nests them
            owner = table_key(f"{built.partition('.experts.')[0]}.experts")
            yield from (owner, f"{owner}.experts")
        else:
            yield table_key(built)


def leading_modules(layout: Layout) -> Iterator[str]:
    """Every stored matrix, with the first expert of a layer standing for them all."""
    yield from (x.name for group in layout.served_groups.values() for x in group)
    yield from (x for x in layout.other_matrices if not re.search(r"\.experts\.[1-9]", x))


def renamed_entry(layout: Layout, entry: str) -> str | None:
    """A class renames entries as it does tensors, patterns too. None for one that it drops.

    Of each kind of rule, only the longest that fits is applied.
    """
    for mapper in seen_class(layout.architectures).get("renames", ()):
        for kind, form in (("substr", "{}"), ("prefix", "^{}"), ("suffix", "{}$")):
            for old, new in sorted(mapper.get(kind, {}).items(), key=lambda x: -len(x[0])):
                if found := re.search(form.format(re.escape(old)), entry):
                    if new is None:
                        return None
                    entry = entry[: found.start()] + new + entry[found.end() :]
                    break
    return entry
