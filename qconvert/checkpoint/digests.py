"""Whether files are the same as before: by their dates, by their content, or by checksum."""

import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path

import xxhash

from qconvert import cache
from qconvert.checkpoint.read import Checkpoint

_WORTH_REMEMBERING_BYTES = 1 << 24
_SETTLED_SECONDS = 3  # a file system's clock is coarse: a second write may leave the same date


def checksum(path: Path) -> str:
    """As `sha256sum` and the Hub give it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def stamp(checkpoint: Checkpoint) -> str:
    """Changes whenever a file is written to, and reads none."""
    root = checkpoint.location.root
    return checkpoint.location.revision or digest({x: _dates(root / x) for x in _files(checkpoint)})


def content(checkpoint: Checkpoint) -> str:
    """The same for a copy, or a fresh checkout."""
    return checkpoint.location.revision or files_content(
        checkpoint.location.root, _files(checkpoint)
    )


def files_content(root: Path, files: Iterable[str]) -> str:
    return digest({file: _file_content(root / file) for file in files})


def _files(checkpoint: Checkpoint) -> list[str]:
    return [*set(checkpoint.shard_of.values()), *checkpoint.side_files()]


def _dates(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _file_content(path: Path) -> str:
    size, *dates = _dates(path)
    is_settled = time.time() - max(dates) / 1e9 > _SETTLED_SECONDS
    is_kept = is_settled and size >= _WORTH_REMEMBERING_BYTES
    key = digest("file", path.resolve(), size, dates)
    if is_kept and (known := cache.read(key)):
        return known.decode()
    with path.open("rb") as file:  # several times as fast as SHA-256
        found = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if is_kept:
        cache.write(key, found.encode())
    return found
