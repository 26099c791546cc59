"""The output folder: work happens in DIR.partial, which becomes DIR only when it is whole."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qconvert.checkpoint.record import RECORD_FILE
from qconvert.errors import QconvertError, explain

_LOCK = "qconvert.lock"
_NEW = "new"
_OLD = "replaced"


def _partial(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def _holds_files(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def check_output(output: Path, overwrite: bool, source: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output whose writing could destroy anything. All paths are resolved."""
    check_outside(output, source)
    for path in (source, *inputs):
        if path.is_relative_to(output) or path.is_relative_to(_partial(output)):
            raise QconvertError(
                f"the output {output} would replace {path}, which this run reads",
                "choose another folder with -o",
            )
    if output.is_mount() or Path.cwd().is_relative_to(output):
        raise QconvertError(
            f"{output} cannot be replaced: it is a mount point, or holds the working directory",
            f"choose a new folder with -o, such as {output / 'checkpoint'}",
        )
    if _holds_files(_partial(output)) and not (_partial(output) / _LOCK).exists():
        raise QconvertError(
            f"{_partial(output)} exists, and qconvert did not make it",
            "move it away, or choose another folder with -o",
        )
    check_replaceable(output, overwrite)


def check_outside(output: Path, source: Path) -> None:
    if output.is_relative_to(source):
        raise QconvertError(
            f"the output {output} is inside the source {source}",
            "choose a folder outside the source with -o",
        )


def check_replaceable(output: Path, overwrite: bool) -> None:
    if not _holds_files(output):
        return
    if not (output / RECORD_FILE).is_file():
        raise QconvertError(
            f"{output} exists, and is not a checkpoint that qconvert wrote",
            "choose another folder with -o; --overwrite replaces only qconvert's own outputs",
        )
    if (output / ".git").exists():
        raise QconvertError(
            f"{output} is a git repository, which replacing it would lose",
            "choose another folder with -o",
        )
    if not overwrite:
        raise QconvertError(
            f"{output} already holds a finished checkpoint",
            "pass --overwrite to replace it, or choose another folder with -o",
        )


@contextmanager
def staged(output: Path, overwrite: bool, needed_bytes: int) -> Iterator[Path]:
    """Yields the folder to write to. An old output stays until the new one is whole."""
    partial = _partial(output)
    partial.mkdir(parents=True, exist_ok=True)
    lock = FileLock(partial / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise QconvertError(
            f"another qconvert is writing {output}", "wait for it, or choose another folder with -o"
        ) from error
    whole_but_unplaced = False
    try:
        _restore_replaced(output)
        check_replaceable(output, overwrite)  # another run may have finished meanwhile
        for leftover in (_NEW, _OLD):
            shutil.rmtree(partial / leftover, ignore_errors=True)
        _check_disk(partial, needed_bytes)
        (partial / _NEW).mkdir()
        yield partial / _NEW
        whole_but_unplaced = True
        _put_in_place(output, overwrite)
        whole_but_unplaced = False
    finally:
        _restore_replaced(output)
        if not whole_but_unplaced:
            shutil.rmtree(partial, ignore_errors=True)
        lock.release()


def _put_in_place(output: Path, overwrite: bool) -> None:
    new = _partial(output) / _NEW
    try:
        check_replaceable(output, overwrite)  # hours may have passed
        if output.exists():
            output.rename(_partial(output) / _OLD)
        new.rename(output)
    except (OSError, QconvertError) as error:
        raise QconvertError(
            f"the checkpoint is whole, but could not be moved: {explain(error).message}",
            f"move {new} to where you want it, then run `qconvert verify` on it",
        ) from error


def _restore_replaced(output: Path) -> None:
    """Put the old output back if a run stopped between its two renames."""
    old = _partial(output) / _OLD
    if old.exists() and not output.exists():
        old.rename(output)


def _check_disk(folder: Path, needed_bytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed_bytes:
        raise QconvertError(
            f"the checkpoint needs {needed_bytes / 1e9:.2f} GB, and {folder.parent} has "
            f"{free / 1e9:.2f} GB free",
            "free some space, or choose a folder on another disk with -o",
        )
