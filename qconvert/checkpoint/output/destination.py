"""Which folders may be written to or replaced, and whether the disk has room."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from qconvert.checkpoint.record import RECORD_FILE
from qconvert.errors import QconvertError

LOCK_FILE = "qconvert.lock"


def partial_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def holds_files(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def check_output(output: Path, overwrite: bool, source: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output whose writing could destroy anything. All paths are resolved."""
    check_outside(output, source)
    partial = partial_of(output)
    for path in (source, *inputs):
        if path.is_relative_to(output) or path.is_relative_to(partial):
            raise QconvertError(
                f"the output {output} would replace {path}, which this run reads",
                "choose another folder with -o",
            )
    if output.is_mount() or Path.cwd().is_relative_to(output):
        raise QconvertError(
            f"{output} cannot be replaced: it is a mount point, or holds the working directory",
            f"choose a new folder with -o, such as {output / 'checkpoint'}",
        )
    is_begun = (partial / LOCK_FILE).exists()
    if holds_files(partial) and not is_begun:
        raise QconvertError(
            f"{partial} exists, and qconvert did not make it",
            "move it away, or choose another folder with -o",
        )
    # The output may be that of the run which is being resumed. `staged` finds out.
    check_replaceable(output, overwrite or is_begun)
    check_movable(output)


def check_outside(output: Path, source: Path) -> None:
    if output.is_relative_to(source):
        raise QconvertError(
            f"the output {output} is inside the source {source}",
            "choose a folder outside the source with -o",
        )


def check_replaceable(output: Path, overwrite: bool) -> None:
    if not holds_files(output):
        return
    if not (output / RECORD_FILE).is_file():
        raise QconvertError(
            f"{output} exists, and is not a checkpoint that qconvert wrote",
            "choose another folder with -o; --overwrite replaces only qconvert's own outputs",
        )
    if not overwrite:
        raise QconvertError(
            f"{output} already holds a finished checkpoint",
            "pass --overwrite to replace it, or choose another folder with -o",
        )


def check_movable(output: Path) -> None:
    """The user's folders move to the new checkpoint, which takes the right to write in them."""
    for path in (output, *output.iterdir()) if output.is_dir() else ():
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder and (path.is_mount() or not os.access(path, os.W_OK)):
            raise QconvertError(
                f"{path} is read-only for you, or a mount point, so {output} cannot be replaced",
                "make it writable, move it away, or choose another folder with -o",
            )


def check_room(folder: Path, needed: int, hub_cache: Path | None = None, download: int = 0) -> None:
    """`needed` bytes in `folder`, and `download` in the Hub's cache, which may share its disk."""
    hint = "free some space, or choose a folder on another disk with -o"
    if not hub_cache or not download:
        _check_free("the checkpoint needs", needed, folder, hint)
    elif hub_cache.stat().st_dev == folder.stat().st_dev:
        _check_free("the download and the checkpoint need", needed + download, folder, hint)
    else:
        _check_free("the checkpoint needs", needed, folder, hint)
        _check_free("the download needs", download, hub_cache, "free some space, or set HF_HOME")


def _check_free(what: str, needed: int, folder: Path, hint: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        message = (
            f"{what} {needed / 1e9:.2f} GB, and the disk of {folder} has {free / 1e9:.2f} GB free"
        )
        raise QconvertError(message, hint)
