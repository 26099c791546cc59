"""One stored tensor with an adapter's changes: peft's arithmetic, in fp32, some rows at a time."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qconvert.adapters.changes import Lora, Saved
from qconvert.adapters.read import Adapter
from qconvert.checkpoint.arrangement import Piece
from qconvert.checkpoint.floats import as_floats
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.errors import BadSource, not_finite
from qconvert.formats.narrowing import narrow
from qconvert.formats.schemes import FLOAT_DTYPES, TensorSpec

_VALUES_AT_ONCE = 1 << 20


class Term(NamedTuple):
    """The `rows` of expert `item`'s update go to those from `start`, or to a stack's `piece`."""

    lora: Lora
    rows: slice
    item: int | None
    start: int = 0
    piece: Piece | None = None


@dataclass
class Sum:
    """The source's tensor `name`, or the `saved` one in its place, with all that is added."""

    source: Checkpoint
    name: str
    adapter: Adapter
    saved: str | None = None
    tokens: Saved | None = None
    terms: list[Term] = field(default_factory=list)
    biases: list[Lora] = field(default_factory=list)

    @cached_property
    def spec(self) -> TensorSpec:
        own = self.source.specs[self.name]
        return TensorSpec(own.dtype, self.adapter.specs[self.saved].shape) if self.saved else own

    def derived(self) -> Derived:
        if self.spec.dtype not in FLOAT_DTYPES or not self.spec.size:  # such as a counter
            words = self.adapter.words
            return Derived(self.spec, lambda: np.array(words(str(self.saved))).ravel().view("u1"))
        every = np.arange((self.spec.shape or (1,))[0])
        is_stack = len(self.spec.shape) == 3
        # A source in fp8 is decoded whole at each reading.
        by_rows = self.spec.shape and (self.saved or self.name not in self.source.derived)
        return Derived(
            self.spec,
            lambda: self.read_rows(every).ravel(),
            (lambda item: self.read_rows(np.array([item])).ravel()) if is_stack else None,
            read_rows=self.read_rows if by_rows else None,
        )

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Bytes, with a row for each index of the first axis."""
        width = self.spec.nbytes // (self.spec.shape or (1,))[0]
        result = np.empty((len(rows), width), np.uint8)
        for at in range(0, len(rows), self._step):
            values = self._summed(rows[at : at + self._step])
            for term in (x for x in self.terms if x.lora.magnitude and self._is_turned(x)):
                values *= self.adapter.floats(str(term.lora.magnitude)).ravel() / self._column_norms
            if not np.isfinite(values).all():
                message = f"{self.name} is not finite once {self.adapter.name} is merged"
                raise BadSource(message, "the adapter is damaged: use an earlier save")
            stored = (
                values if self.spec.dtype == "F32" else narrow(self.name, values, self.spec.dtype)
            )
            result[at : at + self._step] = stored.view(np.uint8)
        return result

    @cached_property
    def _step(self) -> int:
        count = (self.spec.shape or (1,))[0]
        is_whole = self.name in self.source.derived and len(self.spec.shape) < 3 and not self.saved
        return count if is_whole else max(1, _VALUES_AT_ONCE * count // self.spec.size)

    def _summed(self, rows: np.ndarray) -> np.ndarray:
        values, adapter = self._before(rows), self.adapter
        for lora in self.biases:
            values += adapter.floats(str(lora.bias))[rows, None] * np.float32(lora.scale)
        with np.errstate(all="ignore"):
            for term in self._of_item.get(None, ()):
                self._add_to_rows(values, rows, term)
            for at, item in enumerate(rows.tolist() if len(self.spec.shape) == 3 else ()):
                for term in self._of_item.get(item, ()):
                    assert term.piece
                    matrix = term.piece.within(values[at].reshape(self.spec.shape[1:]))
                    matrix[...] = self._added(matrix, np.arange(len(matrix)), term)
        if self.tokens:
            places = {row: at for at, row in enumerate(self.tokens.rows or ())}
            own = np.flatnonzero(np.isin(rows, list(places)))
            taken = adapter.words(self.tokens.key)[[places[x] for x in rows[own].tolist()]]
            values[own] = adapter.floats(self.tokens.key, taken)
        return values

    @cached_property
    def _of_item(self) -> dict[int | None, list[Term]]:
        found: dict[int | None, list[Term]] = {}
        for term in self.terms:
            found.setdefault(term.piece.item if term.piece else None, []).append(term)
        return found

    def _before(self, rows: np.ndarray) -> np.ndarray:
        if self.saved:
            values = self.adapter.floats(self.saved, self.adapter.words(self.saved)[rows])
            return values.reshape(len(rows), -1)
        if len(self.spec.shape) == 3:
            raw = np.stack([self.source.read_item(self.name, x) for x in rows.tolist()])
        else:
            raw = self.source.read_rows(self.name, rows)
        if not np.isfinite(values := as_floats(raw, self.spec.dtype)).all():
            raise not_finite(self.name, self.source.name)
        return values

    def _is_turned(self, term: Term) -> bool:
        """Whether the stored rows are the layer's inputs. A stack's part is never seen so."""
        return term.lora.is_transposed and term.item is None

    def _factors(self, term: Term) -> tuple[np.ndarray, np.ndarray]:
        lora, words = term.lora, self.adapter.words
        return lora.own_a(words(lora.a), term.item), lora.own_b(words(lora.b), term.item)[term.rows]

    def _add_to_rows(self, values: np.ndarray, rows: np.ndarray, term: Term) -> None:
        lora, floats, (a, b) = term.lora, self.adapter.floats, self._factors(term)
        if self._is_turned(term):
            values += floats(lora.a, a.T[rows]) @ floats(lora.b, b.T) * np.float32(lora.scale)
            return
        inside = (rows >= term.start) & (rows < term.start + len(b))
        own = slice(None) if inside.all() else inside
        values[own] = self._added(values[own], rows[own] - term.start, term)

    def _added(self, values: np.ndarray, rows: np.ndarray, term: Term) -> np.ndarray:
        lora, floats, (a, b) = term.lora, self.adapter.floats, self._factors(term)
        total = floats(lora.b, b[rows]) @ floats(lora.a, a)
        total *= np.float32(lora.scale)
        total += values
        if lora.magnitude:
            magnitudes = floats(lora.magnitude).ravel()[term.rows][rows]
            total *= (magnitudes / np.linalg.norm(total, axis=1))[:, None]
        return total

    @cached_property
    def _column_norms(self) -> np.ndarray:
        every = np.arange(self.spec.shape[0])
        parts = (self._summed(every[x : x + self._step]) for x in every[:: self._step])
        squares = sum(np.square(x, dtype=np.float64).sum(0) for x in parts)
        return np.sqrt(squares).astype(np.float32)
