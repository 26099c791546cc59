"""Work happens in DIR.partial, outlives an interruption, and becomes DIR only when it is whole.

A run may be killed between any two steps here, so each is one rename, or does no harm half done.
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qconvert.checkpoint.digests import digest
from qconvert.checkpoint.json_files import loosely, read_json, sync, write_json
from qconvert.checkpoint.output.destination import (
    LOCK_FILE,
    check_replaceable,
    check_room,
    partial_of,
)
from qconvert.checkpoint.output.overwrite import discard, finish_replacing, swap_in
from qconvert.checkpoint.output.ownership import record_files
from qconvert.checkpoint.output.permissions import spread_mode
from qconvert.checkpoint.output.work import WORK_FORMAT, Work
from qconvert.checkpoint.output.write import drop_unneeded, written_checksums
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.record import record_in
from qconvert.errors import BadSource, QconvertError, explain, failing_as
from qconvert.progress import say

_WORK_FILE = "work.json"
_WORK_NAME = re.compile(r"[0-9a-f]{16}|new")  # the second is from before work could be resumed
_MOST_NAMED = 4


@dataclass
class Stage:
    output: Path
    overwrite: bool
    work: Work
    is_placed: bool = False
    is_whole: bool = False

    def check_room(self, needed: int, source: Checkpoint) -> None:
        """`needed` is for the whole run, of which some may be on the disk already."""
        held = sum(x.stat().st_size for x in self.work.folder.rglob("*") if x.is_file())
        try:
            place = source.location.root
            check_room(self.output.parent, needed - held, place, source.bytes_to_download)
        except QconvertError as error:
            if not (others := _other_work(self.work)):
                raise
            hint = f"{error.hint}; {others[0]} holds unfinished work for other options"
            raise QconvertError(error.message, hint) from error

    def reopen(self) -> None:
        """The work's checkpoint, whole or even placed, is not the one that is wanted now."""
        if self.is_placed:
            check_replaceable(self.output, self.overwrite)
        self.is_placed = False
        for folder in (self.work.checkpoint, self.work.scratch):
            folder.mkdir(exist_ok=True)
        (self.work.checkpoint / "config.json").unlink(missing_ok=True)

    def place(self) -> None:
        """The work becomes the output. An old output stays until now."""
        if self.is_placed:
            return
        self.is_whole = True
        try:
            check_replaceable(self.output, self.overwrite)  # hours may have passed
            record_files(self.work.checkpoint, self.output.name)
            spread_mode(self.work.checkpoint)
            sync(self.work.checkpoint)
            swap_in(self.work.checkpoint, self.output)
        except (OSError, QconvertError) as error:
            if not self.work.checkpoint.exists():
                raise
            raise QconvertError(
                f"the checkpoint is whole, but could not be moved: {explain(error).message}",
                f"clear the way and run the same command again, or take {self.work.checkpoint}",
            ) from error
        finally:
            self.is_placed = not self.work.checkpoint.exists()


@contextmanager
def staged(output: Path, overwrite: bool, identity: Mapping[str, Any] | None) -> Iterator[Stage]:
    """Takes up the work of an earlier run with the same `identity`. With None, there is none."""
    with _alone_with(output):
        work = Work(_folder_for(partial_of(output), identity))
        stage = Stage(output, overwrite, work)
        _open(stage, identity)
        try:
            yield stage
        except BaseException as error:
            _after_error(stage, error, can_resume=identity is not None)
            raise
        for folder in (*(_other_work(work) if identity else ()), work.folder):
            discard(folder)


def promote(finished: Path, output: Path) -> None:
    """A finished checkpoint on the same disk becomes `output`, where the user's files stay."""
    with _alone_with(output):
        check_replaceable(output, overwrite=True)
        swap_in(finished, output)


def recover(output: Path) -> None:
    """After a kill in the middle of `promote`, `output` is again one checkpoint or the other."""
    if (partial_of(output) / LOCK_FILE).exists():
        with _alone_with(output):
            pass


