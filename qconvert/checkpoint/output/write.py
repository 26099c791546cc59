"""Writes a checkpoint whose tensors are known in advance, holding none of them. No torch."""

import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qconvert import rules
from qconvert.checkpoint.arrangement import AS_SEEN, Arrangement, Assembly
from qconvert.checkpoint.borrowed_files import CompletedLocation
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.header import Entry, build_header, natural_order
from qconvert.checkpoint.json_files import read_json, sync, write_json
from qconvert.checkpoint.loader_files import (
    STORAGE_SETTINGS,
    but_other_models,
    left_out,
    needed_files,
)
from qconvert.checkpoint.location import Location, list_files
from qconvert.checkpoint.output.permissions import restrict, spread_mode
from qconvert.checkpoint.output.redaction import find_secret, local_paths, public_content
from qconvert.checkpoint.output.work import Work
from qconvert.checkpoint.read import INDEX_FILE, SINGLE_FILE, Checkpoint
from qconvert.checkpoint.record import RECORD_FILE
from qconvert.findings import Finding
from qconvert.formats.schemes import TensorSpec
from qconvert.progress import say

# An interruption loses the shard that is being written, so they are small while they are few.
SHARD_BYTES = 10**9
_MANY_SHARDS = 64
_LARGEST_SHARD = 5  # times SHARD_BYTES
_SEALING_THREADS = 4
_HANDWRITTEN_BYTES = 1 << 20
_CHECKSUMS = "checksums"
_BLOCK_OR_EXPERT = re.compile(r".*\.\d+\.")


@dataclass
class _Shard:
    name: str
    entries: dict[str, Entry]
    missing: dict[str, int]  # bytes, of each tensor that is not whole
    is_taken_over: bool = False


class ShardWriter:
    """Takes tensors, or pieces of them, in any order and from any thread. Use `writing`.

    A whole shard is summed and flushed in the background, and only then gets its name.
    """

    def __init__(
        self,
        work: Work,
        specs: Mapping[str, TensorSpec],
        arrangement: Arrangement,
        pool: ThreadPoolExecutor,
        resume: bool,
    ) -> None:
        self.specs, self._stored = specs, arrangement.stored_specs(specs)
        self._arrangement, self._assembly = arrangement, Assembly(arrangement, specs)
        self._work, self._pool = work, pool
        self._counting, self._noting = threading.Lock(), threading.Lock()
        self._sealing: list[Future[None]] = []
        self._checksums: dict[str, str] = {}
        earlier = (work.read_note(_CHECKSUMS) if resume else None) or {}
        groups = _split(self._stored)
        names = [f"model-{x + 1:05}-of-{len(groups):05}.safetensors" for x in range(len(groups))]
        names = names if len(groups) > 1 else [SINGLE_FILE]
        for stale in {x.name for x in work.checkpoint.glob("model*.safetensors")} - set(names):
            (work.checkpoint / stale).unlink()
        (work.checkpoint / INDEX_FILE).unlink(missing_ok=True)  # it may list other shards
        self._shards = list(pool.map(self._begin, names, groups, map(earlier.get, names)))
        self._shard_of = {name: shard for shard in self._shards for name in shard.entries}
        if self._checksums:
            say(f"  {len(self._checksums)} of {len(groups)} shards are finished already")

    def lacks(self, name: str) -> bool:
        name = self._arrangement.stored_name(name)
        return name in self._shard_of[name].missing

    def shard_name(self, name: str) -> str:
        return self._shard_of[self._arrangement.stored_name(name)].name

    def put(self, name: str, values: np.ndarray, start: int = 0) -> None:
        """`start` counts bytes. What an earlier run has finished is left as it is."""
        stored = self._arrangement.stored_name(name)
        if self._shard_of[stored].is_taken_over or not values.size:
            return
        if name not in self._arrangement.pieces:
            self._put_stored(name, values, start)
        elif ready := self._assembly.add(name, values, start):
            self._put_stored(stored, *ready)

    def _put_stored(self, name: str, values: np.ndarray, start: int) -> None:
        shard = self._shard_of[name]
        entry = shard.entries[name]
        if values.nbytes > min(shard.missing.get(name, 0), entry.spec.nbytes - start):
            raise ValueError(f"{name} is given twice, or is larger than planned: {entry.spec}")
        _write_at(self._unfinished(shard.name), values, entry.offset + start)
        with self._counting:
            shard.missing[name] -= values.nbytes
            if not shard.missing[name]:
                del shard.missing[name]
            if not shard.missing:
                for sealing in filter(Future.done, self._sealing):
                    sealing.result()  # a full disk should not wait for the last shard
                self._sealing.append(self._pool.submit(self._seal, shard.name))

    def finish(self) -> None:
        if unwritten := [name for shard in self._shards for name in shard.missing]:
            raise ValueError(f"{len(unwritten)} planned tensors were not written: {unwritten[0]}")
        for sealing in self._sealing:
            sealing.result()
        self._work.note(_CHECKSUMS, dict(sorted(self._checksums.items())))
        if len(self._shards) > 1:
            metadata = {"total_size": sum(spec.nbytes for spec in self.specs.values())}
            weight_map = {name: self._shard_of[name].name for name in self._stored}
            index = {"metadata": metadata, "weight_map": weight_map}
            write_json(self._work.checkpoint / INDEX_FILE, index)

    def _begin(self, name: str, specs: dict[str, TensorSpec], noted: str | None) -> _Shard:
        header, entries = build_header(specs)
        path = self._work.checkpoint / name
        if noted and _starts_with(path, header) and checksum(path) == noted:
            self._checksums[name] = noted
            return _Shard(name, entries, {}, is_taken_over=True)
        path.unlink(missing_ok=True)
        self._unfinished(name).touch(self._work.checkpoint.stat().st_mode & 0o666)
        self._unfinished(name).write_bytes(header)
        return _Shard(name, entries, {k: spec.nbytes for k, spec in specs.items() if spec.nbytes})

    def _seal(self, name: str) -> None:
        path = self._unfinished(name)
        with ThreadPoolExecutor(1) as disk:
            flushing = disk.submit(sync, path)
            found = checksum(path)
            flushing.result()
        with self._noting:
            self._checksums[name] = found
            self._work.note(_CHECKSUMS, self._checksums)
        path.rename(self._work.checkpoint / name)

    def _unfinished(self, name: str) -> Path:
        return self._work.checkpoint / f"{name}.unfinished"


