"""A model's layout: the linear layers of its blocks, how a server fuses them, and all the rest."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from qconvert.formats.schemes import Scheme
from qconvert.models import roles
from qconvert.models.names import is_mtp, split_block_name, tower_root
from qconvert.models.roles import Role

HEAD = "lm_head"
TOWER_WIDTH = "vision_config.intermediate_size"

_PROJECTOR = re.compile(r"(model\.)?(multi_modal_projector|connector|mm_projector|image_newline)")


class UnsupportedLayout(ValueError):
    """The model is not one whose matrices qconvert can account for."""


@dataclass(frozen=True, eq=False)
class Stack:
    """A run of blocks: the decoder, or a vision tower. `settings` is its part of the config."""

    prefix: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    roles: Mapping[str, Role]
    settings: Mapping[str, Any]

    @property
    def is_tower(self) -> bool:
        return self.roles is roles.TOWER


class Linear(NamedTuple):
    """`path` is its name in a block, with `E` for the expert's number.

    `width_key` is the key of the config that sets its MLP's width, where one does.
    """

    name: str
    stack: Stack
    layer: int
    path: str
    role: Role
    rows: int
    columns: int
    expert: int | None = None
    width_key: str | None = None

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

    `widths` gives each `width_key` its value.
    """

    model_type: str
    decoder: Stack
    tower: Stack | None
    experts: int
    widths: dict[str, int]
    linears: dict[str, Linear]
    other_matrices: dict[str, tuple[int, ...]]

    @property
    def embeddings(self) -> str:
        return f"{self.decoder.prefix.removesuffix('layers')}embed_tokens"

    @property
    def head(self) -> str:
        return f"language_model.{HEAD}" if self.decoder.prefix.startswith("language_") else HEAD

    @property
    def is_mla(self) -> bool:
        return self.decoder.roles is roles.MLA_DECODER

    @cached_property
    def attention_modules(self) -> list[str]:
        """Those with a KV cache: neither a tower's, nor linear attention."""
        layers = {x.layer for x in self.linears.values() if x.role.group == roles.ATTENTION}
        return [f"{self.decoder.prefix}.{layer}.self_attn" for layer in sorted(layers)]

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
        return grouped(self.linears.values(), lambda x: f"{x.stack.prefix}.{x.layer}")

    def expert_schemes(self, schemes: Mapping[str, Scheme]) -> set[Scheme | None]:
        """The schemes of the routed experts, with None if some are in 16 bits."""
        leaders = (group[0] for group in self.served_groups.values())
        return {schemes.get(x.name) for x in leaders if x.expert == 0}

    def shape_of(self, module: str) -> tuple[int, ...]:
        linear = self.linears.get(module)
        return (linear.rows, linear.columns) if linear else self.other_matrices[module]

    def is_speculative(self, name: str) -> bool:
        """Whether it belongs to a layer that only speculative decoding loads."""
        place = split_block_name(name)
        in_decoder = place is not None and place.prefix == self.decoder.prefix
        return is_mtp(name) or bool(place and in_decoder and place.layer >= self.decoder.layers)

    def is_visual(self, name: str) -> bool:
        """Whether it lies in the tower, or between the tower and the decoder."""
        return bool(tower_root(name) or _PROJECTOR.match(name))

    def unknown_matrices(self) -> list[str]:
        """The matrices in the decoder's blocks that have no role. Convolutions are not meant."""
        return [
            name
            for name, shape in self.other_matrices.items()
            if name.startswith(f"{self.decoder.prefix}.")
            and not (self.is_speculative(name) or (len(shape) == 3 and shape[1] == 1))
        ]

    def group_of(self, module: str) -> str:
        """The group of layers that a plan lists any module under."""
        if linear := self.linears.get(module):
            return linear.role.group
        if self.is_speculative(module):
            return "MTP layers"
        if module in (self.embeddings, self.head):
            return "embeddings and head"
        return "projector, rest of tower" if self.is_visual(module) else "other"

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


def grouped(linears: Iterable[Linear], key: Callable[[Linear], str]) -> dict[str, list[Linear]]:
    groups = defaultdict(list)
    for linear in linears:
        groups[key(linear)].append(linear)
    return dict(groups)
