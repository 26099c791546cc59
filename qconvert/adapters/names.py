"""Finds the tensor of a model that an adapter's name means, however either of them spells it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qconvert.models.blueprint import Experts
from qconvert.models.names import Naming, split_block_name
from qconvert.models.roles import GATED

_STACKS = {"gate_up_proj": GATED[:2], "up_proj": GATED[1:2], "down_proj": GATED[2:]}


class Part(NamedTuple):
    """The `rows` of an adapter's update that belong to the tensor `name`, of expert `item`."""

    name: str
    rows: slice
    item: int | None = None


@dataclass(frozen=True)
class Model:
    """Tensors have their neutral names. `stored` gives the shapes of those that are not built."""

    name: str
    naming: Naming
    stored: Mapping[str, tuple[int, ...]]

    def find(self, name: str) -> str | None:
        for spelling in self._spellings(name):
            if spelling in self.naming.blueprint.tensors:
                return spelling
            if (place := self.naming.place(spelling)) and self.shape(place.name):
                return place.name
        return None

    def shape(self, name: str) -> tuple[int, ...] | None:
        if (built := self.naming.blueprint.tensors.get(name)) is not None:
            return built
        if expert := self.expert(name):
            _, form, leaf = expert
            matrix = (form.width, form.hidden)[:: -1 if leaf == GATED[2] else 1]
            return matrix[: 1 if name.endswith(".bias") else 2]
        return self.stored.get(name)

    def expert(self, name: str) -> tuple[str, Experts, str] | None:
        """Of one expert's tensor: the module of all the experts, their form, and its leaf."""
        module, *rest = name.rsplit(".", 3)
        form = self.naming.blueprint.experts.get(module)
        return (module, form, rest[1]) if form and len(rest) == 3 and rest[0].isdecimal() else None

    def stack(self, name: str) -> Experts | None:
        """The form of the experts whose matrices a built tensor holds."""
        module, _, leaf = name.rpartition(".")
        return self.naming.blueprint.experts.get(module) if leaf in _STACKS else None

    def parts(self, name: str) -> list[Part]:
        """A stack is taken apart, so that each part is one linear layer's."""
        if not (form := self.stack(name)):
            return [Part(name, slice(None))]
        module, _, leaf = name.rpartition(".")
        leaves, found = _STACKS[leaf], []
        for at, part in enumerate(leaves):
            rows = slice(at * form.width, (at + 1) * form.width)
            rows = slice(at, None, len(leaves)) if form.is_interleaved else rows
            rows = rows if len(leaves) > 1 else slice(None)
            found += [Part(f"{module}.{x}.{part}.weight", rows, x) for x in range(form.number)]
        return found

    def is_transposed(self, name: str) -> bool | None:
        """Whether a matrix is `[in, out]`, as Conv1D's is. None if the trace did not see it."""
        blueprint, place = self.naming.blueprint, split_block_name(name)
        if not place or place.block not in blueprint.blocks or blueprint.why_guessed:
            return None
        role = blueprint.blocks[place.block][1].roles.get(place.path.removesuffix(".weight"))
        return role.is_transposed if role else None

    def parameters(self, module: str) -> list[str]:
        """The leaves of a module's own matrices and stacks, in the order in which it has them."""
        found = (self._leaves.get(x) for x in self._spellings(module))
        neutral = self.naming.neutral(f"{module}.").removesuffix(".")
        return next(filter(None, found), self._leaves.get(neutral, []))

    @cached_property
    def _leaves(self) -> dict[str, list[str]]:
        leaves: dict[str, list[str]] = {}
        for name, shape in self.naming.blueprint.tensors.items():
            module, _, leaf = name.rpartition(".")
            if len(shape) > 1:
                leaves.setdefault(module, []).append(leaf)
        return leaves

    def _spellings(self, name: str) -> Iterator[str]:
        """It may have been trained on the model without its head, or without its tower."""
        blueprint = self.naming.blueprint
        yield name
        yield f"{blueprint.base_prefix}.{name}"
        if blueprint.multimodal:
            yield f"{blueprint.decoder.prefix.rpartition('.')[0]}.{name.removeprefix('model.')}"
