"""compressed-tensors' `transform_config`: rotations in the weights, or around a layer as it runs.

Those in the weights leave no trace in the files. One that runs has a square matrix, which is
applied to each block of that many channels.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.json_files import Malformed, strings, typed

KEY = "transform_config"
SYLVESTER, RANDOM_MATRIX = "hadamard", "random-matrix"
KINDS = (SYLVESTER, "random-hadamard", RANDOM_MATRIX)
AROUND_LINEAR = ("input", "output")
IN_ATTENTION = ("q_attn", "k_cache")
_IN_WEIGHTS = ("weight_input", "weight_output")

# compressed-tensors refuses any other.
GROUP_KEYS = {"type", "apply", "randomize", "requires_grad", "head_dim", "precision"}
ENTRY_KEYS = {"targets", "location", "inverse", "ignore"}


@dataclass(frozen=True)
class Transform:
    """One entry of a group's `apply`. A `block` of 0 is the layer's whole width."""

    group: str
    kind: str
    location: str
    targets: tuple[str, ...]
    ignore: tuple[str, ...] = ()
    block: int = 0
    is_inverse: bool = False
    is_permuted: bool = False
    is_learnt: bool = False

    @property
    def is_online(self) -> bool:
        return self.location not in _IN_WEIGHTS

    @property
    def child(self) -> str:
        """The name of the submodule that holds its matrix, as `weight`."""
        return f"{self.group}_{self.location}"


def parse_transforms(raw: Mapping[str, Any]) -> tuple[Transform, ...]:
    """Takes a quantization config. Raises Malformed."""
    if not (config := typed(raw, KEY, dict, {})):
        return ()
    _refuse_other_keys(KEY, config, {"config_groups"})
    groups = typed(config, "config_groups", dict)
    return tuple(x for name in groups for x in _group(name, typed(groups, name, dict)))


def with_transforms(described: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """A quantization config that also declares `config`, which is a TransformConfig as JSON."""
    declaring = {**described, KEY: dict(config)}
    return declaring if parse_transforms(declaring) else dict(described)


def online(transforms: Iterable[Transform]) -> list[Transform]:
    return [x for x in transforms if x.is_online]


def _group(name: str, group: Mapping[str, Any]) -> Iterable[Transform]:
    where = f"{KEY}'s {name}"
    _refuse_other_keys(where, group, GROUP_KEYS)
    if (block := typed(group, "head_dim", int, 0)) < 1 and group.get("head_dim") is not None:
        raise Malformed(f"{where} cannot have head_dim {block}")
    for entry in typed(group, "apply", list, []):
        if not isinstance(entry, dict):
            raise Malformed(f"{where} applies {entry!r:.60}, which is not an object")
        _refuse_other_keys(where, entry, ENTRY_KEYS)
        location = typed(entry, "location", str)
        if location not in (*AROUND_LINEAR, *IN_ATTENTION, *_IN_WEIGHTS):
            raise Malformed(f"{where} cannot have location {location!r:.60}")
        yield Transform(
            group=name,
            kind=typed(group, "type", str),
            location=location,
            targets=_entries(entry, "targets", None),
            ignore=_entries(entry, "ignore", []),
            block=block,
            is_inverse=typed(entry, "inverse", bool, False),
            is_permuted=typed(group, "randomize", bool, False),
            is_learnt=typed(group, "requires_grad", bool, False),
        )


def _entries(entry: Mapping[str, Any], key: str, default: list[str] | None) -> tuple[str, ...]:
    return (entry[key],) if isinstance(entry.get(key), str) else (*strings(entry, key, default),)


def _refuse_other_keys(where: str, content: Mapping[str, Any], keys: set[str]) -> None:
    if unknown := sorted(content.keys() - keys):
        raise Malformed(f"{where} has the unknown key {unknown[0]!r:.60}")
