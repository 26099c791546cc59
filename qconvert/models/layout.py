"""A checkpoint's layout: its blueprint under the stored names, and what a server fuses."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from qconvert.formats.schemes import Scheme
from qconvert.models.blueprint import Attention, Blueprint, Task
from qconvert.models.names import Naming, is_mtp, is_within, split_block_name, split_expert
from qconvert.models.roles import Role

HEAD = "lm_head"
POOLED = "pooling and head"  # the place of a fault after a pooling model's last block
TOWER_WIDTH = "vision_config.intermediate_size"

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True, eq=False)
class Stack:
    """A run of blocks: the decoder, or a tower. `settings` is its part of the config."""

    prefix: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    is_tower: bool
    settings: Mapping[str, Any]


class Linear(NamedTuple):
    """`path` is its stored name in a block, with `E` for the expert's number."""

    name: str
    stack: Stack
    layer: int
    path: str
    role: Role
    rows: int
    columns: int
    expert: int | None = None

    @property
    def block(self) -> str:
        return f"{self.stack.prefix}.{self.layer}"

    @property
    def width_key(self) -> str | None:
        return self.role.width_key

    @property
    def sublayer(self) -> tuple[str, str, int | None]:
        """Alike for the matrices of one attention, one MLP or one expert."""
        return self.block, self.role.sublayer, self.expert

    @property
    def fused_name(self) -> str:
        return f"{self.name.rpartition('.')[0]}.{self.role.fused}" if self.role.fused else self.name

    @property
    def unit(self) -> str:
        """What a server gives one scheme: a fused matrix, or all the experts of a layer."""
        return self.fused_name if self.expert is None else self.name.rsplit(".", 2)[0]

    @property
    def split_size(self) -> int:
        return self.columns if self.role.split == "columns" else self.rows


