"""What is made from private files is as private as they are."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_OWNER, _GROUP, _OTHERS = 0o7700, 0o070, 0o007


def restrict(path: Path, inputs: Iterable[Path]) -> None:
    """Closes `path` to whoever cannot read all of `inputs`. One that is absent is public."""
    own = path.stat()
    allowed = _OWNER | _GROUP | _OTHERS
    for found in (x.stat() for x in inputs if x.exists()):
        is_folder = stat.S_ISDIR(found.st_mode)
        if not found.st_mode & (stat.S_IXOTH if is_folder else stat.S_IROTH):
            is_shared = found.st_mode & stat.S_IRGRP and found.st_gid == own.st_gid
            allowed &= _OWNER | (found.st_mode & _GROUP | stat.S_IXGRP if is_shared else 0)
    _keep_only(path, allowed)


def inherit_access(folder: Path, earlier: Path) -> None:
    """It takes the place of `earlier`, and the user's files in it. A server may be in its group."""
    if folder.stat().st_mode & stat.S_IXOTH:  # so no group gains by it
        with suppress(PermissionError):
            os.chown(folder, -1, earlier.stat().st_gid)
    restrict(folder, [earlier])


def spread_mode(folder: Path) -> None:
    """Nothing in it stays more open than the folder: a file keeps its mode when it is moved out."""
    allowed = folder.stat().st_mode | _OWNER
    for path in (x for x in folder.rglob("*") if not x.is_symlink()):
        _keep_only(path, allowed)


def _keep_only(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & ~allowed:
        with suppress(PermissionError):  # a mount with fixed modes, such as FAT or a bucket
            path.chmod(mode & allowed)
