"""Writes a checkpoint whose tensors are known in advance, holding none of them in memory."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from qconvert.checkpoint.header import Entry, build_header
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.read import INDEX_FILE, SINGLE_FILE, Checkpoint
from qconvert.checkpoint.record import RECORD_FILE
from qconvert.checkpoint.tensors import TORCH_DTYPES, as_bytes
from qconvert.formats.schemes import TensorSpec
from qconvert.layout.names import in_order

SHARD_BYTES = 4 * 10**9

Put = Callable[[str, Tensor], None]


class ShardWriter:
    """Takes the planned tensors in any order. A shard gets its name only when it is whole."""

    def __init__(self, folder: Path, specs: Mapping[str, TensorSpec]) -> None:
        self._folder = folder
        self._total_bytes = sum(spec.nbytes for spec in specs.values())
        self._shard_of: dict[str, str] = {}
        self._unwritten: dict[str, dict[str, Entry]] = {}
        shards = _split(specs)
        for number, members in enumerate(shards, start=1):
            numbered = f"model-{number:05}-of-{len(shards):05}.safetensors"
            shard = numbered if len(shards) > 1 else SINGLE_FILE
            header, self._unwritten[shard] = build_header(members)
            self._unfinished(shard).write_bytes(header)
            self._shard_of.update(dict.fromkeys(members, shard))

    def put(self, name: str, tensor: Tensor) -> None:
        shard = self._shard_of[name]
        entry = self._unwritten[shard].pop(name)
        if (tensor.dtype, tensor.shape) != (TORCH_DTYPES[entry.spec.dtype], entry.spec.shape):
            raise ValueError(
                f"{name} is {tensor.dtype} {tensor.shape}, but planned as {entry.spec}"
            )
        with self._unfinished(shard).open("r+b") as file:
            file.seek(entry.offset)
            file.write(as_bytes(tensor).data)
            if not self._unwritten[shard]:
                file.flush()
                os.fsync(file.fileno())
        if not self._unwritten[shard]:
            self._unfinished(shard).rename(self._folder / shard)

    def finish(self) -> None:
        if unwritten := [name for entries in self._unwritten.values() for name in entries]:
            raise ValueError(f"{len(unwritten)} planned tensors were not written: {unwritten[0]}")
        if len(self._unwritten) > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._shard_of}
            write_json(self._folder / INDEX_FILE, index)

    def _unfinished(self, shard: str) -> Path:
        return self._folder / f"{shard}.unfinished"


@contextmanager
def writing(folder: Path, specs: Mapping[str, TensorSpec]) -> Iterator[Put]:
    writer = ShardWriter(folder, in_order(specs))
    yield writer.put
    writer.finish()


def _split(specs: Mapping[str, TensorSpec]) -> list[dict[str, TensorSpec]]:
    """Shards in the given order. A module's tensors stay together, as some loaders assume."""
    shards: list[dict[str, TensorSpec]] = [{}]
    size, previous_module = 0, None
    for name, spec in specs.items():
        module = name.rpartition(".")[0]
        if size and size + spec.nbytes > SHARD_BYTES and module != previous_module:
            shards.append({})
            size = 0
        shards[-1][name] = spec
        size, previous_module = size + spec.nbytes, module
    return shards


def carried_files(source: Checkpoint) -> list[str]:
    """The tokenizer, templates, licence and the like."""
    # The last describes a ModelOpt source's quantization, and vLLM would believe it.
    own = ("config.json", RECORD_FILE, "hf_quant_config.json")
    # Mistral's own format: its weights are not carried, and a server could prefer its config.
    is_mistral = any(file.startswith("consolidated") for file in source.location.files)
    left_out = (*own, *(["params.json"] * is_mistral))
    return [file for file in source.side_files() if file not in left_out]


def copy_side_files(source: Checkpoint, folder: Path, files: Iterable[str] | None = None) -> None:
    for file in carried_files(source) if files is None else files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.location.path(file), folder / file)
