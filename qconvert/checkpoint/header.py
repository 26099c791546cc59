"""The header of a safetensors file: read, to find a tensor's bytes, and built, to stream them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from qconvert.checkpoint.json_files import refuse_pointer
from qconvert.errors import failing_as
from qconvert.formats.schemes import DTYPE_BYTES, TensorSpec

_LENGTH_BYTES = 8
_shared_spec = lru_cache(1024)(TensorSpec)  # a hundred thousand experts have only a few shapes


@dataclass(frozen=True, slots=True)
class Entry:
    spec: TensorSpec
    offset: int  # from the start of the file


def read_header(path: Path) -> dict[str, Entry]:
    # The library takes a list where an entry should be an object, hence TypeError.
    kinds = SafetensorError, OSError, ValueError, TypeError, RecursionError
    with failing_as(f"{path} is truncated or damaged", "download or copy it again", *kinds):
        with path.open("rb") as file:
            start = file.read(64)
            refuse_pointer(path, start)
            # The library checks the header against the file's size, but does not give offsets.
            with safe_open(path, framework="numpy"):
                length = int.from_bytes(start[:_LENGTH_BYTES], "little")
                file.seek(_LENGTH_BYTES)
                header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        data = _LENGTH_BYTES + length
        return {
            name: Entry(_shared_spec(x["dtype"], tuple(x["shape"])), data + x["data_offsets"][0])
            for name, x in header.items()
        }


def build_header(specs: Mapping[str, TensorSpec]) -> tuple[bytes, dict[str, Entry]]:
    """The bytes that start a file of these tensors, and where each tensor belongs."""
    starts, end = {}, 0
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    # Widest types first, so that every tensor is aligned although the format allows no gaps.
    for name, spec in sorted(specs.items(), key=lambda item: -DTYPE_BYTES[item[1].dtype]):
        starts[name], end = end, end + spec.nbytes
        header[name] = {
            "dtype": spec.dtype,
            "shape": spec.shape,
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return prefix, {name: Entry(specs[name], len(prefix) + at) for name, at in starts.items()}


def natural_order(name: str) -> str:
    """A sort key under which layer 2 comes before layer 10."""
    return " ".join(part.zfill(6) if part.isdigit() else part for part in name.split("."))
