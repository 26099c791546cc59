"""Every stored weight is finite, including rows that no probe would reach."""

import hashlib
import threading
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qconvert import rules
from qconvert.checkpoint.floats import SCALE_SUFFIXES
from qconvert.checkpoint.header import read_header
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.formats.schemes import TensorSpec
from qconvert.progress import progress

_PIECE_BYTES = 1 << 22
_THREADS = 4

# By type: the integer of its width, its bits without the sign, and the least that is not finite.
_NOT_FINITE = {
    "F8_E4M3": (np.uint8, 0x7F, 0x7F),
    "F8_E5M2": (np.uint8, 0x7F, 0x7C),
    "F16": (np.uint16, 0x7FFF, 0x7C00),
    "BF16": (np.uint16, 0x7FFF, 0x7F80),
    "F32": (np.uint32, 0x7FFFFFFF, 0x7F800000),
}


class Scan(NamedTuple):
    """`checksums` are those that were asked for, by shard."""

    findings: list[Finding]
    checksums: dict[str, str]


def scan_weights(stored: Checkpoint, hashed: Collection[str] = ()) -> Scan:
    """Reads each shard once, from its start to its end, also for its checksum if it is `hashed`."""
    shards, is_over = sorted(set(stored.shard_of.values())), threading.Event()
    counts: Counter[str] = Counter()

    def scan(shard: str, path: Path) -> str:
        entries = sorted(read_header(path).items(), key=lambda item: item[1].offset)
        sha = hashlib.sha256()
        with path.open("rb") as file:  # the format allows no gap after the header
            sha.update(file.read(entries[0][1].offset))
        for name, entry in entries:
            is_scanned = entry.spec.dtype in _NOT_FINITE and not name.endswith(SCALE_SUFFIXES)
            for start in range(0, entry.spec.nbytes, _PIECE_BYTES):
                if not is_over.is_set() and (is_scanned or shard in hashed):
                    piece = stored.read(name, start, _PIECE_BYTES)
                    sha.update(piece.data if shard in hashed else b"")
                    counts[name] += _count_not_finite(entry.spec, piece) if is_scanned else 0
        return sha.hexdigest()

    checksums: dict[str, str] = {}
    with progress("Scanning weights", len(shards)) as advance, ThreadPoolExecutor(_THREADS) as pool:
        try:
            # On this thread, Ctrl-C can end the wait for a download.
            paths = map(stored.location.path, shards)
            for shard, checksum in zip(shards, pool.map(scan, shards, paths), strict=True):
                checksums |= {shard: checksum} if shard in hashed else {}
                advance(1)
        finally:
            is_over.set()
    findings = []
    for name in filter(counts.get, stored.specs):
        size = stored.specs[name].size
        message = f"{name} holds NaN or infinity ({counts[name]} of {size} values)"
        findings.append(rules.finding("weight-not-finite", name, message))
    return Scan(findings, checksums)


def _count_not_finite(spec: TensorSpec, piece: np.ndarray) -> int:
    integer, magnitude, least = _NOT_FINITE[spec.dtype]
    least += spec.is_bound and spec.dtype != "F8_E4M3"  # then only NaN counts
    return int(np.count_nonzero(piece.view(integer) & magnitude >= least))
