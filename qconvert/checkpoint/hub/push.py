"""What a push adds to a repository and removes from it. Other people's files stay as they are."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.checkpoint.card import CARD_FILE, ORIGINAL_CARD_FILE, is_marked
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.hub.errors import HubFailure
from qconvert.checkpoint.hub.repository import Repository, would_be_loaded
from qconvert.checkpoint.hub.upload import looking_at, upload
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.loader_files import STORAGE_SETTINGS, is_licence
from qconvert.checkpoint.output.conflicting_weights import index_of_single, needs_index
from qconvert.checkpoint.quantization import config
from qconvert.checkpoint.read import INDEX_FILE, is_weight_file
from qconvert.progress import say

Files = dict[str, Path | bytes]


def check_ahead(repo: str, models: Sequence[Path]) -> None:
    """Refuses what is sure to be refused after the work. `models` are those that the work reads."""
    with suppress(HubFailure), looking_at(repo) as there:  # the push will say what is wrong

        def is_copy(file: str, folder: Path) -> bool:
            return (folder / file).is_file() and checksum(folder / file) == there.checksum(file)

        foreign = {x for x in there.files if would_be_loaded(x) and x not in there.ours}
        if "config.json" in foreign and any(
            is_copy("config.json", x) and config.find(read_json(x / "config.json")) for x in models
        ):
            return  # it may be this very checkpoint, uploaded by other means
        rewritten = {x for x in foreign if x in STORAGE_SETTINGS or is_weight_file(x)}
        copied = {x for x in foreign - rewritten for y in models if not y.is_dir() or is_copy(x, y)}
        there.refuse(foreign - copied)


def push(
    repo: str, folder: Path, files: Files, listing: Callable[[dict[str, str]], Mapping[str, bytes]]
) -> str:
    """`listing` makes the file by which the next push knows this one's, from their checksums."""
    with looking_at(repo) as there:
        foreign = there.files.keys() - there.ours
        if needs_index(files, foreign):
            files = files | {INDEX_FILE: index_of_single(folder)}
        files = _around_documents(there, files)
        same = {x for x in foreign & files.keys() if there.checksum(x) == checksum(files[x])}
        taken = {*files, *listing({})}
        there.refuse({x for x in foreign - same if x in taken or would_be_loaded(x)})
        stale = sorted(there.ours - taken - {CARD_FILE})
        if CARD_FILE not in taken and there.has_our_card:
            stale.append(CARD_FILE)  # it describes another checkpoint
    files = {file: x for file, x in files.items() if file not in same}
    files |= listing({file: checksum(x) for file, x in files.items()})
    say(f"Uploading {len(files)} files to {repo}")
    return upload(there, files, stale)


def _around_documents(there: Repository, files: Files) -> Files:
    """Somebody's card or licence stays, and is no reason to refuse."""
    files = dict(files)
    for file in files.keys() & there.files.keys():
        is_document = file in (CARD_FILE, ORIGINAL_CARD_FILE) or is_licence(file)
        if not is_document or _may_replace(there, file, files[file]):
            continue
        content = files.pop(file)
        if is_licence(file):
            files[f"ORIGINAL_{file}"] = content
        say(f"  {file} of {there.name} is not qconvert's, and stays as it is")
    return files


def _may_replace(there: Repository, file: str, content: Path | bytes) -> bool:
    if file not in there.ours:
        return there.checksum(file) == checksum(content)
    # A card that the user wrote, and we only carried, gives way to a newer one of theirs alone.
    is_generated = file == CARD_FILE and isinstance(content, bytes) and is_marked(content)
    return not is_generated or there.has_our_card
