"""A job's two folders. A checkpoint is made and judged beside the one that may be being served."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from qconvert.batch.fingerprints import loaded_files, shards_key
from qconvert.checkpoint.json_files import loosely, read_table, write_json
from qconvert.checkpoint.location import list_files
from qconvert.checkpoint.output.conflicting_weights import is_conflicting
from qconvert.checkpoint.output.destination import LOCK_FILE, partial_of
from qconvert.checkpoint.output.overwrite import add_index_if_needed
from qconvert.checkpoint.output.ownership import written_files
from qconvert.checkpoint.output.staging import promote, recover
from qconvert.checkpoint.record import RECORD_FILE
from qconvert.errors import QconvertError

STATE_FOLDER = ".state"
STATE_FORMAT = 1
REPORT_FILE = "report.json"  # of a job that only verifies

_CANDIDATE = ".candidate"


@dataclass
class State:
    """`built`, `verified` and `pushed` are digests of all that each depended on.

    `shards` is that of the output's weights. `making` and `report` are what the two steps gave,
    before any gate. `recipe` is the file whose job made the output, and `job` tells that job from
    others of its name. `is_moving` is set while a candidate takes the served checkpoint's place.
    """

    recipe: str = ""
    job: str = ""
    built: str = ""
    shards: str = ""
    making: dict[str, Any] = field(default_factory=dict)
    verified: str = ""
    report: dict[str, Any] = field(default_factory=dict)
    pushed: str = ""
    url: str = ""
    is_moving: bool = False


def read_state(path: Path) -> State:
    """One that is damaged, or of a later release, only means that the job is done again."""
    with suppress(QconvertError):
        if (stored := read_table(path)).get("format") == STATE_FORMAT:
            return State(**{key: loosely(stored, key, type(x)) for key, x in vars(State()).items()})
    return State()


@dataclass(frozen=True)
class Folder:
    """`state_file` says what the checkpoint at `path` was made from."""

    path: Path
    state_file: Path

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / RECORD_FILE).is_file()

    def read(self) -> State:
        return read_state(self.state_file)

    def write(self, state: State) -> None:
        write_json(self.state_file, {"format": STATE_FORMAT, **asdict(state)})


def folders_of(root: Path, job: str) -> tuple[Folder, Folder]:
    """The served one and the candidate, which share a disk even if the first is a link."""
    served, states = (root / job).resolve(), root / STATE_FOLDER
    return (
        Folder(served, states / f"{job}.json"),
        Folder(served.with_name(served.name + _CANDIDATE), states / f"{job}{_CANDIDATE}.json"),
    )


def recover_folders(served: Folder, candidate: Folder) -> None:
    """Goes on from wherever an earlier run stopped."""
    recover(served.path)
    recover(candidate.path)
    _remove_links(served, candidate)
    if (state := candidate.read()).is_moving:
        if not candidate.path.exists() and state.shards == shards_key(served.path):
            _move_state(state, served, candidate)
        else:
            candidate.write(replace(state, is_moving=False))
    # Release 0.2.0 worked beside the served folder.
    earlier, work = partial_of(served.path), partial_of(candidate.path)
    if (earlier / LOCK_FILE).exists() and any(earlier.glob("*/work.json")) and not work.exists():
        earlier.rename(work)


@contextmanager
def as_if_served(served: Folder, candidate: Folder) -> Iterator[None]:
    """Meanwhile, the candidate has links to the user's files that a loader would read with it."""
    try:
        if served.has_checkpoint:
            ours = written_files(served.path)
            add_index_if_needed(candidate.path, served.path, ours)
            set_aside = {x for x in list_files(served.path) if is_conflicting(x, ())}
            for file in loaded_files(served.path) - ours - set_aside:
                with suppress(OSError):  # the name is taken, or the disk has no links
                    (candidate.path / file).parent.mkdir(parents=True, exist_ok=True)
                    (candidate.path / file).symlink_to(served.path / file)
        yield
    finally:
        _remove_links(served, candidate)


def _remove_links(served: Folder, candidate: Folder) -> None:
    for file in list_files(candidate.path):
        if (link := candidate.path / file).is_symlink() and link.readlink() == served.path / file:
            link.unlink()
            with suppress(OSError):  # only empty ones go
                os.removedirs(link.parent)


def promote_candidate(state: State, served: Folder, candidate: Folder) -> State:
    """The candidate takes the served one's place. Returns its state there."""
    candidate.write(replace(state, is_moving=True))
    promote(candidate.path, served.path)
    return _move_state(state, served, candidate)


def _move_state(state: State, served: Folder, candidate: Folder) -> State:
    """The stored report and its serve command name the folder."""
    old, new = (json.dumps(f"/{x.path.name}")[1:-1] for x in (candidate, served))
    renamed = State(**json.loads(json.dumps(asdict(state)).replace(old, new)))
    moved = replace(renamed, verified="", is_moving=False)
    served.write(moved)
    candidate.state_file.unlink()
    return moved
