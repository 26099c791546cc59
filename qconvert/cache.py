"""Results that are worth keeping between runs. The least recently used go first.

It only saves time, so an entry that cannot be read or written counts as absent.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import xxhash
from platformdirs import user_cache_path

from qconvert.errors import QconvertError

CACHE_FORMAT = 1

_DEFAULT_GB = "2"
_DIGEST_BYTES = 16
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")


def folder() -> Path:
    chosen = os.environ.get("QCONVERT_CACHE")
    return (
        Path(chosen).expanduser() if chosen else user_cache_path("qconvert")
    ) / f"v{CACHE_FORMAT}"


def most_bytes() -> int:
    text = os.environ.get("QCONVERT_CACHE_GB") or _DEFAULT_GB
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text):
        raise QconvertError(f"QCONVERT_CACHE_GB cannot be {text!r}", "give a number, or 0 for none")
    return int(float(text) * 1e9)


def read(key: str) -> bytes | None:
    """`key` is a SHA-256 in hexadecimal."""
    if not most_bytes():
        return None
    try:
        stored = (folder() / key).read_bytes()
    except OSError:
        return None
    _close()
    with suppress(OSError):
        os.utime(folder() / key)
    value = stored[_DIGEST_BYTES:]
    return value if stored[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(value) else None


def write(key: str, value: bytes) -> None:
    room = most_bytes() - len(value) - _DIGEST_BYTES
    if room < 0:
        return
    unfinished = folder() / f"{key}.{uuid4().hex}"
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _close()
        _shrink_to(room)
        unfinished.touch(mode=0o600)
        unfinished.write_bytes(xxhash.xxh3_128_digest(value) + value)
        unfinished.replace(folder() / key)
    except OSError:
        with suppress(OSError):
            unfinished.unlink()


def _close() -> None:
    """Entries are made from private models and data. The first release left its folder open."""
    with suppress(OSError):
        folder().chmod(0o700)


def _shrink_to(room: int) -> None:
    files = {x: x.stat() for x in folder().iterdir() if _OWN_FILE.fullmatch(x.name)}
    for path in sorted(files, key=lambda x: -files[x].st_mtime_ns):
        room -= files[path].st_size
        if room < 0:
            path.unlink(missing_ok=True)
