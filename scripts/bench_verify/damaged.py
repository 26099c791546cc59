"""A fault, and the copy of a sound checkpoint that it goes into."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file

from .corpus import SOUND, reference_of
from .files import INDEX, Tensors, read_json, write_json, write_shard


@dataclass
class Copy:
    """Its files are hard links: replace them, never write into them. Likewise its tensors."""

    folder: Path
    corpus: Path
    reference: Path
    tensors: Tensors
    shard_of: dict[str, str]
    places: list[str] = field(default_factory=list)  # a damage adds those that depend on the files


Damage = Callable[[Copy], None]


@dataclass(frozen=True)
class Fault:
    name: str
    base: str
    places: tuple[str, ...]  # naming any of these modules, files or keys is right
    damage: Damage
    tp: int = 1


def save_tensors(copy: Copy, before: Tensors) -> None:
    names = before.keys() | copy.tensors.keys()
    changed = {name for name in names if before.get(name) is not copy.tensors.get(name)}
    last = max(copy.shard_of.values())
    shard_of = {name: copy.shard_of.get(name, last) for name in copy.tensors}
    for shard in {copy.shard_of.get(name, last) for name in changed}:
        held = {k: v.clone() for k, v in copy.tensors.items() if shard_of[k] == shard}
        write_shard(copy.folder / shard, held)
    if changed and (copy.folder / INDEX).exists():  # so that the index gives nothing away
        index = read_json(copy.folder / INDEX) | {"weight_map": shard_of}
        index["metadata"]["total_size"] = sum(tensor.nbytes for tensor in copy.tensors.values())
        write_json(copy.folder / INDEX, index)


@contextmanager
def damaged(fault: Fault, corpus: Path) -> Iterator[Copy]:
    base = corpus / fault.base
    with tempfile.TemporaryDirectory(prefix=".damaged-", dir=corpus) as work:
        folder = Path(work, "checkpoint")
        no_record = shutil.ignore_patterns("qconvert.json")
        shutil.copytree(base, folder, ignore=no_record, copy_function=os.link)
        shards = {path.name: load_file(path) for path in sorted(base.glob("*.safetensors"))}
        before = {name: tensor for held in shards.values() for name, tensor in held.items()}
        shard_of = {name: shard for shard, held in shards.items() for name in held}
        reference = reference_of(SOUND[fault.base], corpus)
        copy = Copy(folder, corpus, reference, dict(before), shard_of, list(fault.places))
        fault.damage(copy)
        save_tensors(copy, before)
        yield copy
