"""A source with model.safetensors and also shards. transformers loads the one, vLLM the others."""

import re

import numpy as np

from qconvert.checkpoint.fingerprint import fingerprint
from qconvert.checkpoint.read import INDEX_FILE, SINGLE_FILE, Checkpoint, open_shards, read_index
from qconvert.errors import BadSource
from qconvert.progress import progress

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_PIECE_BYTES = 1 << 26
_TIED = {"lm_head.weight"}  # one save may leave it out


def check_second_copy(source: Checkpoint, thorough: bool = False) -> None:
    """Refuses if the two differ. Unless `thorough`, it reads a sample, and downloads nothing."""
    single = source.unmerged
    shards, is_whole = _other_shards(single)
    if not shards:
        return
    other = open_shards(single.location, single.config, shards)
    shared = [name for name in other.specs if name in single.specs]
    unlike = (other.specs.keys() - single.specs.keys() - _TIED) | {
        name for name in shared if other.specs[name] != single.specs[name]
    }
    is_local = not (single.bytes_to_download or other.bytes_to_download)
    if (
        unlike
        or (is_whole and single.specs.keys() - other.specs.keys() - _TIED)
        or (is_local and fingerprint(single, shared) != fingerprint(other, shared))
        or (thorough and not _are_equal(single, other, shared))
    ):
        raise BadSource(
            f"{source.name} holds two sets of weights that differ: transformers loads "
            f"{SINGLE_FILE}, and a server loads shards such as {shards[0]}",
            f"move away the one that is out of date: {SINGLE_FILE}, or the shards and their index",
        )


def _other_shards(single: Checkpoint) -> tuple[list[str], bool]:
    """And whether an index says that they are all there are.

    An index whose shards are gone is only a leftover: no loader gets weights from it.
    """
    files, own = set(single.location.files), set(single.shard_of.values())
    if SINGLE_FILE not in own or sum(x.endswith(".safetensors") for x in files) == 1:
        return [], False
    if INDEX_FILE not in files:
        return sorted(set(filter(_SHARD.fullmatch, files)) - own), False
    listed = set(read_index(single.location).values())
    return sorted(listed & files - own), listed <= files


def _are_equal(single: Checkpoint, other: Checkpoint, names: list[str]) -> bool:
    total = sum(single.specs[name].nbytes for name in names)
    with progress("Comparing the source's two sets of weights", total) as advance:
        for name in names:
            for start in range(0, single.specs[name].nbytes, _PIECE_BYTES):
                first, second = (x.read(name, start, _PIECE_BYTES) for x in (single, other))
                if not np.array_equal(first, second):
                    return False
                advance(len(first))
    return True
