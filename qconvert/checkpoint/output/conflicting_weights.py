"""Other people's files that a loader would take in place of a checkpoint's weights, or as well."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from qconvert.checkpoint.header import read_header
from qconvert.checkpoint.json_files import json_bytes
from qconvert.checkpoint.read import INDEX_FILE, SINGLE_FILE

# transformers prefers the first to any shards, and vLLM obeys the second. It takes the last for a
# description of the quantization.
_PREFERRED = (SINGLE_FILE, INDEX_FILE, "hf_quant_config.json")


def is_mistrals_weights(file: str) -> bool:
    """vLLM looks for that name in every subfolder."""
    return fnmatchcase(file.rpartition("/")[2], "consolidated*.safetensors")


def is_conflicting(file: str, ours: Collection[str]) -> bool:
    return file not in ours and (file in _PREFERRED or is_mistrals_weights(file))


def needs_index(ours: Collection[str], others: Iterable[str]) -> bool:
    """Without one, vLLM loads every safetensors file at the top of the folder."""
    beside = (x for x in others if "/" not in x and x not in ours and not is_conflicting(x, ours))
    is_single = SINGLE_FILE in ours and INDEX_FILE not in ours
    return is_single and any(x.endswith(".safetensors") for x in beside)


def index_of_single(folder: Path) -> bytes:
    entries = read_header(folder / SINGLE_FILE)
    metadata = {"total_size": sum(entry.spec.nbytes for entry in entries.values())}
    return json_bytes({"metadata": metadata, "weight_map": dict.fromkeys(entries, SINGLE_FILE)})
