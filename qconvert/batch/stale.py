"""An earlier run's summaries go before anything else, or one that cannot start would look green."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from qconvert.batch.fingerprints import STATE_FOLDER
from qconvert.errors import QconvertError
from qconvert.reports.files import SUMMARIES, remove_report, void_pages

_LOCK = Path(STATE_FOLDER, "run.lock")


@contextmanager
def locked(root: Path) -> Iterator[None]:
    (root / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        message = f"another `qconvert run` is writing {root}"
        raise QconvertError(message, "wait for it, or choose another folder with -o") from error
    try:
        yield
    finally:
        lock.release()


def clear_results(root: Path, junit: Path | None, html: Path | None, baseline: Path | None) -> None:
    """Never fails: the checks that follow say what is wrong with a path."""
    own = [x for x in (junit, html) if x and _real(x).parent == _real(root)]
    void_pages(None if junit in own else junit, None if html in own else html)
    with suppress(QconvertError, OSError), _unless_in_use(root):
        void_pages(junit, html)
        for kind, name in SUMMARIES.items():
            is_baseline = baseline and _real(root / name) in map(_real, (baseline, baseline / name))
            if not (kind == "summary" and is_baseline):
                with suppress(QconvertError):  # the user's own
                    remove_report(root / name, kind)


@contextmanager
def _unless_in_use(root: Path) -> Iterator[None]:
    """A folder that no run has locked is not given a lock now."""
    if (root / _LOCK).exists():
        with locked(root):
            yield
    else:
        yield


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
