"""Brings a checkpoint's tensors into the system's file cache, while the caller computes."""

import threading
from collections.abc import Iterable
from contextlib import suppress

from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import QconvertError

_PIECE_BYTES = 1 << 24

_reading = threading.Lock()


def read_ahead(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Returns at once. While an earlier call is still at work, the disk is busy enough."""
    files = checkpoint.unmerged
    stored = dict.fromkeys(checkpoint.stacked_name(x) or checkpoint.name_before(x) for x in names)

    def read() -> None:
        try:
            with suppress(QconvertError, OSError):  # the real reader reports it
                for name in filter(files.specs.__contains__, stored):
                    for start in range(0, files.specs[name].nbytes, _PIECE_BYTES):
                        files.read(name, start, _PIECE_BYTES)
        finally:
            _reading.release()

    if _reading.acquire(blocking=False):
        threading.Thread(target=read, daemon=True).start()
