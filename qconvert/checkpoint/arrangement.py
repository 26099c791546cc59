"""Tensors that are stored transposed, interleaved or stacked, and seen as ordinary matrices."""

import math
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.schemes import DTYPE_BYTES, TensorSpec


class Piece(NamedTuple):
    """Where a tensor lies in the stored tensor `whole`: its rows are `part` of `parts`.

    With an `item`, that is a stack of `items` matrices. With a `run`, each row is cut into runs of
    that length, along one more axis.
    """

    whole: str
    is_transposed: bool = False
    part: int = 0
    parts: int = 1
    is_interleaved: bool = False
    item: int | None = None
    items: int = 1
    run: int = 0

    def whole_spec(self, own: TensorSpec) -> TensorSpec:
        shape = (own.shape[0] * self.parts, *own.shape[1:])[:: -1 if self.is_transposed else 1]
        if self.run:
            shape = (shape[0], shape[1] // self.run, self.run)
        return TensorSpec(own.dtype, shape if self.item is None else (self.items, *shape))

    def own_spec(self, whole: TensorSpec) -> TensorSpec:
        rows, *rest = whole.shape[self.item is not None :][:: -1 if self.is_transposed else 1]
        rest = [math.prod(rest)] if self.run else rest
        return TensorSpec(whole.dtype, (rows // self.parts, *rest))

    def within(self, matrix: np.ndarray) -> np.ndarray:
        """Its place in the whole, or in its item of a stack."""
        matrix = matrix.T if self.is_transposed else matrix
        if self.is_interleaved:
            return matrix[self.part :: self.parts]
        height = len(matrix) // self.parts
        return matrix[self.part * height : (self.part + 1) * height]


@dataclass(frozen=True)
class Arrangement:
    """By the name that each piece has in a view. Any other tensor is stored as it is seen."""

    pieces: Mapping[str, Piece] = field(default_factory=dict)

    def stored_name(self, name: str) -> str:
        return piece.whole if (piece := self.pieces.get(name)) else name

    def stored_specs(self, specs: Mapping[str, TensorSpec]) -> Mapping[str, TensorSpec]:
        if not self.pieces:
            return specs
        pairs = ((name, spec, self.pieces.get(name)) for name, spec in specs.items())
        return dict((x.whole, x.whole_spec(spec)) if x else (name, spec) for name, spec, x in pairs)

    def view(self, stored: Checkpoint) -> Checkpoint:
        if not self.pieces:
            return stored
        added = {
            name: Derived(
                piece.own_spec(stored.specs[piece.whole]),
                partial(_read, stored, piece),
                stacked_in=None if piece.item is None else piece.whole,
            )
            for name, piece in self.pieces.items()
        }
        return stored.with_tensors(added, {piece.whole for piece in self.pieces.values()})


AS_SEEN = Arrangement()


def _words(data: np.ndarray, spec: TensorSpec) -> np.ndarray:
    return data.view(f"u{DTYPE_BYTES[spec.dtype]}")


def _read(stored: Checkpoint, piece: Piece) -> np.ndarray:
    spec, is_item = stored.specs[piece.whole], piece.item is not None
    data = (
        stored.read(piece.whole)
        if piece.item is None
        else stored.read_item(piece.whole, piece.item)
    )
    return piece.within(_words(data, spec).reshape(spec.shape[is_item:])).ravel().view(np.uint8)


class Assembly:
    """Collects pieces, which come in parts of any size and from any thread, into stored tensors."""

    def __init__(self, arrangement: Arrangement, specs: Mapping[str, TensorSpec]) -> None:
        self._pieces, self._specs = arrangement.pieces, specs
        self._lock = threading.Lock()
        self._begun: dict[str, np.ndarray] = {}
        self._missing = Counter({name: specs[name].nbytes for name in self._pieces})
        self._members: dict[tuple[str, int | None], list[str]] = {}
        for name, piece in self._pieces.items():
            self._members.setdefault((piece.whole, piece.item), []).append(name)

    def add(self, name: str, values: np.ndarray, start: int) -> tuple[np.ndarray, int] | None:
        """Once a stored matrix is whole: its values, and its offset in the stored tensor."""
        piece, data = self._pieces[name], np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        members = self._members[piece.whole, piece.item]
        with self._lock:
            if name not in self._begun:
                self._begun[name] = np.empty(self._specs[name].nbytes, np.uint8)
            self._begun[name][start : start + len(data)] = data
            self._missing[name] -= len(data)
            if any(self._missing[x] for x in members):
                return None
            ready = {x: self._begun.pop(x) for x in members}
        spec = piece._replace(item=None).whole_spec(self._specs[name])
        matrix = _words(np.empty(spec.nbytes, np.uint8), spec).reshape(spec.shape)
        for member, own in ready.items():
            place = self._pieces[member].within(matrix)
            place[...] = _words(own, spec).reshape(place.shape)
        return matrix, (piece.item or 0) * spec.nbytes
