"""A record gives a folder by a key, which only this machine can turn back into the path.

Unlike the cache, the list of keys is never turned off or emptied. Each is one small file.
"""

import hmac
import os
import re
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from platformdirs import user_state_path

from qconvert.checkpoint.json_files import write_at_once

PLACES_FORMAT = 1

_KEY = re.compile(r"[0-9a-f]{32}")
_unwritten: dict[str, str] = {}  # of a user with no home folder to write in


def _folder() -> Path:
    return user_state_path("qconvert") / f"places-v{PLACES_FORMAT}"


def key_for(path: str) -> str:
    """Notes the path. Thanks to the salt, the key does not even confirm a guess at the path."""
    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        salt = _kept("salt", uuid4().bytes)
        key = hmac.digest(salt, os.fsencode(path), "sha256").hex()[:32]
        _kept(key, os.fsencode(path))
    except OSError:
        key = next((key for key, x in _unwritten.items() if x == path), uuid4().hex)
        _unwritten[key] = path
    return key


def path_of(key: object) -> str | None:
    if not (isinstance(key, str) and _KEY.fullmatch(key)):
        return None
    with suppress(OSError):
        return os.fsdecode((_folder() / key).read_bytes())
    return _unwritten.get(key)


def _kept(name: str, content: bytes) -> bytes:
    """What the file holds, which is `content` if it is new. Other runs may be writing it too."""
    path = _folder() / name
    if not path.exists():
        write_at_once(path, content, 0o600, is_shared=True)
    return path.read_bytes()
