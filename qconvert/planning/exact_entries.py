"""Makes entries of `ignore` or `targets` match certain modules under all their names, and no other.

A module has a name on disk, one in transformers, and one under which a server looks it up after
it has renamed the entries. vLLM's names are always among them, so that it serves what is written
for another server too.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from qconvert.models.config_limits import MTP_COUNTS
from qconvert.models.layout import Layout
from qconvert.servers.base import Release
from qconvert.servers.interface import server_of
from qconvert.servers.vllm.architectures.names import numbered_as, pattern_of, renamed_entry
from qconvert.servers.vllm.architectures.table import LINEAR
from qconvert.servers.vllm.modules import architecture_of, expert_names, is_table, served_module

Renaming = Callable[[str], str]  # of an entry

_MTP = "MTP layers"  # stands for all that vLLM builds of them
_OF_EXPERT = re.compile(r"(.*experts)\.0\.\w+")


class Name(NamedTuple):
    """It is matched if `text` is, or else all its `parts`, after the renaming of that `stage`."""

    text: str
    stage: int = 0
    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Names:
    """The first expert of a layer stands for them all."""

    by_module: dict[str, set[Name]]
    stages: Sequence[Renaming]

    def without_classes(self) -> "Names | None":
        """The names that the target `Linear` does not cover, if there are any."""
        spoiled = {at for at, rename in enumerate(self.stages) if spoils_patterns(rename)}
        kept = {k: {x for x in each if x.stage in spoiled} for k, each in self.by_module.items()}
        return Names(kept, self.stages) if spoiled else None


def all_names(layout: Layout, release: Release) -> Names:
    architecture = architecture_of(layout)
    mappers, found = architecture.config_renames, {}
    firsts = [x.name for group in layout.served_groups.values() for x in group]
    for module in filter(None, (*firsts, *layout.other_matrices, layout.head, *_bare(layout))):
        linear = layout.linears.get(module)
        if not linear and (is_table(layout, module) or _is_later_expert(module)):
            continue
        found[module] = set(map(Name, layout.spellings(module)))
        if linear and linear.expert is not None:
            found[module] |= {Name(x, len(mappers)) for x in expert_names(layout, linear)}
        elif (served := served_module(layout, module)).kind == LINEAR:
            owner = served.name.rpartition(".")[0]
            parts = tuple(f"{owner}.{part}" for part in served.parts if served.is_seen)
            found[module].add(Name(served.name, len(mappers) - served.unseen_renames, parts))
            found[module] |= {Name(numbered_as(x, module), len(mappers)) for x in served.also}
    if any(map(layout.is_speculative, layout.other_matrices)):
        found[_MTP] = set(map(Name, _mtp_names(layout)))
    stages = [partial(renamed_entry, mappers=mappers[:x]) for x in range(len(mappers) + 1)]
    server = server_of(release)
    for module, texts in server.asked_texts(layout).items():
        found.get(module, set()).update(Name(text, len(stages)) for text in texts)
    return Names(found, [*stages, partial(server.renamed_entry, layout)])


def _is_later_expert(module: str) -> bool:
    return ".experts." in module and ".experts.0." not in module


def _bare(layout: Layout) -> Iterator[str]:
    """Matrices that vLLM takes for linear layers, though they are not stored as a `weight`."""
    architecture, shapes = architecture_of(layout), layout.blueprint.tensors
    for built in (x for x, shape in shapes.items() if len(shape) == 2):
        for name in layout.stored.get(built, ()):
            if not name.endswith((".weight", "_packed")) and architecture.module(name).is_seen:
                yield name


def _mtp_names(layout: Layout) -> Iterator[str]:
    """vLLM numbers them on from the decoder's last block."""
    decoder = layout.decoder
    counts = (decoder.settings.get(key) for key in MTP_COUNTS)
    count = next((x for x in counts if type(x) is int and 0 < x <= decoder.layers), 1)
    for pattern in architecture_of(layout).row.get("mtp_names", ()):
        for layer in range(decoder.layers, decoder.layers + count):
            yield pattern.replace("#", str(layer), 1).replace("#", "0")


