"""The shards are the bytes that qconvert wrote. The other files are judged by what they say."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from qconvert import rules
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.record import Record
from qconvert.findings import Finding
from qconvert.progress import progress

_THREADS = 4


def check_checksums(checkpoint: Checkpoint, record: Record | None) -> Iterator[Finding]:
    if not record or not record.checksums:
        return
    shards = sorted(set(checkpoint.shard_of.values()))
    for shard in (x for x in shards if x not in record.checksums):
        message = f"{shard} is not one of the files that qconvert wrote, and has no checksum"
        yield rules.finding("checksum-absent", shard, message)
    paths = {x: checkpoint.location.path(x) for x in shards if x in record.checksums}
    with (
        progress("Comparing checksums", len(paths)) as advance,
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        for shard, found in zip(paths, pool.map(checksum, paths.values()), strict=True):
            if found != record.checksums[shard]:
                message = f"{shard} has changed since qconvert wrote it: its SHA-256 is another"
                yield rules.finding("checksum-mismatch", shard, message)
            advance(1)
