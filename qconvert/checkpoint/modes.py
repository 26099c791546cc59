"""What is made from private files is as private as they are."""

import stat
from collections.abc import Iterable
from pathlib import Path

_OWNER, _GROUP, _OTHERS = 0o7700, 0o070, 0o007


def restrict(folder: Path, inputs: Iterable[Path]) -> None:
    """Closes `folder` to whoever cannot read all of `inputs`. One that is absent is public."""
    own = folder.stat()
    allowed = _OWNER | _GROUP | _OTHERS
    for found in (x.stat() for x in inputs if x.exists()):
        is_folder = stat.S_ISDIR(found.st_mode)
        if not found.st_mode & (stat.S_IXOTH if is_folder else stat.S_IROTH):
            is_shared = found.st_mode & stat.S_IRGRP and found.st_gid == own.st_gid
            allowed &= _OWNER | (found.st_mode & _GROUP | stat.S_IXGRP if is_shared else 0)
    _keep_only(folder, allowed)


def spread_mode(folder: Path) -> None:
    """Nothing in it stays more open than the folder: a file keeps its mode when it is moved out."""
    allowed = folder.stat().st_mode | _OWNER
    for path in folder.rglob("*"):
        _keep_only(path, allowed)


def _keep_only(path: Path, allowed: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & ~allowed:
        try:
            path.chmod(mode & allowed)
        except PermissionError:  # a mount with fixed modes, such as FAT or a bucket
            return