def unlisted(layout: Layout, quantized: Collection[str], names: Names) -> list[str]:
    """What stays in 16 bits without being one of the layout's matrices."""
    has_quantized_mtp = any(
        layout.is_speculative(x) for x in layout.other_matrices if x in quantized
    )
    known = (layout.linears, layout.other_matrices, [layout.head], [_MTP] * has_quantized_mtp)
    return [x for x in names.by_module if not any(x in each for each in known)]


def exact(entries: Sequence[str], modules: Iterable[str], names: Names) -> list[str]:
    """Without the entries that match too much, and with more for the names that they miss."""
    chosen = set(modules)
    meant = {x for module in chosen & names.by_module.keys() for x in names.by_module[module]}
    texts = {name.text for name in meant}
    others = (y for module, each in names.by_module.items() if module not in chosen for y in each)
    foreign = [name for name in others if name.text not in texts]

    def is_narrow(found: Sequence[str]) -> bool:
        matcher = _Matcher(found, names.stages)
        return not any(matcher.touches(name) for name in foreign)

    kept = list(entries) if is_narrow(entries) else [x for x in entries if is_narrow([x])]
    matcher, missed = _Matcher(kept, names.stages), defaultdict(set)
    plain = set()
    for name in (x for x in meant if not matcher.covers(x)):
        if spoils_patterns(rename := names.stages[name.stage]):
            spellings = name.text, name.text.partition(".")[2]
            plain.add(next((x for x in spellings if rename(x) == name.text), name.text))
            continue
        text = found[1] if (found := _OF_EXPERT.fullmatch(name.text)) else name.text
        missed[pattern_of(text), bool(found)].add(text)
    for (pattern, is_experts), spelled in sorted(missed.items()):
        end = r"\..*" if is_experts else "$"
        general = _entry([pattern], end, names.stages)
        kept.append(general if is_narrow([general]) else _entry(sorted(spelled), end, names.stages))
    return kept + sorted(plain)


def spoils_patterns(rename: Renaming) -> bool:
    """One that puts a prefix before every entry leaves no pattern and no class that matches."""
    return not rename("re:").startswith("re:")


def _entry(patterns: Iterable[str], end: str, stages: Sequence[Renaming]) -> str:
    """One that no mapper renames. Brackets hide a word from them."""
    body = "|".join(re.escape(x).replace(r"\#", r"\d+") for x in patterns)
    entry = f"re:({body}){end}"
    if all(rename(entry) == entry for rename in stages if not spoils_patterns(rename)):
        return entry
    hidden = re.sub(r"(?<![\w\\])[A-Za-z]", r"[\g<0>]", body).replace(r"\.", "[.]")
    return f"re:({hidden}){end}"


@dataclass(frozen=True)
class _Matcher:
    entries: Sequence[str]
    stages: Sequence[Renaming]

    def covers(self, name: Name) -> bool:
        parts = [self._matches(part, name.stage) for part in name.parts]
        return self._matches(name.text, name.stage) or (bool(parts) and all(parts))

    def touches(self, name: Name) -> bool:
        return any(self._matches(text, name.stage) for text in (name.text, *name.parts))

    def _matches(self, text: str, stage: int) -> bool:
        plain, pattern = self._renamed[stage]
        return text in plain or bool(pattern.match(text))

    @cached_property
    def _renamed(self) -> list[tuple[set[str], re.Pattern[str]]]:
        """At each stage: the plain entries, and one pattern for the rest."""
        stages = [list(map(rename, self.entries)) for rename in self.stages]
        joined = ("|".join(f"(?:{x[3:]})" for x in stage if x[:3] == "re:") for stage in stages)
        return [(set(x), re.compile(y or "(?!)")) for x, y in zip(stages, joined, strict=True)]
