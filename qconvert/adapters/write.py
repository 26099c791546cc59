"""The folder that `adapt` writes. It appears whole, and replaces only one of its kind."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from qconvert.adapters.read import ADAPTED_FILE, ADAPTER_WEIGHTS, Adapter, adapter_files
from qconvert.adapters.rewrite import Rewritten
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.header import build_header
from qconvert.checkpoint.json_files import loosely, read_json, sync, write_json
from qconvert.checkpoint.loader_files import is_licence
from qconvert.checkpoint.location import ADAPTER_CONFIG
from qconvert.checkpoint.output.destination import holds_files
from qconvert.checkpoint.output.permissions import restrict, spread_mode
from qconvert.errors import QconvertError, failing_as
from qconvert.formats.schemes import TensorSpec

ADAPTED_FORMAT = 1

_ELSEWHERE = "choose another folder with -o"


def check_folder(output: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """All paths are resolved."""
    for path in (x for x in inputs if output.is_relative_to(x) or x.is_relative_to(output)):
        raise QconvertError(
            f"the output {output} overlaps {path}, which this run reads", _ELSEWHERE
        )
    if output.is_mount() or Path.cwd().is_relative_to(output):
        message = f"{output} is a mount point, or holds the working directory"
        raise QconvertError(message, f"choose a new folder with -o, such as {output / 'adapter'}")
    if not holds_files(output):
        return
    if not (output / ADAPTED_FILE).is_file():
        raise QconvertError(f"{output} exists, and `qconvert adapt` did not write it", _ELSEWHERE)
    if not overwrite:
        message = f"{output} already holds a rewritten adapter"
        raise QconvertError(message, f"pass --overwrite to replace it, or {_ELSEWHERE}")
    written = loosely(read_json(output / ADAPTED_FILE), "files", dict)
    for path in output.rglob("*"):
        file = path.relative_to(output).as_posix()
        if path.is_symlink() or (
            checksum(path) != written.get(file) and file != ADAPTED_FILE
            if path.is_file()
            else not any(x.startswith(f"{file}/") for x in written)
        ):
            message = f"{path} is not as qconvert wrote it, and would be lost"
            raise QconvertError(message, f"move it away, or {_ELSEWHERE}")


def write_adapter(
    output: Path,
    adapter: Adapter,
    tensors: Mapping[str, Rewritten],
    config: Mapping[str, Any] | None,
    facts: Mapping[str, Any],
    overwrite: bool,
) -> None:
    """Without `tensors` or a new `config`, that file is copied. `facts` go to our own."""
    place = adapter.location
    files = sorted({*adapter_files(place), *filter(is_licence, place.files)})
    hint = "check the free space and the permissions"
    with failing_as(f"could not write {output}", hint, OSError):
        output.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", f".{output.name}.", output.parent) as work:
            (folder := Path(work, "new")).mkdir()
            restrict(folder, [place.root, *map(place.path, files)])
            for file in files:
                (folder / file).parent.mkdir(exist_ok=True)
                if file == ADAPTER_WEIGHTS and tensors:
                    _write_tensors(folder / file, adapter, tensors)
                elif file == ADAPTER_CONFIG and config:
                    write_json(folder / file, config)
                else:
                    shutil.copyfile(place.path(file), folder / file)
                sync(folder / file)
            sums = {file: checksum(folder / file) for file in files}
            write_json(folder / ADAPTED_FILE, {"format": ADAPTED_FORMAT, **facts, "files": sums})
            spread_mode(folder)
            check_folder(output, overwrite, ())  # it may have been written meanwhile
            if holds_files(output):
                output.rename(Path(work, "old"))
            folder.rename(output)
            sync(output.parent)


def _write_tensors(path: Path, adapter: Adapter, tensors: Mapping[str, Rewritten]) -> None:
    specs = adapter.specs | {key: TensorSpec("F32", x.shape) for key, x in tensors.items()}
    header, entries = build_header(specs)
    with path.open("wb") as file:
        file.write(header)
        for key, entry in entries.items():
            values = tensors[key].compute() if key in tensors else adapter.words(key)
            file.seek(entry.offset)
            file.write(np.ascontiguousarray(values).data)