@contextmanager
def _alone_with(output: Path) -> Iterator[None]:
    partial = partial_of(output)
    hint = "check the free space and the permissions, then run the same command again"
    with failing_as(f"could not write {output}", hint, OSError):
        partial.mkdir(parents=True, exist_ok=True)
        lock = FileLock(partial / LOCK_FILE, blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            message = f"another qconvert is writing {output}"
            raise QconvertError(message, "wait for it, or choose another folder with -o") from error
        try:
            _tidy(output)
            yield
        finally:
            with suppress(OSError):
                _tidy(output)
                if [x.name for x in partial.iterdir()] == [LOCK_FILE]:  # it marks the folder ours
                    (partial / LOCK_FILE).unlink()
                    partial.rmdir()
            lock.release()


def _open(stage: Stage, identity: Mapping[str, Any] | None) -> None:
    work = stage.work
    has_work = identity is not None and _identity_of(work.folder) is not None
    if has_work and _is_in_place(work, stage.output):
        say(f"{stage.output} is written already, by a run that was stopped")
        stage.is_placed = True
        return
    check_replaceable(stage.output, stage.overwrite)
    if has_work and work.checkpoint.exists() and work.has_results:
        say(f"Resuming from {work.folder.parent}")
        with suppress(PermissionError):
            work.folder.chmod(0o700)
        _drop_unfinished(work)
        drop_unneeded(work.checkpoint)
        work.scratch.mkdir()
        return
    for other in _other_work(work) if identity else ():
        say(_why_anew(other.parent, _identity_of(other) or {}, identity or {}))
    discard(work.folder)
    work.folder.mkdir(mode=0o700)  # its notes are made from the data
    for folder in (work.checkpoint, work.notes, work.scratch):
        folder.mkdir(parents=True)
    if identity is not None:
        write_json(work.folder / _WORK_FILE, {"format": WORK_FORMAT, "identity": identity})


def _folder_for(partial: Path, identity: Mapping[str, Any] | None) -> Path:
    """An option that an earlier release did not have is the same as one that is not set."""
    for folder in _work_folders(partial) if identity else ():
        with suppress(QconvertError):
            if not _changed(_identity_of(folder) or {}, identity or {}):
                return folder
    return partial / digest(identity)[:16]


def begun_with(output: Path, identity: Mapping[str, Any], key: str) -> Any:
    """The value of `key` in unfinished work that differs in nothing else, if none is the same."""
    partial, found = partial_of(output), {}
    for folder in _work_folders(partial) if partial.is_dir() else ():
        with suppress(QconvertError, OSError):
            if (earlier := _identity_of(folder)) and Work(folder).has_results:
                found[tuple(_changed(earlier, identity))] = earlier.get(key)
    return None if () in found else found.get((key,))


def _changed(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # Templates in a linked folder went unseen by the first release. No shard depends on them.
    keys = (x for x in {**now, **earlier} if x in earlier or "templates/" not in x)
    return [x for x in keys if (earlier.get(x) or None) != (now.get(x) or None)]


def _why_anew(folder: Path, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = _changed(earlier, now)
    named = ", ".join(changed[:_MOST_NAMED]) + ", ..." * (len(changed) > _MOST_NAMED)
    why = f"Starting anew: the unfinished run in {folder} had another {named}"
    if "--from-auto" in changed and set(changed) <= {"--from-auto", "--method"}:
        method = "auto" if earlier.get("--from-auto") else earlier.get("--method")
        why = f"Starting anew: to go on with the run in {folder}, stop, and pass --method {method}"
    elif "revision" in changed and "revision" in earlier:
        why += f". To go on with it, stop, and put @{earlier['revision']} after the model's name"
    return why


def _identity_of(folder: Path) -> dict[str, Any] | None:
    if not (folder / _WORK_FILE).is_file():
        return None
    content = read_json(folder / _WORK_FILE)
    if loosely(content, "format", int) > WORK_FORMAT:
        message = f"a later qconvert began {folder.parent}"
        raise QconvertError(message, "upgrade qconvert, or remove that folder")
    return loosely(content, "identity", dict)


def _is_in_place(work: Work, output: Path) -> bool:
    record = None if work.checkpoint.exists() else record_in(output)
    return record is not None and record.checksums == written_checksums(work)


def _other_work(work: Work) -> list[Path]:
    """It stays until a run succeeds: a slip in one option must not cost ten hours."""
    folders = _work_folders(work.folder.parent)
    return [x for x in folders if x != work.folder and (x / _WORK_FILE).exists()]


def _after_error(stage: Stage, error: BaseException, can_resume: bool) -> None:
    work = stage.work
    if stage.is_placed:  # the same command then only verifies
        is_kept = can_resume
    else:
        is_kept = stage.is_whole or (can_resume and not isinstance(error, BadSource))
    with suppress(OSError):
        if not (is_kept and work.has_results):
            discard(work.folder)
            return
        _drop_unfinished(work)
        if can_resume:
            say(f"The work so far is in {work.folder.parent}: the same command goes on from there")


def _drop_unfinished(work: Work) -> None:
    for path in list(work.folder.rglob("*.unfinished")):
        path.unlink()
    shutil.rmtree(work.scratch, ignore_errors=True)


def _tidy(output: Path) -> None:
    """Completes what a kill interrupted, and clears work that is of no use."""
    finish_replacing(output)
    for folder in _work_folders(partial_of(output)):
        is_whole = (folder / "checkpoint" / "config.json").exists()
        if not ((folder / _WORK_FILE).exists() or is_whole):
            discard(folder)


def _work_folders(partial: Path) -> list[Path]:
    """Anything else there is the user's."""
    return sorted(x for x in partial.iterdir() if _WORK_NAME.fullmatch(x.name) and x.is_dir())
