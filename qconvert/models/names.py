"""Tensor names. One module has three spellings: on disk, in transformers and in vLLM."""

import re
from collections.abc import Iterable
from typing import NamedTuple

Renames = tuple[tuple[str, str], ...]  # a prefix, and what a server puts in its place

DECODER_PREFIXES = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "model.text_model.layers",
)
TOWER_ROOTS = ("visual", "vision_tower", "vision_model")

_IN_BLOCK = re.compile(r"(.*?\.(?:layers|blocks))\.(\d{1,6})\.(.+)")
_TOWER = re.compile(rf"(?:model\.)?({'|'.join(TOWER_ROOTS)})\.")
_WRAPPERS = {"model", "language_model", "text_model", "vision_model"}
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class InBlock(NamedTuple):
    prefix: str
    layer: int
    path: str


def split_block_name(name: str) -> InBlock | None:
    """`model.layers.3.mlp.up_proj` gives `("model.layers", 3, "mlp.up_proj")`."""
    found = _IN_BLOCK.fullmatch(name)
    return InBlock(found[1], int(found[2]), found[3]) if found else None


def block_of(name: str) -> str:
    """The block that a module lies in, or else its own name."""
    place = split_block_name(f"{name}.weight")
    return f"{place.prefix}.{place.layer}" if place else name


def tower_root(name: str) -> str | None:
    """The vision tower's own name, if `name` lies in it."""
    found = _TOWER.match(name)
    return found[1] if found else None


def is_mtp(name: str) -> bool:
    """Some families store their multi-token-prediction layers after the last block instead."""
    return name.startswith(("mtp.", "model.mtp"))


def neutral_name(name: str) -> str:
    """The same for all spellings, so that a checkpoint can be matched with its reference."""
    found = _TOWER.match(name)
    parts = name[found.end() if found else 0 :].split(".")
    kept = [_MIXTRAL.get(part, part) for part in parts if part not in _WRAPPERS]
    return ".".join(["tower", *kept] if found else kept)


def spellings(name: str) -> set[str]:
    """The names that a module on disk may have in transformers, of this version or an older."""
    plain = neutral_name(name)
    if root := tower_root(name):
        rest = plain.removeprefix("tower.")
        inner = (f"{root}.{rest}", f"{root}.vision_model.{rest}")
        return {name, *inner, *(f"model.{x}" for x in inner)}
    return {name, *(f"{prefix.removesuffix('layers')}{plain}" for prefix in DECODER_PREFIXES)}


def by_neutral_name(names: Iterable[str]) -> dict[str, str]:
    return {neutral_name(name): name for name in names}
