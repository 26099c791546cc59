"""Tells one fine-tune from another by a sample of every tensor, however the shards are cut."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import xxhash

from qconvert.checkpoint.digests import adapter_digest
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.record import Source

# Records hold fingerprints, so these must not change.
_ALL_BYTES = 32 << 20
_LEAST_BYTES = 1 << 12  # a disk reads no less
_WINDOWS = 8
_PARTS = 4


def source_of(checkpoint: Checkpoint) -> Source:
    """A Hub model is pinned by its commit instead."""
    revision, merge = checkpoint.location.revision, checkpoint.merge
    merged = adapter_digest(merge.adapter, merge.files) if merge else None
    return Source(checkpoint.name, revision, None if revision else fingerprint(checkpoint), merged)


def fingerprint(checkpoint: Checkpoint, names: Iterable[str] | None = None) -> str:
    stored = checkpoint.unmerged
    ordered = sorted(stored.specs if names is None else names)
    share = max(_ALL_BYTES // max(len(ordered), 1), _LEAST_BYTES)

    def of_part(part: int) -> bytes:
        found = xxhash.xxh3_128()
        for name in ordered[part::_PARTS]:
            spec = stored.specs[name]
            found.update(f"{name} {spec.dtype} {list(spec.shape)}".encode(errors="replace"))
            for start, count in _windows(spec.nbytes, share):
                found.update(stored.read(name, start, count).data)
        return found.digest()

    with ThreadPoolExecutor(_PARTS) as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(of_part, range(_PARTS))))


def _windows(size: int, share: int) -> list[tuple[int, int]]:
    """The last is at the end, where the rows of added tokens are."""
    if size <= share:
        return [(0, size)]
    count = min(_WINDOWS, share // _LEAST_BYTES)
    length = share // count
    return [((size - length) * (at + 1) // count, length) for at in range(count)]
