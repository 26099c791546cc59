"""A new checkpoint takes an old one's place, and whatever the user had put there stays.

The folders are swapped by two renames, so that no loader sees a mixture. The user's files then
move over one by one, and after a kill `finish_replacing` moves the rest.
"""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from qconvert.checkpoint.card import CARD_FILE, is_marked
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.json_files import sync, write_at_once
from qconvert.checkpoint.location import list_files
from qconvert.checkpoint.output.conflicting_weights import (
    index_of_single,
    is_conflicting,
    needs_index,
)
from qconvert.checkpoint.output.destination import check_movable, holds_files, partial_of
from qconvert.checkpoint.output.ownership import ownership
from qconvert.checkpoint.output.permissions import inherit_access, spread_mode
from qconvert.checkpoint.output.redaction import store_record
from qconvert.checkpoint.read import INDEX_FILE
from qconvert.checkpoint.record import RECORD_FILE, record_in
from qconvert.progress import say

_REPLACED = "replaced"
_TRASH = "trash"


def swap_in(new: Path, output: Path) -> None:
    """The caller holds the lock of `output`."""
    replaced = partial_of(output) / _REPLACED
    owned = ownership(output)
    if output.exists():
        check_movable(output)
        add_index_if_needed(new, output, owned)
        inherit_access(new, output)
        output.rename(replaced)
    new.rename(output)
    sync(output.parent)
    if replaced.exists():
        _take_over(replaced, output, owned)


def finish_replacing(output: Path) -> None:
    """Undoes a swap that stopped between its renames, and completes one that got past them."""
    replaced = partial_of(output) / _REPLACED
    shutil.rmtree(partial_of(output) / _TRASH, ignore_errors=True)
    if replaced.exists() and not holds_files(output):  # a script may have made the folder again
        replaced.rename(output)
    elif replaced.exists() and (output / RECORD_FILE).exists():
        _take_over(replaced, output, ownership(replaced))


def discard(folder: Path) -> None:
    """Renamed first, so that no run finds it half deleted."""
    if folder.exists():
        shutil.rmtree(folder.with_name(_TRASH), ignore_errors=True)
        shutil.rmtree(folder.rename(folder.with_name(_TRASH)))


def set_aside(path: Path, place: Path) -> None:
    """Moves `path` next to `place`, under a name that no loader reads."""
    names = (f"{place.name}.kept" + f"-{x}" * (x > 1) for x in count(1))
    unused = (x for x in names if not any(os.path.lexists(y.with_name(x)) for y in (path, place)))
    free = place.with_name(next(unused))
    path.rename(free)
    say(f"  Your {place.name} would not fit the new checkpoint, and is kept as {free}")


def add_index_if_needed(new: Path, output: Path, ours: Collection[str]) -> None:
    """An index keeps vLLM from loading the user's safetensors files along with ours."""
    staying = {x.name for x in output.iterdir()}.difference(ours)
    record = record_in(new)
    if record and needs_index([x.name for x in new.iterdir()], staying):
        write_at_once(new / INDEX_FILE, index_of_single(new))
        spread_mode(new)
        files = (record.files or {}) | {INDEX_FILE: checksum(new / INDEX_FILE)}
        store_record(new, replace(record, files=files), output.name)


def _take_over(old: Path, output: Path, owned: dict[str, bool]) -> None:
    ours = [x.name for x in output.iterdir()]
    for path in _of_the_user(old, old, output, owned):
        file = path.relative_to(old).as_posix()
        place = output / file
        place.parent.mkdir(parents=True, exist_ok=True)
        if file == CARD_FILE and _is_card(path, is_ours=False) and _is_card(place, is_ours=True):
            path.replace(place)
            say(f"  {place} is yours, and stays: it may describe the earlier checkpoint")
        elif _is_copy(path, place):
            continue
        elif os.path.lexists(place) or file in owned or is_conflicting(file, ours):
            set_aside(path, place)
        else:
            path.rename(place)
    for file in (x for x in list_files(output) if "/" in x and is_conflicting(x, ours)):
        set_aside(output / file, output / file)  # its folder has moved whole
    sync(output)
    discard(old)


def _of_the_user(folder: Path, old: Path, output: Path, owned: dict[str, bool]) -> Iterator[Path]:
    """A folder moves whole, unless one of the two checkpoints has files in it."""
    for path in sorted(folder.iterdir()):
        file = path.relative_to(old).as_posix()
        if owned.get(file):  # it is ours, and intact
            continue
        is_folder = path.is_dir() and not path.is_symlink()
        holds_ours = is_folder and any(x.startswith(f"{file}/") for x in owned)
        if holds_ours or (is_folder and (output / file).is_dir()):
            yield from _of_the_user(path, old, output, owned)
        else:
            yield path


def _is_card(path: Path, is_ours: bool) -> bool:
    return path.is_file() and is_marked(path.read_bytes()) == is_ours


def _is_copy(path: Path, place: Path) -> bool:
    is_plain = path.is_file() and place.is_file() and not path.is_symlink()
    return is_plain and filecmp.cmp(path, place, shallow=False)
