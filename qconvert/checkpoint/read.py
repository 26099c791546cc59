"""A checkpoint opened by its headers. Tensors are read one at a time, as bytes. No torch."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.checkpoint.header import Entry, read_header
from qconvert.checkpoint.json_files import read_json, read_table
from qconvert.checkpoint.loader_files import (
    IMAGE_PROCESSOR,
    PROCESSOR,
    needed_files,
)
from qconvert.checkpoint.location import Location, locate
from qconvert.checkpoint.quantization import config as quantization_config
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.schemes import DTYPE_BYTES, TensorSpec

PROCESSOR_FILES = (IMAGE_PROCESSOR, PROCESSOR)
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_NUMBERED = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.safetensors)")
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf"),
    *(".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite"),
)


@dataclass(frozen=True, slots=True)
class Derived:
    """A tensor that is not stored as such, but worked out from stored ones when it is read."""

    spec: TensorSpec
    read: Callable[[], np.ndarray]
    read_item: Callable[[int], np.ndarray] | None = None
    stacked_in: str | None = None  # for one expert's slice, the tensor that holds all
    read_rows: Callable[[np.ndarray], np.ndarray] | None = None  # or else it is worked out whole


@dataclass(frozen=True, eq=False)
class Merge:
    """The `files` of an adapter that is merged into `base`, and what to say of that."""

    base: "Checkpoint"
    adapter: Location
    files: tuple[str, ...]
    notes: tuple[Finding, ...]

    @property
    def adapter_name(self) -> str:
        """What finds it again."""
        name, revision = self.adapter.name, self.adapter.revision
        return f"{name}@{revision}" if revision else name


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A view, made by `with_tensors`, shows other tensors than `stored`, whose files it reads.

    It `is_trusted` if the user has allowed its own code to run. A `merge` is `stored` as if
    it had been saved, and `unmerged` is what its files hold.
    """

    location: Location
    config: dict[str, Any]
    specs: dict[str, TensorSpec]
    shard_of: dict[str, str]
    derived: dict[str, Derived] = field(default_factory=dict)
    is_trusted: bool = False
    merge: Merge | None = None
    _stored: "Checkpoint | None" = None
    _stored_as: dict[str, str] = field(default_factory=dict)
    _opened: dict[str, tuple[Path, dict[str, Entry]]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A worker on another machine has the files of a Hub model elsewhere."""
        return vars(self) | {"_opened": {}}

    @property
    def stored(self) -> "Checkpoint":
        return self._stored or self

    @property
    def unmerged(self) -> "Checkpoint":
        return self.merge.base if self.merge else self.stored

    def as_merged(
        self, merge: Merge, location: Location, config: dict[str, Any], made_from: Mapping[str, str]
    ) -> "Checkpoint":
        """`made_from` gives the tensor that each changed or new one is read from."""
        shards = {k: self.shard_of[x] for k, x in made_from.items() if x in self.shard_of}
        shards |= self.shard_of
        return replace(
            self, location=location, config=config, shard_of=shards, merge=merge, _stored=None
        )

    def is_whole_when_read(self, name: str) -> bool:
        return name in self.derived and not self.derived[name].read_rows

    def trusting(self, is_trusted: bool) -> "Checkpoint":
        return replace(self, is_trusted=is_trusted)

    def with_tensors(
        self, added: Mapping[str, Derived], removed: Iterable[str] = ()
    ) -> "Checkpoint":
        gone = set(removed)
        specs = {name: spec for name, spec in self.specs.items() if name not in gone}
        specs |= {name: tensor.spec for name, tensor in added.items()}
        return replace(self, specs=specs, derived={**self.derived, **added}, _stored=self.stored)

    def renamed(self, names: Mapping[str, str]) -> "Checkpoint":
        """`names` gives the new name of each tensor that gets one."""
        if not names:
            return self
        stored_as = {new: self._stored_as.get(old, old) for old, new in names.items()}
        shards = {new: self.shard_of[old] for old, new in names.items() if old in self.shard_of}
        return replace(
            self,
            specs={names.get(name, name): spec for name, spec in self.specs.items()},
            shard_of=self.shard_of | shards,
            derived={names.get(name, name): x for name, x in self.derived.items()},
            _stored=self.stored,
            _stored_as=self._stored_as | stored_as,
        )

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.unmerged.specs.values())

    def name_before(self, name: str) -> str:
        """What a tensor was called until it was `renamed`."""
        return self._stored_as.get(name, name)

    def stacked_name(self, name: str) -> str | None:
        """The tensor on disk of which `name` is one expert's slice, if it is one."""
        module, weight, end = name.partition(".weight")  # a scale may be absent
        derived = self.derived.get(module + weight)
        return derived.stacked_in + end if derived and derived.stacked_in else None

    @property
    def largest_derived(self) -> int:
        """The bytes of the largest tensor that is worked out whole, or 0."""
        whole = filter(self.is_whole_when_read, self.derived)
        return max((self.specs[x].nbytes for x in whole if x in self.specs), default=0)

    @property
    def bytes_to_download(self) -> int:
        absent = {
            shard for shard in set(self.shard_of.values()) if not self.location.is_local(shard)
        }
        specs = self.unmerged.specs
        return sum(spec.nbytes for name, spec in specs.items() if self.shard_of[name] in absent)

    def read(self, name: str, start: int = 0, count: int | None = None) -> np.ndarray:
        """A tensor's bytes, or `count` of them. Not mapped, so they leave memory when dropped."""
        if derived := self.derived.get(name):
            if not derived.read_rows or (count is None and not start):
                return derived.read()[start:][:count]
            height, size = derived.spec.shape[0], derived.spec.nbytes
            width, stop = size // height, size if count is None else min(start + count, size)
            rows = np.arange(start // width, -(-stop // width))
            return derived.read_rows(rows).ravel()[start % width :][:count]
        path, entry = self._find(name)
        left = entry.spec.nbytes - start
        size = left if count is None else min(count, left)
        values = np.empty(size, np.uint8)
        _fill(values.data, path, entry.offset + start)
        return values

    def read_item(self, name: str, index: int) -> np.ndarray:
        """The bytes of one matrix of a 3-D tensor."""
        if (derived := self.derived.get(name)) and derived.read_item:
            return derived.read_item(index)
        size = self.specs[name].nbytes // self.specs[name].shape[0]
        return self.read(name, index * size, size)

    def read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The bytes of some rows of a matrix, one row each."""
        if derived := self.derived.get(name):
            if derived.read_rows:
                return derived.read_rows(rows)
            return derived.read().reshape(derived.spec.shape[0], -1)[rows]
        path, entry = self._find(name)
        shape = (entry.spec.shape[0], entry.spec.nbytes // entry.spec.shape[0])
        return np.asarray(np.memmap(path, np.uint8, "r", entry.offset, shape)[rows])

    def side_files(self) -> list[str]:
        """What a loader or the licence needs beside the weights, and the card."""
        return needed_files(self.location, self.config)

    def fetch_side_files(self) -> Path:
        """A local folder that holds the config, the tokenizer and any custom code."""
        return self.location.gathered(self.side_files())

    def _find(self, name: str) -> tuple[Path, Entry]:
        shard = self.shard_of[name]
        if shard not in self._opened:
            path = self.stored.location.path(shard)
            self._opened[shard] = path, read_header(path)
        path, entries = self._opened[shard]
        return path, entries[self._stored_as.get(name, name)]


def _fill(buffer: memoryview, path: Path, offset: int) -> None:
    """With 100,000 small tensors, a file object's extra system calls would take most time."""
    file = os.open(path, os.O_RDONLY)
    try:
        while buffer:  # one call reads at most 2 GiB
            if not (count := os.preadv(file, [buffer], offset)):
                raise QconvertError(f"{path} shrank while it was read", "finish writing it first")
            buffer, offset = buffer[count:], offset + count
    finally:
        os.close(file)


def has_processor(checkpoint: Checkpoint) -> bool:
    return any(file in checkpoint.location.files for file in PROCESSOR_FILES)


def open_checkpoint(model: str | Path | Location, as_served: bool = False) -> Checkpoint:
    """Given an index and model.safetensors, vLLM follows the first and transformers the second."""
    location = model if isinstance(model, Location) else locate(model)
    config = read_json(location.path("config.json"))
    is_single = SINGLE_FILE in location.files and not as_served
    has_weights = any(file.endswith(".safetensors") for file in location.files)
    is_pickled = quantization_config.find_object(config).get("quant_method") == "torchao"
    if as_served and not has_weights and is_pickled:
        return Checkpoint(location, config, {}, {})  # its config can still be judged
    shards = _with_single(location) if is_single else _find_shards(location)
    return open_shards(location, config, shards)


def _with_single(location: Location) -> list[str]:
    """An index that lists model.safetensors may add to it, such as layers for speculation."""
    stored = {file for file in location.files if file.endswith(".safetensors")}
    has_choice = INDEX_FILE in location.files and len(stored) > 1
    listed = set(read_index(location).values()) if has_choice else set()
    return sorted(listed & stored) if SINGLE_FILE in listed else [SINGLE_FILE]


def open_shards(location: Location, config: dict[str, Any], shards: list[str]) -> Checkpoint:
    specs: dict[str, TensorSpec] = {}
    shard_of: dict[str, str] = {}
    opened: dict[str, tuple[Path, dict[str, Entry]]] = {}

    def specs_in(shard: str) -> dict[str, TensorSpec]:
        if not location.is_local(shard):
            return location.tensor_specs(shard)
        path = location.root / shard
        opened[shard] = path, read_header(path)
        return {name: entry.spec for name, entry in opened[shard][1].items()}

    with ThreadPoolExecutor(8) as pool:  # on the Hub, each header is a request
        for shard, found in zip(shards, pool.map(specs_in, shards), strict=True):
            for name, spec in found.items():
                _check_tensor(name, spec, shard, shard_of.get(name))
                specs[name], shard_of[name] = spec, shard
    return Checkpoint(location, config, specs, shard_of, _opened=opened)


def is_weight_file(name: str) -> bool:
    return name.removesuffix(".index.json").endswith(_WEIGHT_SUFFIXES)


def is_loaders_file(file: str) -> bool:
    """A guess by its name alone, which errs towards yes. Not the card, logs or data."""
    settings = r"[^/]*(config|token|vocab|merges|template|processor)[^/]*\.(json|txt|jinja)"
    return bool(re.fullmatch(rf"{settings}|[^/]*\.(py|model|tiktoken)|[^/]*templates/[^/]*", file))


def _check_tensor(name: str, spec: TensorSpec, shard: str, earlier_shard: str | None) -> None:
    if earlier_shard:
        raise QconvertError(
            f"{name} is in both {earlier_shard} and {shard}",
            "remove the files that belong to another copy of the model",
        )
    if spec.dtype not in DTYPE_BYTES:
        raise QconvertError(
            f"{name} in {shard} has the type {spec.dtype}, which qconvert cannot read",
            "use the model's bf16, fp16 or fp32 release",
        )


def read_index(location: Location) -> dict[str, str]:
    """The shard that the index gives for each tensor."""
    weight_map = read_table(location.path(INDEX_FILE)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise QconvertError(
            f"{INDEX_FILE} of {location.name} has no weight_map", "download it again"
        )
    shards = {shard: posixpath.normpath(shard) for shard in set(map(str, weight_map.values()))}
    return {name: shards[str(shard)] for name, shard in weight_map.items()}


def _require(location: Location, shards: list[str], why: str) -> list[str]:
    for shard in shards:
        if shard.startswith(("/", "../")):
            raise QconvertError(
                f"{location.name} lacks {shard}: its index points outside its folder",
                "servers refuse such an index: get the checkpoint again, from a source you trust",
            )
    present = {file for file in location.files if file.endswith(".safetensors")}
    if absent := [shard for shard in shards if shard not in present]:
        raise QconvertError(
            f"{location.name} lacks {absent[0]}, which {why} "
            f"({len(absent)} of {len(shards)} shards are absent)",
            "finish the download or the copy",
        )
    return shards


def _find_shards(location: Location) -> list[str]:
    if INDEX_FILE in location.files:
        return _require(location, sorted(set(read_index(location).values())), "its index lists")
    shards = [file for file in location.files if file.endswith(".safetensors") and "/" not in file]
    if SINGLE_FILE in shards:  # any other is a stray, unless it holds the layers for speculation
        return [file for file in shards if file == SINGLE_FILE or "mtp" in file]
    if numbered := next(filter(None, map(_NUMBERED.fullmatch, shards)), None):
        first = min(int(numbered[2]), 1)
        series = [f"{numbered[1]}{at:05}{numbered[3]}" for at in range(first, int(numbered[4]) + 1)]
        _require(location, series, "the other shards' names imply")
    if shards:
        return shards
    raise QconvertError(
        f"{location.name} has no safetensors weights",
        "qconvert never unpickles .bin or .pt files: convert them with transformers' "
        "save_pretrained, or use a revision that has safetensors",
    )
