"""The weight files: against the index, against their checksums, and those that a loader skips."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from qconvert import rules
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.read import INDEX_FILE, SINGLE_FILE, Checkpoint, read_index
from qconvert.checkpoint.record import Record
from qconvert.findings import Finding, Severity
from qconvert.models.names import is_mtp
from qconvert.progress import progress

# An index that is copied from the original lists these, though no server needs them.
_DISPENSABLE = ("lm_head.weight", "inv_freq", "position_ids")

_THREADS = 4


def check_shards(checkpoint: Checkpoint) -> Iterator[Finding]:
    has_index = INDEX_FILE in checkpoint.location.files
    shards = set(checkpoint.shard_of.values())
    if has_index and shards:
        yield from _check_index(checkpoint)
    elif shards and SINGLE_FILE not in shards:
        message = f"there is no {INDEX_FILE}: a server loads the shards, but transformers cannot"
        fix = rules.table()["index-mismatch"].fix
        yield rules.finding("file-missing", INDEX_FILE, message, fix, severity="warning")
    for file in checkpoint.location.files:
        is_stray = file.endswith(".safetensors") and "/" not in file and file not in shards
        if is_stray and not (has_index and file.startswith("consolidated")):  # see `spellings`
            yield _stray(file, has_index)


def _check_index(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Servers read all of each file that is listed; transformers 4 trusts the list of tensors."""
    listed, stored = read_index(checkpoint.location), checkpoint.shard_of
    if listed == stored:
        return
    for name in (x for x in listed if x not in stored):
        is_stale = f"{name}_packed" in stored or f"{name.removesuffix('weight')}qweight" in stored
        is_lost = not (is_stale or is_mtp(name) or name.endswith(_DISPENSABLE))
        message = f"the index lists {name} in {listed[name]}, but no shard holds it"
        severity: Severity = "error" if is_lost else "warning"
        yield rules.finding("index-mismatch", name, message, severity=severity)
    for name, shard in stored.items():
        if listed.get(name) != shard:
            says = f"puts it in {listed[name]}" if name in listed else "leaves it out"
            message = (
                f"{name} is in {shard}, but the index {says}: a server loads it all the same, and "
                "tools that trust the index, such as transformers 4, may not"
            )
            yield rules.finding("index-mismatch", name, message, severity="warning")


def _stray(file: str, has_index: bool) -> Finding:
    if file.startswith("."):  # such as macOS leaves on other file systems
        message = f"{file} is hidden, so no loader reads it"
        return rules.finding("file-stray", file, message, severity="note")
    if not has_index:
        message = f"with no index, a server loads {file} as well as {SINGLE_FILE}, in any order"
        return rules.finding("file-stray", file, message)
    if file == SINGLE_FILE:
        message = f"transformers loads {file}, and a server the shards that were checked"
        fix = "remove the one that is out of date"
        return rules.finding("file-stray", file, message, fix, severity="warning")
    message = f"the index does not list {file}, so no loader reads it"
    return rules.finding("file-stray", file, message, "list it, or move it away", severity="note")


def check_checksums(
    checkpoint: Checkpoint, record: Record | None, known: Mapping[str, str] | None = None
) -> Iterator[Finding]:
    """Shards must be the bytes that qconvert wrote. Other files are judged by what they say."""
    if not record or not record.checksums:
        return
    shards = sorted(set(checkpoint.shard_of.values()))
    for shard in (x for x in shards if x not in record.checksums):
        message = f"{shard} is not one of the files that qconvert wrote, and has no checksum"
        yield rules.finding("checksum-absent", shard, message)
    found = dict(known or {})
    if unread := [x for x in shards if x in record.checksums and x not in found]:
        paths = [checkpoint.location.path(x) for x in unread]
        with (
            progress("Comparing checksums", len(paths)) as advance,
            ThreadPoolExecutor(_THREADS) as pool,
        ):
            for shard, own in zip(unread, pool.map(checksum, paths), strict=True):
                found[shard] = own
                advance(1)
    for shard in shards:
        if shard in record.checksums and found[shard] != record.checksums[shard]:
            message = f"{shard} has changed since qconvert wrote it: its SHA-256 is another"
            yield rules.finding("checksum-mismatch", shard, message)