@dataclass(frozen=True)
class Layout:
    """`other_matrices` are the remaining modules with a weight of two or more dimensions:
    embeddings, head, convolutions, projectors, MTP layers, and any whose purpose is not known.

    `stacks` and `stored` are by transformers' names, and the rest by those on disk. `stored` gives
    the tensors that fill each of the model's. `widths` gives each `width_key` its value.
    """

    model_type: str
    architectures: tuple[str, ...]
    naming: Naming
    stacks: dict[str, Stack]
    stored: dict[str, list[str]]
    widths: dict[str, int]
    linears: dict[str, Linear]
    other_matrices: dict[str, tuple[int, ...]]

    @property
    def blueprint(self) -> Blueprint:
        return self.naming.blueprint

    @property
    def task(self) -> Task:
        return self.blueprint.task

    @property
    def generates(self) -> bool:
        return self.task == "generate"

    @cached_property
    def decoder(self) -> Stack:
        return self.stacks[self.blueprint.decoder.prefix]

    @cached_property
    def tower(self) -> Stack | None:
        """The vision tower, or the deepest of them."""
        towers = (self.stacks[x.prefix] for x in self.blueprint.stacks if x.modality == "vision")
        return max(towers, key=lambda stack: stack.layers, default=None)

    @property
    def tower_sizes(self) -> tuple[int, ...]:
        """Its hidden size, and the width of its MLP."""
        return (self.tower.hidden, self.widths.get(TOWER_WIDTH, 0)) if self.tower else ()

    @cached_property
    def experts(self) -> int:
        """In one layer."""
        return 1 + max(-1 if x.expert is None else x.expert for x in self.linears.values())

    @cached_property
    def embedding_tensor(self) -> str:
        """The table of token embeddings, or the first of its stored parts."""
        return self.spelled(f"{self.blueprint.modules.embeddings}.weight")

    @property
    def embeddings(self) -> str:
        return self.embedding_tensor.rpartition(".")[0]

    @cached_property
    def head(self) -> str:
        """Empty for a model without one. A tied head is named as it would be stored."""
        if (head := self.blueprint.modules.head) is None:
            return ""
        if names := self.stored.get(f"{head}.weight"):
            return names[0].rpartition(".")[0]
        root = self.decoder.prefix.partition(".")[0]
        return beside if self.naming.neutral(beside := f"{root}.{head}") == head else head

    @cached_property
    def attention(self) -> dict[str, Attention]:
        """The decoder's, by module. Linear attention is not meant."""
        return dict(self._attention.values())

    @cached_property
    def attention_names(self) -> dict[str, str]:
        """The name on disk of each module of `attention`, by its name in transformers."""
        return {built: name for built, (name, _) in self._attention.items()}

    @cached_property
    def _attention(self) -> dict[str, tuple[str, Attention]]:
        found = {}
        for block, (stack, kind) in self.blueprint.blocks.items():
            for path, attention in kind.attention.items() if stack.modality == "text" else ():
                inside = (x for x in kind.roles if x.rpartition(".")[0] == path)
                stored = filter(None, (self.stored.get(f"{block}.{x}.weight") for x in inside))
                owners = (names[0].rsplit(".", 2)[0] for names in stored)
                name = next(owners, f"{self.block_name(block)}.{path}")
                found[f"{block}.{path}"] = name, attention
        return found

    @cached_property
    def attention_modules(self) -> list[str]:
        """Those with a KV cache. An encoder that generates nothing has none."""
        may_be_causal = self.decoder.settings.get("is_causal") is not False
        return [
            k for k, x in self.attention.items() if self.head or (x.is_causal and may_be_causal)
        ]

    @property
    def is_mla(self) -> bool:
        return any(x.latent for x in self.attention.values())

    @property
    def why_no_kv_scales(self) -> str | None:
        """Why no scales for an fp8 cache can be calibrated, if none can."""
        cached = [self.attention[name] for name in self.attention_modules]
        reasons = {
            f"cannot be run: {self.blueprint.why_guessed}": self.blueprint.why_guessed,
            "has no attention with a KV cache": not cached,
            "caches a latent (MLA), for which qconvert has no scales": self.is_mla,
            "has attention code that hides its keys": not all(x.is_observable for x in cached),
        }
        return next((f"this model {why}" for why, holds in reasons.items() if holds), None)

    @cached_property
    def fused_groups(self) -> dict[str, list[Linear]]:
        """The linears that a server joins into one matrix, in its order, by that matrix's name."""
        return grouped(self.linears.values(), lambda x: x.fused_name)

    @cached_property
    def served_groups(self) -> dict[str, list[Linear]]:
        """The fused groups, with the first expert of a layer standing for them all."""
        return grouped((x for x in self.linears.values() if not x.expert), lambda x: x.fused_name)

    @cached_property
    def by_block(self) -> dict[str, list[Linear]]:
        return grouped(self.linears.values(), lambda x: x.block)

    def block_name(self, built: str) -> str:
        prefix, _, layer = built.rpartition(".")
        return f"{self.stacks[prefix].prefix}.{layer}"

    def spelled(self, built: str) -> str:
        """The stored name of one of the model's tensors. For one that is absent, the likeliest."""
        if names := self.stored.get(built):
            return names[0].removesuffix("_packed")
        if like := self._examples.get(_NUMBER.sub("N", built)):
            numbers = iter(_NUMBER.findall(built))
            return _NUMBER.sub(lambda found: next(numbers, found[0]), like)
        place = split_block_name(built)
        if place and place.prefix in self.stacks:
            return f"{self.block_name(place.block)}.{place.path}"
        # As the blocks beside it are spelled.
        for prefix, stack in self.stacks.items():
            owner, _, run = prefix.rpartition(".")
            if is_within(built, owner) and stack.prefix.endswith(run):
                return stack.prefix.removesuffix(run) + built.removeprefix(f"{owner}.")
        return built

    @cached_property
    def _examples(self) -> dict[str, str]:
        pairs = self.stored.items()
        return {_NUMBER.sub("N", built): names[0].removesuffix("_packed") for built, names in pairs}

    def spellings(self, module: str) -> set[str]:
        """A stored module's own name, and those that it has in transformers."""
        place = self.naming.place(f"{module}.weight")
        built = (place.name, *place.targets) if place else ()
        return {module, *(name.removesuffix(".weight") for name in built)}

    def norm_before(self, linear: Linear) -> str | None:
        """The stored norm that gives its input, if only linear layers read that."""
        if not linear.role.norm:
            return None
        built = next(prefix for prefix, stack in self.stacks.items() if stack is linear.stack)
        names = self.stored.get(f"{built}.{linear.layer}.{linear.role.norm}.weight")
        return names[0].removesuffix(".weight") if names and names[0].endswith(".weight") else None

    def expert_schemes(self, schemes: Mapping[str, Scheme]) -> set[Scheme | None]:
        """The schemes of the routed experts, with None if some are in 16 bits."""
        leaders = (group[0] for group in self.served_groups.values())
        return {schemes.get(x.name) for x in leaders if x.expert == 0}

    def shape_of(self, module: str) -> tuple[int, ...]:
        linear = self.linears.get(module)
        return (linear.rows, linear.columns) if linear else self.other_matrices[module]

    def stack_of(self, name: str) -> Stack | None:
        """The run of blocks that a tensor or a module lies in."""
        if linear := self.linears.get(name):
            return linear.stack
        place = split_block_name(f"{name}.weight")  # a block's own name counts too
        return self._by_prefix.get(place.prefix) if place else None

    @cached_property
    def _by_prefix(self) -> dict[str, Stack]:
        return {stack.prefix: stack for stack in self.stacks.values()}

    def is_speculative(self, name: str) -> bool:
        """Whether it belongs to a layer that only speculative decoding loads."""
        place = split_block_name(name)
        if place and place.prefix == self.decoder.prefix:
            return place.layer >= self.decoder.layers
        return is_mtp(name) and not self.naming.place(name)

    def is_multimodal(self, name: str) -> bool:
        """Whether it lies in a tower, or between a tower and the decoder."""
        if stack := self.stack_of(name):
            return stack.is_tower
        return self.naming.multimodal_part(name) is not None

    def in_copied_tower(self, name: str) -> bool:
        """Whether it lies in a block that no plan quantizes, as those of an audio tower."""
        stack = self.stack_of(name)
        others = (x.prefix for x in self.blueprint.stacks if x.modality == "other")
        return any(self.stacks[prefix] is stack for prefix in others)

    def is_embedding(self, module: str) -> bool:
        return module == self.embeddings or self.naming.neutral(module) in self.blueprint.lookups

    def unknown_matrices(self) -> list[str]:
        """The matrices in the decoder's blocks that have no role. Convolutions are not meant."""
        in_decoder = (x for x in self.other_matrices if (s := self.stack_of(x)) and not s.is_tower)
        return [x for x in in_decoder if not self.is_speculative(x) and self._is_unknown(x)]

    def _is_unknown(self, module: str) -> bool:
        place = self.naming.place(f"{module}.weight") or self.naming.place(module)
        built = place and split_block_name(place.targets[0].removesuffix(".weight"))
        if not built or built.block not in self.blueprint.blocks:
            return self.other_matrices[module][1] > 1 and not self.naming.is_passed_over(module)
        kind, path = self.blueprint.blocks[built.block][1], split_expert(built.path)[0]
        is_unsplit = path.rpartition(".")[0] in kind.experts
        has_role = path in kind.roles and kind.roles[path].is_transposed
        return path in kind.unknown or is_unsplit or has_role

    def group_of(self, module: str) -> str:
        """The group of layers that a plan lists any module under."""
        if linear := self.linears.get(module):
            return linear.role.group
        if self.is_speculative(module):
            return "MTP layers"
        if self.is_multimodal(module):
            return "projector, rest of tower"
        return (
            "embeddings and head" if module == self.head or self.is_embedding(module) else "other"
        )

    def with_widths(self, widths: Mapping[str, int]) -> "Layout":
        def widened(linear: Linear) -> Linear:
            if linear.width_key is None or linear.width_key not in widths:
                return linear
            size = linear.split_size // self.widths[linear.width_key] * widths[linear.width_key]
            if linear.role.split == "rows":
                return linear._replace(rows=size)
            return linear._replace(columns=size)

        if not widths:
            return self
        linears = {name: widened(linear) for name, linear in self.linears.items()}
        return replace(self, widths={**self.widths, **widths}, linears=linears)


_Item = TypeVar("_Item")


def grouped(items: Iterable[_Item], key: Callable[[_Item], str]) -> dict[str, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
