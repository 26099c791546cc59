"""Whether files are the same as before: by their dates, by their content, or by checksum."""

import hashlib
import json
import time
from collections.abc import Collection, Iterable
from io import BytesIO
from pathlib import Path

import xxhash

from qconvert import cache
from qconvert.checkpoint.location import Location
from qconvert.checkpoint.pooling_files import pooling_files
from qconvert.checkpoint.read import Checkpoint, is_loaders_file, is_weight_file
from qconvert.progress import say

_WORTH_MENTIONING_BYTES = 10**9
_WORTH_REMEMBERING_BYTES = 1 << 24
_SETTLED_SECONDS = 3  # a file system's clock is coarse: a second write may leave the same date


def checksum(content: Path | bytes) -> str:
    """As `sha256sum` and the Hub give it."""
    with BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def stamps(checkpoint: Checkpoint, by_content: bool) -> dict[str, str]:
    """Of each part that can change. Dates cost no reading, but change with a copy or a chmod."""
    location, merge = checkpoint.location, checkpoint.merge
    own = {"--adapter": adapter_digest(merge.adapter, merge.files)} if merge else {}
    if location.revision:  # people do edit the config in the Hub's cache
        return {"revision": location.revision, "config.json": digest(checkpoint.config)} | own
    look = _file_content if by_content else _dates
    return {file: digest(look(location.root / file)) for file in _files(checkpoint)} | own


def content(checkpoint: Checkpoint) -> str:
    """The same for a copy, or a fresh checkout."""
    return digest(stamps(checkpoint, by_content=True))


def files_content(root: Path, files: Iterable[str]) -> str:
    return digest({file: _file_content(root / file) for file in files})


def adapter_digest(location: Location, files: Collection[str]) -> str:
    """Records hold it, so it must not change."""
    return files_content(location.gathered(files), files)


def _files(checkpoint: Checkpoint) -> list[str]:
    """Unfinished work and the cache are known by this list, so it must not change."""
    paths = [Path(file) for file in checkpoint.location.files]
    exports = {x.parts[0] for x in paths if len(x.parts) > 1 and is_weight_file(x.name)}
    visible = (x for x in paths if not x.name.startswith(".") and x.name != "adapter_config.json")
    settings = filter(is_loaders_file, (x.as_posix() for x in visible if x.parts[0] not in exports))
    files = sorted({*checkpoint.shard_of.values(), *settings, *pooling_files(checkpoint.location)})
    return [file for file in files if (checkpoint.location.root / file).is_file()]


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
    if size >= _WORTH_MENTIONING_BYTES:
        say(f"  hashing {path.name}")
    with path.open("rb") as file:  # several times as fast as SHA-256
        found = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if is_kept:
        cache.write(key, found.encode())
    return found
