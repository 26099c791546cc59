"""A fleet: the GPUs that `--target h100,a100` names, all of which are to serve one checkpoint."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qconvert.errors import QconvertError
from qconvert.targets.gpus import (
    TARGETS,
    Target,
    card_name,
    find_target,
    is_same_gpu,
    parse_target,
    usable_memory,
)

AUTO = "auto"


@dataclass(frozen=True)
class Member:
    """`name` is a card's or the architecture's, in one spelling, which `--target` takes too."""

    target: Target
    name: str
    memory: int | None

    @property
    def label(self) -> str:
        return label_of(self.name, self.target.name)


def label_of(name: str, architecture: str) -> str:
    return name if name.startswith(architecture) else f"{name} ({architecture})"


def split_targets(text: str) -> list[str]:
    """Cards' names have spaces, so a space parts only words that each name a GPU."""
    names = []
    for part in filter(None, map(str.strip, re.split(r"[,;+]", text))):
        words = part.split()
        is_list = not find_target(part) and all(is_auto(x) or find_target(x) for x in words)
        names += words if is_list else [part]
    if not names:
        raise QconvertError(f"--target {text!r} names no GPU", "give one or more: h100,a100")
    return names


def is_auto(name: str) -> bool:
    return name.lower() == AUTO


def fleet_of(names: Iterable[str]) -> tuple[Member, ...]:
    """In one order, however they were listed. An architecture adds nothing to a card of its own.

    A GPU without bfloat16 comes first, so the first member's types are those that all have.
    """
    members = {Member(parse_target(x), card_name(x), usable_memory(x)) for x in names}
    with_card = {x.target for x in members if x.memory}
    kept = (x for x in members if x.memory or x.target not in with_card)
    order = list(TARGETS.values()).index
    return tuple(sorted(kept, key=lambda x: (x.target.has_bf16, order(x.target), x.memory, x.name)))


def architectures(fleet: Iterable[Member]) -> list[Target]:
    return list(dict.fromkeys(x.target for x in fleet))


def fleet_name(fleet: Iterable[Member]) -> str:
    """As a report and a record give it: `sm80,sm90`."""
    return ",".join(x.name for x in architectures(fleet))


def target_name(text: str) -> str:
    """`fleet_name` for a list as it was typed. `auto` stays, since another machine may run it."""
    names = split_targets(text)
    named = architectures(fleet_of(x for x in names if not is_auto(x)))
    return ",".join([AUTO] * any(map(is_auto, names)) + [x.name for x in named])


def in_file_name(name: str) -> str:
    """A Hub repository's name may hold neither a comma nor a plus."""
    return name.replace(",", "-")


def listing(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def is_same_fleet(one: str, other: str) -> bool:
    """As typed, and in any order."""
    ours, theirs = split_targets(one), split_targets(other)
    pairs = (ours, theirs), (theirs, ours)
    return all(any(is_same_gpu(x, y) for y in known) for names, known in pairs for x in names)
