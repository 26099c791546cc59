"""The header of a safetensors file: read, to find a tensor's bytes, and built, to stream them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from qconvert.errors import QconvertError, first_line
from qconvert.formats.schemes import DTYPE_BYTES, TensorSpec

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Entry:
    spec: TensorSpec
    offset: int  # from the start of the file


def read_header(path: Path) -> dict[str, Entry]:
    try:
        # The library checks the header against the file's size, but does not give offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise QconvertError(
            f"{path} is truncated or damaged: {first_line(error)}",
            "download or copy it again; in a git clone, run `git lfs pull`",
        ) from error
    header.pop("__metadata__", None)
    return {
        name: Entry(
            TensorSpec(info["dtype"], tuple(info["shape"])),
            _LENGTH_BYTES + length + info["data_offsets"][0],
        )
        for name, info in header.items()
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
