"""Downloads a Hub model's shards one after another, while those that have come are worked on."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError


@contextmanager
def prefetching(source: Checkpoint, shards: Iterable[str] | None = None) -> Iterator[None]:
    """By default all, by name. A reader of a shard that is on its way waits for it."""
    location, is_over = source.stored.location, threading.Event()
    wanted = sorted(set(source.shard_of.values())) if shards is None else dict.fromkeys(shards)
    absent = [shard for shard in wanted if not location.is_local(shard)]

    def fetch() -> None:
        with suppress(QconvertError):  # the reader tries again, and reports it
            for shard in absent:
                if not is_over.is_set():
                    location.path(shard)

    if absent:
        threading.Thread(target=fetch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
