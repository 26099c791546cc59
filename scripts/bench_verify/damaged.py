"""The copy of a sound checkpoint that a fault goes into."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file

from .files import INDEX, Tensors, read_json, write_json, write_shard


@dataclass
class Copy:
    """Its files are hard links: replace them, never write into them. Likewise its tensors."""

    folder: Path
    reference: Path
    tensors: Tensors
    shard_of: dict[str, str]
    places: list[str] = field(default_factory=list)  # at fault, beside the tensors that changed


Damage = Callable[[Copy], None]


def linked_copy(base: Path, folder: Path, reference: Path) -> Copy:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(base, folder, copy_function=os.link)
    shards = {path.name: load_file(path) for path in sorted(base.glob("*.safetensors"))}
    tensors = {name: tensor for held in shards.values() for name, tensor in held.items()}
    shard_of = {name: shard for shard, held in shards.items() for name in held}
    return Copy(folder, reference, tensors, shard_of)


def changed_tensors(copy: Copy, before: Tensors) -> list[str]:
    names = before.keys() | copy.tensors.keys()
    return sorted(name for name in names if before.get(name) is not copy.tensors.get(name))


def save_tensors(copy: Copy, before: Tensors) -> None:
    changed, last = changed_tensors(copy, before), max(copy.shard_of.values())
    shard_of = {name: copy.shard_of.get(name, last) for name in copy.tensors}
    for shard in {copy.shard_of.get(name, last) for name in changed}:
        held = {k: v.clone() for k, v in copy.tensors.items() if shard_of[k] == shard}
        write_shard(copy.folder / shard, held)
    if changed and (copy.folder / INDEX).exists():  # so that the index gives nothing away
        index = read_json(copy.folder / INDEX) | {"weight_map": shard_of}
        index["metadata"]["total_size"] = sum(tensor.nbytes for tensor in copy.tensors.values())
        write_json(copy.folder / INDEX, index)
