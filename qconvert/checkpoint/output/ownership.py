"""Which files of a checkpoint qconvert wrote, and whether they are still as it wrote them."""

import filecmp
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.card import CARD_FILE, ORIGINAL_CARD_FILE, is_marked, is_unedited
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.loader_files import is_read_by_name
from qconvert.checkpoint.location import is_spelled_as_hub_id, list_files
from qconvert.checkpoint.output.redaction import store_record
from qconvert.checkpoint.read import INDEX_FILE
from qconvert.checkpoint.record import RECORD_FILE, Record, Source, record_in
from qconvert.errors import QconvertError
from qconvert.progress import say

_THREADS = 4
_WORTH_MENTIONING_BYTES = 10**9
_MOMENT_NS = 2 * 10**9


def record_files(folder: Path, name: str) -> None:
    """Of a new checkpoint, in which everything is ours. The card carries its own checksum."""
    if record := record_in(folder):
        shards = record.checksums or {}
        files = (x for x in list_files(folder) if x not in (RECORD_FILE, CARD_FILE))
        sums = {file: shards.get(file) or checksum(folder / file) for file in files}
        store_record(folder, replace(record, files=sums), name)


def ownership(folder: Path) -> dict[str, bool]:
    """Each file that qconvert wrote, and whether it is intact. Any other is the user's own."""
    if (record := _sound_record(folder)) is None:
        return {}
    present = [x for x in list_files(folder) if _is_plain_file(folder, x)]
    sums = (record.checksums or {}) | (record.files or {})
    listed = [x for x in present if x in sums and x != CARD_FILE]
    if sum((folder / x).stat().st_size for x in listed) >= _WORTH_MENTIONING_BYTES:
        say(f"  checking that the files in {folder} are as qconvert wrote them")
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(checksum, (folder / x for x in listed))
        is_intact = {file: x == sums[file] for file, x in zip(listed, found, strict=True)}
    if record.files is None:
        is_intact = _unlisted(folder, present, record) | is_intact
    is_intact[RECORD_FILE] = True
    card = (folder / CARD_FILE).read_bytes() if CARD_FILE in present else b""
    if is_marked(card):
        is_old = record.files is None and _is_as_old_as_record(folder, CARD_FILE)
        is_intact[CARD_FILE] = is_unedited(card) or is_old
    return is_intact


def written_files(folder: Path) -> frozenset[str]:
    """Edited since or not. Where the record lists them all, none is read."""
    if (record := _sound_record(folder)) and record.files:
        return frozenset({*record.files, RECORD_FILE})
    return frozenset(ownership(folder))


def _sound_record(folder: Path) -> Record | None:
    with suppress(QconvertError):  # a damaged record vouches for nothing
        return record_in(folder)
    return None


def _is_plain_file(folder: Path, file: str) -> bool:
    """qconvert writes no links."""
    return (folder / file).is_file() and (folder / file).resolve() == folder.resolve() / file


def _unlisted(folder: Path, present: list[str], record: Record) -> dict[str, bool]:
    """The first release listed only the shards. Before them, it copied the source's files."""
    source, is_intact = _folder_of(record.source), {}
    shard = next((x for x in record.checksums or () if x in present), None)
    for file in (x for x in present if x != CARD_FILE):
        original = source and source / (CARD_FILE if file == ORIGINAL_CARD_FILE else file)
        if file in ("config.json", INDEX_FILE):
            is_intact[file] = _is_as_old_as_record(folder, file)
        elif original and _is_copy_of(original, folder / file):
            is_intact[file] = True
        elif is_read_by_name(file) or file == ORIGINAL_CARD_FILE:
            is_older = shard is not None and _is_no_newer(folder / file, folder / shard, 0)
            if is_older or not original or original.exists():  # else the user added it
                is_intact[file] = is_older
    return is_intact


def _is_copy_of(original: Path, path: Path) -> bool:
    """Not the file itself, as when the output has been moved to where its source was."""
    is_another = original.is_file() and original.resolve() != path.resolve()
    return is_another and filecmp.cmp(original, path, shallow=False)


def _folder_of(source: Source) -> Path | None:
    """If it is still on this machine."""
    path = Path(source.model)
    if is_spelled_as_hub_id(source.model):
        from huggingface_hub import constants

        cached = f"models--{source.model.replace('/', '--')}/snapshots/{source.revision}"
        path = Path(constants.HF_HUB_CACHE, cached)
    return path if path.is_absolute() and os.access(path, os.R_OK | os.X_OK) else None


def _is_as_old_as_record(folder: Path, file: str) -> bool:
    return _is_no_newer(folder / file, folder / RECORD_FILE, _MOMENT_NS)


def _is_no_newer(path: Path, other: Path, slack_ns: int) -> bool:
    """The second date shows an old file that was moved in later."""
    found, anchor = path.stat(), other.stat()
    is_moved_in = found.st_ctime_ns > anchor.st_ctime_ns + _MOMENT_NS
    return found.st_mtime_ns <= anchor.st_mtime_ns + slack_ns and not is_moved_in