@contextmanager
def writing(
    work: Work,
    specs: Mapping[str, TensorSpec],
    arrangement: Arrangement = AS_SEEN,
    resume: bool = True,
) -> Iterator[ShardWriter]:
    """`resume` is for a method whose new tensors are sure to fit those that it wrote before."""
    with ThreadPoolExecutor(_SEALING_THREADS) as pool:
        ordered = {name: specs[name] for name in sorted(specs, key=natural_order)}
        writer = ShardWriter(work, ordered, arrangement, pool, resume)
        yield writer
        writer.finish()


def written_checksums(work: Work) -> dict[str, str]:
    return work.read_note(_CHECKSUMS) or {}


def _write_at(path: Path, values: np.ndarray, offset: int) -> None:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    file = os.open(path, os.O_WRONLY)
    try:
        while data:  # one call writes at most 2 GiB
            count = os.pwrite(file, data, offset)
            data, offset = data[count:], offset + count
    finally:
        os.close(file)


def _starts_with(path: Path, header: bytes) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _split(specs: Mapping[str, TensorSpec]) -> list[dict[str, TensorSpec]]:
    """Shards in the given order. A block, or an expert, stays in one: its parts share scales."""
    total = sum(spec.nbytes for spec in specs.values())
    limit = min(max(total // _MANY_SHARDS, SHARD_BYTES), _LARGEST_SHARD * SHARD_BYTES)
    units: dict[str, dict[str, TensorSpec]] = {}
    for name, spec in specs.items():
        numbered = _BLOCK_OR_EXPERT.match(name)
        units.setdefault(numbered[0] if numbered else name.rpartition(".")[0], {})[name] = spec
    shards: list[dict[str, TensorSpec]] = [{}]
    held = 0
    for unit in units.values():
        size = sum(spec.nbytes for spec in unit.values())
        if held and size and held + size > limit:
            shards.append({})
            held = 0
        shards[-1] |= unit
        held += size
    return shards


def carried_files(source: Checkpoint) -> list[str]:
    """The tokenizer, templates, licence and the like."""
    return [file for file in source.side_files() if file not in STORAGE_SETTINGS]


def copy_side_files(source: Checkpoint, folder: Path, files: Iterable[str] | None = None) -> None:
    """`folder` becomes as private as the source is."""
    root, files = source.location.root, carried_files(source) if files is None else list(files)
    roots = [root]
    if isinstance(source.location, CompletedLocation):
        roots.append(source.location.tokenizer.root)
    weights = [root / file for file in ("config.json", *set(source.shard_of.values()))]
    if merge := source.merge:
        roots.append(merge.adapter.root)
        weights += (merge.adapter.root / file for file in merge.files)
    restrict(folder, [*roots, *weights, *map(source.location.path, files)])
    known = local_paths(None, *map(str, roots), str(Path.home()))
    for file in files:
        copy, content = folder / file, public_content(source.location.path(file), known)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            copy.write_bytes(content)
        else:
            shutil.copyfile(content, copy)
        sync(copy)
        if copy.stat().st_size <= _HANDWRITTEN_BYTES and (secret := find_secret(file, copy, known)):
            say(f"  {secret}, and is needed as it is: take that out before you publish it")
    spread_mode(folder)


def note_left_out(source: Checkpoint, may_fetch: bool = True) -> list[Finding]:
    """Which of its files an output does not get. To know them all, some must be read."""
    is_readable = may_fetch or not source.location.revision
    taken = carried_files(source) if is_readable else but_other_models(source.location)
    rewritten = ("config.json", INDEX_FILE, RECORD_FILE, *set(source.shard_of.values()))
    if not (others := left_out(source.location, {*rewritten, *taken})):
        return []
    message = f"left out of the output, since no loader needs them: {others}"
    return [rules.finding("files-left-out", source.name, message)]


def drop_unneeded(folder: Path) -> None:
    """From unfinished work, into which the first release copied all of the source's files."""
    location, config = Location(str(folder), folder, list_files(folder)), folder / "config.json"
    needed = needed_files(location, read_json(config)) if config.exists() else []  # copied anew
    for file in set(location.files) - {*needed, INDEX_FILE, RECORD_FILE}:
        if "/" in file or not file.endswith(".safetensors"):
            (folder / file).unlink()
    for inner in sorted(filter(Path.is_dir, folder.rglob("*")), reverse=True):
        if not any(inner.iterdir()):
            inner.rmdir()
