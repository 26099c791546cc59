"""Which files of a checkpoint qconvert wrote, and whether they are still as it wrote them."""

import filecmp
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.checkpoint.card import CARD_FILE, ORIGINAL_CARD_FILE, is_marked, is_unedited
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.location import is_spelled_as_hub_id, list_files
from qconvert.checkpoint.read import INDEX_FILE, is_loaders_file
from qconvert.checkpoint.record import RECORD_FILE, Record, Source, record_in, write_record
from qconvert.errors import QconvertError

_THREADS = 4
_WRITTEN_WITH_RECORD = ("config.json", CARD_FILE)
_MOMENT_NS = 2 * 10**9


@dataclass(frozen=True)
class Ownership:
    """Any other file is the user's own."""

    intact: frozenset[str] = frozenset()
    edited: frozenset[str] = frozenset()


def record_files(folder: Path) -> None:
    """Of a new checkpoint, in which everything is ours. The card carries its own checksum."""
    if record := record_in(folder):
        shards = record.checksums or {}
        files = (x for x in list_files(folder) if x not in (RECORD_FILE, CARD_FILE))
        sums = {file: shards.get(file) or checksum(folder / file) for file in files}
        write_record(folder, replace(record, files=sums))


def ownership(folder: Path) -> Ownership:
    try:
        record = record_in(folder)
    except QconvertError:  # a damaged record vouches for nothing
        record = None
    if record is None:
        return Ownership()
    present = [x for x in list_files(folder) if _is_plain_file(folder, x)]
    sums = (record.checksums or {}) | (record.files or {})
    listed = [x for x in present if x in sums]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(checksum, (folder / x for x in listed))
        is_intact = {file: x == sums[file] for file, x in zip(listed, found, strict=True)}
    if record.files is None:
        is_intact = _unlisted(folder, present, record.source) | is_intact
    is_intact[RECORD_FILE] = True
    card = (folder / CARD_FILE).read_bytes() if CARD_FILE in present else b""
    if is_marked(card):
        is_intact[CARD_FILE] = is_unedited(card) and _is_sealed_or_old(folder, record)
    intact = frozenset(file for file, x in is_intact.items() if x)
    return Ownership(intact, frozenset(is_intact) - intact)


def _is_sealed_or_old(folder: Path, record: Record) -> bool:
    return record.files is not None or _is_as_old_as_record(folder, CARD_FILE)


def _is_plain_file(folder: Path, file: str) -> bool:
    """qconvert writes no links."""
    return (folder / file).is_file() and (folder / file).resolve() == folder.resolve() / file


def _unlisted(folder: Path, present: list[str], source: Source) -> dict[str, bool]:
    """The first release listed only the shards. It copied the other files from the source."""
    is_intact = {}
    for file in (x for x in present if x != CARD_FILE):
        original = _in_source(source, CARD_FILE if file == ORIGINAL_CARD_FILE else file)
        if original and filecmp.cmp(original, folder / file, shallow=False):
            is_intact[file] = True
        elif is_loaders_file(file) or file in (INDEX_FILE, ORIGINAL_CARD_FILE):
            is_intact[file] = _is_as_old_as_record(folder, file)
    return is_intact


def _in_source(source: Source, file: str) -> Path | None:
    path = Path(source.model, file)
    if is_spelled_as_hub_id(source.model):
        from huggingface_hub import constants

        cached = f"models--{source.model.replace('/', '--')}/snapshots/{source.revision}"
        path = Path(constants.HF_HUB_CACHE, cached, file)
    return path if path.is_absolute() and path.is_file() else None


def _is_as_old_as_record(folder: Path, file: str) -> bool:
    """The second date shows an old file that was moved in later."""
    found, record = (folder / file).stat(), (folder / RECORD_FILE).stat()
    written = record.st_mtime_ns + _MOMENT_NS * (file in _WRITTEN_WITH_RECORD)
    return found.st_mtime_ns <= written and found.st_ctime_ns <= record.st_ctime_ns + _MOMENT_NS
