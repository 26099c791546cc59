"""What a method did to each module's channels, as it is kept with the checkpoint.

The file is in the safetensors format, under a name that no loader takes for weights.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from qconvert.checkpoint.json_files import write_at_once
from qconvert.errors import QconvertError, failing_as

FOLDS_FORMAT = 2  # 1 has no angles
_TYPES = np.float32, np.int32, np.int32, np.float32  # of the fields of a move


class Move(NamedTuple):
    """Along one axis, channel i is multiplied by `scale[i]`. Then `order[j]` takes place j.

    In between, it becomes `cos(angles[i])` of itself, and `sin(angles[i])` of `partners[i]`.
    """

    scale: np.ndarray | None = None
    order: np.ndarray | None = None
    partners: np.ndarray | None = None
    angles: np.ndarray | None = None

    @property
    def is_made(self) -> bool:
        return any(x is not None for x in self)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """To the first axis."""
        scaled = values if self.scale is None else (values.T * self.scale).T
        if self.angles is not None:
            own, other = scaled.T, scaled[self.partners].T
            scaled = (own * np.cos(self.angles) + other * np.sin(self.angles)).T
        return scaled if self.order is None else scaled[self.order]


class Moves(NamedTuple):
    """Of a weight seen as `[out, in]`, before any padding."""

    rows: Move = Move()
    columns: Move = Move()


def write_folds(path: Path, modules: Mapping[str, Moves]) -> None:
    """A vector that several modules share is stored once."""
    vectors: dict[str, np.ndarray] = {}

    def kept(values: np.ndarray | None, kind: type) -> str | None:
        if values is None:
            return None
        own: np.ndarray = np.ascontiguousarray(values, kind)
        vectors[key := xxhash.xxh3_128_hexdigest(own.data)] = own
        return key

    # Without angles, it stays readable for the releases that know none.
    is_turned = any(x.angles is not None for moves in modules.values() for x in moves)
    version, types = (FOLDS_FORMAT, _TYPES) if is_turned else (1, _TYPES[:2])
    listed = {
        module: [list(map(kept, x, types)) for x in moves]
        for module, moves in sorted(modules.items())
    }
    facts = json.dumps({"format": version, "modules": listed}, separators=(",", ":"))
    write_at_once(path, save(vectors, {"folds": facts}))


def read_folds(path: Path) -> dict[str, Moves]:
    kinds = SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError
    with (
        failing_as(f"{path} is damaged", "download or copy it again", *kinds),
        safe_open(path, "numpy") as file,
    ):
        facts = json.loads(file.metadata()["folds"])
        if facts["format"] > FOLDS_FORMAT:
            message = (
                f"{path} has format {facts['format']}; this qconvert reads up to {FOLDS_FORMAT}"
            )
            raise QconvertError(message, "upgrade qconvert")
        vectors: dict[str | None, Any] = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        vectors[None] = None
        return {
            module: Moves(*(Move(*(vectors[key] for key in keys)) for keys in moves))
            for module, moves in facts["modules"].items()
        }
