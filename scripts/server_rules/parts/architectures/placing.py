"""Where a loader puts each tensor of a tiny model, in 16 bits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from qconvert.servers.vllm.architectures.names import (
    is_same_but_for_wrappers,
    pattern_of,
    without_wrappers,
)

from . import stand_ins
from .build import Built, load

_NESTINGS = ("", "model.", "language_model.", "language_model.model.", "model.language_model.")
_EXPERT_NUMBER = re.compile(r"\.\d+\.\w+\.(weight|bias)$")


@dataclass
class Destination:
    """One module of vLLM's, the tensors that fill it, and its parameters once they have."""

    name: str
    module: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    expected: dict[str, Tensor] = field(default_factory=dict)
    # For each form in which its matrices may be stored, the schemes that then load rightly.
    loads: dict[tuple[str, ...], list[str]] = field(default_factory=lambda: defaultdict(list))
    tried: list[str] = field(default_factory=list)
    apart: dict[str, str] = field(default_factory=dict)

    @property
    def is_experts(self) -> bool:
        return isinstance(self.module, RoutedExperts)

    @property
    def matrices(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors.items() if _is_matrix(name, x)}


def _is_matrix(name: str, tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not name.endswith("bias")


def stored_tensors(folder: Path) -> tuple[dict[str, Tensor], Mapping[str, int]]:
    """Random tensors, for the first block of each kind and for all that is outside the blocks.

    With them, the number of blocks under each root.
    """
    shapes: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                found = re.match(r".*?\.\d+\.", name)
                shapes[found[0] if found else ""][name] = shard.get_slice(name).get_shape()
    seen, tensors = set[str](), dict[str, Tensor]()
    for block in sorted(shapes):
        if not (patterns := set(map(pattern_of, shapes[block]))) <= seen:
            seen |= patterns
            tensors |= {name: stand_ins.signs(shape) for name, shape in shapes[block].items()}
    return tensors, Counter(block.rsplit(".", 2)[0] for block in shapes)


def place(
    built: Built, stored: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, dict[str, int]], set[str]]:
    """The tensors under names that the loader takes, where each lands, and the names it refuses.

    transformers saves some families under other wrappers than their makers did.
    """
    for parameter in built.model.parameters():
        parameter.data.zero_()
    whole = load(built, stored.items())
    tensors, places, unknown = {}, {}, set()
    for name, tensor in stored.items():
        if whole.places[name] or not whole.error:
            tensors[name], places[name] = tensor, whole.places[name]
            continue
        tries = [(spelling, tensor) for spelling in (name, *_other_spellings(built, name))]
        for spelling, value in [*tries, (name, tensor.mT)] if tensor.ndim == 3 else tries:
            alone = load(built, [(spelling, value)])
            if spelling == name and not (alone.error or alone.places[name]):
                break  # it is passed over
            if alone.places[spelling]:
                tensors[spelling], places[spelling] = value, alone.places[spelling]
                if spelling != name and ".#." in pattern_of(name):
                    unknown.add(pattern_of(name).partition(".#.")[0])
                break
    return tensors, places, unknown


def own_stacks(built: Built) -> dict[str, Tensor]:
    """One layer's experts under vLLM's own names, for a loader that took none of those stored."""
    stacks = [x for x in built.parameters().items() if x[0].endswith((".w13_weight", ".w2_weight"))]
    return {x.replace(".routed_experts", ""): stand_ins.signs(y.shape) for x, y in stacks[:2]}


def _other_spellings(built: Built, name: str) -> Iterator[str]:
    found = re.match(r"(.*?)(\.\d+\..*)", name) or re.match(r"(.*)(\..*)", name)
    if found:
        owners = (x for x, _ in built.model.named_modules())
        for owner in (x for x in owners if is_same_but_for_wrappers(x, found[1])):
            yield from (f"{parent}{owner}{found[2]}" for parent in ("", "model."))
    yield f"thinker.{name}"


def refused_roots(built: Built, destinations: list[Destination]) -> Iterator[str]:
    """The other ways to nest each run of blocks, under which its tensors do not arrive."""
    firsts: dict[str, tuple[str, Tensor]] = {}
    for name, tensor in (pair for x in destinations for pair in x.matrices.items()):
        found = re.match(r"(.*?)(\.\d+\..*)", name)
        if found and found[1] not in firsts and load(built, [(name, tensor)]).places[name]:
            firsts[found[1]] = found[2], tensor
    for root, (rest, tensor) in firsts.items():
        first, _, inner = (core := without_wrappers(root)).partition(".")
        cores = (core, f"{first}.vision_model.{inner}", inner) if inner else (core,)
        for other in sorted({x + y for x, y in product(_NESTINGS, cores)} - firsts.keys()):
            if not load(built, [(other + rest, tensor)]).places[other + rest]:
                yield other


def find_destinations(
    built: Built, tensors: Mapping[str, Tensor], places: Mapping[str, Mapping[str, int]]
) -> list[Destination]:
    found: dict[str, Destination] = {}
    for name in sorted(tensors, key=lambda x: min(places[x].values(), default=0)):
        for parameter in places[name]:
            owner, module = parameter.rpartition(".")[0], built.owner(parameter)
            if isinstance(module, LinearBase | RoutedExperts):
                found.setdefault(owner, Destination(owner, module)).tensors[name] = tensors[name]
    kinds: dict[tuple[str, ...], Destination] = {}
    for each in found.values():
        each.expected = {x: y.detach().float() for x, y in each.module.named_parameters()}
        key = (pattern_of(each.name), *sorted(set(map(pattern_of, each.tensors))))
        kinds.setdefault(key, each)
    return [x for x in kinds.values() if x.matrices]


def experts_parent(destination: Destination) -> str:
    name = next(iter(destination.matrices))
    if _EXPERT_NUMBER.search(name) and destination.tensors[name].ndim == 2:
        return _EXPERT_NUMBER.sub("", name)
    return name.removesuffix(".weight").rpartition(".")[0]
