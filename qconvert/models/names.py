"""Tensor names. One module has three spellings: on disk, in transformers and in the server."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from qconvert.models.blueprint import Blueprint, Renaming
from qconvert.models.roles import GATED

_IN_BLOCK = re.compile(r"(.*?)\.(\d{1,6})\.(.+)")
_OF_EXPERT = re.compile(r"(.*experts)\.(\d{1,6})\.(\w+)\.(\w+)")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d{1,6}(?=\.)")
_NUMBERED_LEAVES = dict(zip(("w1", "w3", "w2"), GATED, strict=True))  # servers take these too
_MTP = re.compile(r"(model\.)?mtp")


class InBlock(NamedTuple):
    prefix: str
    layer: int
    path: str

    @property
    def block(self) -> str:
        return f"{self.prefix}.{self.layer}"


def split_block_name(name: str) -> InBlock | None:
    """`model.layers.3.mlp.up_proj` gives `("model.layers", 3, "mlp.up_proj")`."""
    found = _IN_BLOCK.fullmatch(name)
    return InBlock(found[1], int(found[2]), found[3]) if found else None


def block_of(name: str) -> str:
    """The block that a module lies in, or else its own name."""
    place = split_block_name(f"{name}.weight")
    return place.block if place else name


def split_expert(path: str) -> tuple[str, int | None]:
    """`mlp.experts.7.up_proj` gives `("mlp.experts.E.up_proj", 7)`."""
    found = _EXPERT_NUMBER.search(path)
    if found is None:
        return path, None
    return f"{path[: found.start()]}E{path[found.end() :]}", int(found[0])


def is_mtp(name: str) -> bool:
    """Some families store their multi-token-prediction layers after the last block instead."""
    return bool(_MTP.match(name))


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


class Place(NamedTuple):
    """Where a stored tensor goes. It fills `targets`, alone or as part `branch` of a `rule`.

    `name` is the same for every spelling. One expert's matrix is named as if it were a module.
    """

    name: str
    targets: tuple[str, ...]
    rule: int | None = None
    branch: int = 0


class Naming:
    """Applies transformers' rules for stored names, as its `rename_source_key` does."""

    def __init__(self, blueprint: Blueprint, stored: Collection[str]) -> None:
        self.blueprint = blueprint
        self._rules = [_for_stored(rule, stored) for rule in blueprint.renamings]
        prefix = f"{blueprint.base_prefix}."
        self._is_bare = not any(name.startswith(prefix) for name in blueprint.tensors)
        # Only a part of a multimodal model may lack the prefix that other tensors have.
        self._adds_prefix = blueprint.multimodal or not any(x.startswith(prefix) for x in stored)
        self._places: dict[str, Place | None] = {}
        self._experts: dict[tuple[str, str], list[tuple[str, str]]] = {}

    def place(self, name: str) -> Place | None:
        """None if the model has no such tensor. Codes count as the weight that they stand for."""
        name = name.removesuffix("_packed") if name.endswith(".weight_packed") else name
        if (found := _OF_EXPERT.fullmatch(name)) and (owners := self._owners(found[1], found[3])):
            return self._expert_place(owners, int(found[2]), found[4])
        if name not in self._places:
            self._places[name] = self._place(name)
        return self._places[name]

    def neutral(self, name: str) -> str:
        """The same for all spellings of a tensor, a scale or a module with a weight."""
        if (place := self.place(name)) and not name.endswith("_packed"):
            return place.name
        if place := self.place(f"{name}.weight"):
            return place.name.removesuffix(".weight")
        module, _, suffix = name.rpartition(".")
        if place := self.place(f"{module}.weight"):
            return f"{place.name.removesuffix('.weight')}.{suffix}"
        return self._renamed(name)

    def by_neutral(self, names: Iterable[str]) -> dict[str, str]:
        return {self.neutral(name): name for name in names}

    def is_optional(self, built: str) -> bool:
        return any(re.search(pattern, built) for pattern in self.blueprint.optional)

    def is_passed_over(self, name: str) -> bool:
        """Whether transformers expects a stored tensor or module that it has no place for."""
        spellings = (name, f"{name}.weight", self._renamed(name))
        return any(re.search(x, y) for x in self.blueprint.passed_over for y in spellings)

    def multimodal_part(self, name: str) -> str | None:
        """The tower, projector or the like that a stored tensor or module lies in."""
        neutral, prefix = self.neutral(name), f"{self.blueprint.base_prefix}."
        spellings = (neutral, prefix + neutral, neutral.removeprefix(prefix))
        parts = self.blueprint.multimodal
        return next((part for part in parts for x in spellings if is_within(x, part)), None)

    def _renamed(self, name: str) -> str:
        for rule, pattern in self._rules:
            if not rule.operations and (found := _applied(rule, pattern, name)):
                name = found[0][found[1]]
        return name

    def _place(self, name: str) -> Place | None:
        renamed = self._renamed(name)
        place = Place(renamed, (renamed,))
        for number, (rule, pattern) in enumerate(self._rules):
            if rule.operations and (found := _applied(rule, pattern, renamed)):
                place = Place(renamed, tuple(found[0]), number, found[1])
                break
        return self._built(place) or self._built(Place(name, (name,)))

    def _built(self, place: Place) -> Place | None:
        """A model with a head loads the names of one without, and the other way round."""
        prefix, tensors = f"{self.blueprint.base_prefix}.", self.blueprint.tensors
        # transformers also takes the prefix twice, which no server does.
        strip = (lambda x: x.removeprefix(prefix)) if self._is_bare else str
        for spell in (strip, prefix.__add__ if self._adds_prefix else str, str):
            if spell(place.targets[0]) in tensors:
                targets = tuple(map(spell, place.targets))
                return place._replace(name=spell(place.name), targets=targets)
        return None

    def _owners(self, owner: str, leaf: str) -> list[tuple[str, str]]:
        """The modules that hold the experts stored under `owner`, each with the leaf's name."""
        if (owner, leaf) not in self._experts:
            part = _NUMBERED_LEAVES.get(leaf, leaf)
            # As one of them, as a stack, or as a stack beside the router.
            spellings = (
                *(f"{owner}.0.{x}.weight" for x in (leaf, "down_proj")),
                f"{owner}.down_proj",
                f"{owner.rpartition('.')[0]}.down_proj.weight",
            )
            places = filter(None, map(self._place, spellings))
            modules = ([x.rpartition(".")[0] for x in place.targets] for place in places)
            found = next((x for x in modules if x[0] in self.blueprint.experts), [])
            self._experts[owner, leaf] = [(x, part) for x in found if part in GATED]
        return self._experts[owner, leaf]

    def _expert_place(
        self, owners: list[tuple[str, str]], number: int, suffix: str
    ) -> Place | None:
        for module, part in owners:  # the numbers run on from one to the next
            experts = self.blueprint.experts[module]
            if number < experts.number + experts.identities:
                is_held = suffix == "weight" or (suffix == "bias" and experts.has_bias)
                name = f"{module}.{number}.{part}.{suffix}"
                is_held &= experts.has_gate or part != GATED[0]
                return Place(name, (name,)) if is_held else None
            number -= experts.number
        return None


def _for_stored(rule: Renaming, stored: Collection[str]) -> tuple[Renaming, re.Pattern[str]]:
    """A group, such as norm0 to norm1 and norm1 to norm2, holds only if the first is stored."""
    pattern = re.compile(rule.pattern)
    if len(rule.targets) > 1 and not rule.operations:
        matches = filter(None, (_applied(rule, pattern, name) for name in stored))
        if not any(branch == 0 for _, branch in matches):
            return rule._replace(scopes=[]), pattern
    return rule, pattern


def _applied(rule: Renaming, pattern: re.Pattern[str], name: str) -> tuple[list[str], int] | None:
    """The name under each of the rule's targets, and which of its sources matched."""
    scope = next((x for x in rule.scopes if name.startswith(x)), None)
    rest = name.removeprefix(scope or "")
    if scope is None or not (found := pattern.search(rest)):
        return None
    branch = next(key for key, text in found.groupdict().items() if text is not None)
    targets = (
        x.replace(r"\1", found[pattern.groupindex[branch] + 1]) if r"\1" in x else x
        for x in rule.targets
    )
    return [scope + rest.replace(found[0], x, 1) for x in targets], int(branch[1:])
