"""The JSON files of a checkpoint."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from qconvert.errors import QconvertError, failing_as

T = TypeVar("T")

# Far above any real file. The largest are tokenizers, and the indexes of models with many experts.
SETTINGS_BYTES = 16 << 20
TABLE_BYTES = 128 << 20
_DEEPEST = 32
_LFS_POINTER = b"version https://git-lfs"
_GET_AGAIN = "correct it, or download it again"


def read_text(path: Path, most: int = SETTINGS_BYTES) -> str:
    """As transformers reads it: UTF-8, in which a byte-order mark is a character."""
    with failing_as(f"{path} cannot be read", _GET_AGAIN, OSError, UnicodeDecodeError):
        if path.stat().st_size > most:
            raise QconvertError(f"{path} is over {most >> 20} MiB, as no real one is", _GET_AGAIN)
        content = path.read_bytes()
        refuse_pointer(path, content)
        return content.decode("utf-8")


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise QconvertError(f"{path} is a git-lfs pointer, not the file", "run `git lfs pull`")


def read_table(path: Path) -> dict[str, Any]:
    """A JSON object that may be large, and that its reader does not recurse into."""
    return _parse(path, read_text(path, TABLE_BYTES))


def read_json(path: Path) -> dict[str, Any]:
    content = _parse(path, read_text(path))
    level: list[Any] = [content]
    for _ in range(_DEEPEST):  # so that nothing which copies or prints it runs out of stack
        members = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for values in members for x in values if isinstance(x, dict | list)]
    if level:
        raise QconvertError(f"{path} is nested over {_DEEPEST} levels deep", _GET_AGAIN)
    return content


def _parse(path: Path, text: str) -> dict[str, Any]:
    with failing_as(f"{path} is not valid JSON", _GET_AGAIN, ValueError, RecursionError):
        content = json.loads(text)
    if not isinstance(content, dict):
        raise QconvertError(f"{path} is not a JSON object", _GET_AGAIN)
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_at_once(path, json_bytes(content))


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def write_at_once(path: Path, content: bytes, mode: int = 0o666, is_shared: bool = False) -> None:
    """Replaces the file in one step, so that no reader sees half of it. It stays as private.

    `mode` is that of a new file. One that `is_shared` may be written by several runs at once.
    """
    unfinished = path.with_name(f"{path.name}.{uuid4().hex if is_shared else 'unfinished'}")
    try:
        unfinished.touch((path.stat().st_mode | 0o600 if path.exists() else mode) & 0o666)
        unfinished.write_bytes(content)
        sync(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Returns when a file, or a folder's list of names, would outlast a loss of power."""
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot
            raise
    finally:
        os.close(file)


class Malformed(ValueError):
    """A JSON value is not of the type that its reader needs."""


def typed(content: Mapping[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    """`content[key]`, which may be absent or null only if there is a default."""
    value = default if content.get(key) is None else content[key]
    if not isinstance(value, kind):
        raise Malformed(f"{key} is {value!r:.60}, not of type {kind.__name__}")
    return value


def strings(content: Mapping[str, Any], key: str, default: list[str] | None = None) -> list[str]:
    values = typed(content, key, list, default)
    if not all(isinstance(value, str) for value in values):
        raise Malformed(f"{key} holds something other than strings")
    return values


def loosely(content: Mapping[str, Any], key: str, kind: type[T]) -> T:
    """`content[key]`, or an empty `kind` if it is absent or of another type."""
    value = content.get(key)
    return value if isinstance(value, kind) else kind()
