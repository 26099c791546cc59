"""An adapter's tensors, for a checkpoint whose channels were scaled, reordered, turned or padded.

Its weight is R W C, where R and C scale, turn and permute. So the update B A becomes (R B) (A C).
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from qconvert.adapters.changes import Changes, Lora
from qconvert.adapters.channels import MERGE_INSTEAD
from qconvert.adapters.folds import Move, Moves
from qconvert.adapters.names import Model
from qconvert.adapters.read import Adapter
from qconvert.errors import QconvertError


class Rewritten(NamedTuple):
    """A tensor in fp32, since 16 bits would round what the folds have scaled."""

    shape: tuple[int, ...]
    compute: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Rewriter:
    """`padded` is the checkpoint's model. `plain` are its tensors that are not quantized."""

    adapter: Adapter
    original: Model
    padded: Model
    folds: Mapping[str, Moves]
    plain: Collection[str]

    def tensors(self, changes: Changes) -> dict[str, Rewritten]:
        """Those that change, by the adapter's keys. Refuses what would not be exact."""
        found: dict[str, Rewritten] = {}
        for lora in changes.loras.values():
            found.update(self._of_lora(lora))
        for name, saved in (*changes.saved.items(), *changes.tokens.items()):
            is_bias, shape = name.endswith(".bias"), self.padded.shape(name) or ()
            weight = f"{name.removesuffix('.bias')}.weight" if is_bias else name
            moves, is_padded = self._moves(weight, saved.key), shape != self.original.shape(name)
            if is_bias and (moves.rows.is_made or is_padded):
                compute = partial(self._vector, saved.key, moves.rows, weight, shape[0])
                found |= dict.fromkeys((saved.key, *saved.again), Rewritten(shape, compute))
            elif not is_bias and (is_padded or any(x.is_made for x in moves)):
                raise self._refusal(saved.key, "replaces a whole weight whose channels were moved")
            elif not is_bias and len(shape) > 1 and self._is_quantized(name):
                raise self._refusal(saved.key, "replaces a whole weight that is quantized there")
        return found

    def _is_quantized(self, name: str) -> bool:
        tied = self.padded.naming.blueprint.tied
        return name not in self.plain and tied.get(name) not in self.plain

    @cached_property
    def _by_tensor(self) -> dict[str, Moves | None]:
        """None for a tensor that transformers rearranges from one that was moved."""
        found: dict[str, Moves | None] = {}
        for module, moves in self.folds.items():
            if not (place := self.original.naming.place(f"{module}.weight")):
                message = f"the folds of {self.padded.name} name {module:.200}, which it lacks"
                raise QconvertError(message, "restore its config.json")
            found[place.name] = moves
            found |= dict.fromkeys(place.targets) if place.rule is not None else {}
        return found

    def _moves(self, name: str, key: str) -> Moves:
        if (moves := self._by_tensor.get(name, Moves())) is None:
            raise self._refusal(key, "is of a matrix that was moved in another form")
        return moves

    def _of_lora(self, lora: Lora) -> Iterator[tuple[str, Rewritten]]:
        before, after = (
            (x.shape(lora.name) or ())[bool(lora.experts) :][:: -1 if lora.is_transposed else 1]
            for x in (self.original, self.padded)
        )
        parts = self.original.parts(lora.name)
        moves = [self._moves(x.name, lora.a) for x in parts]
        rows_change = before[0] != after[0] or any(x.rows.is_made for x in moves)
        columns_change = before[1] != after[1] or any(x.columns.is_made for x in moves)
        if lora.magnitude and any(x.columns.scale is not None for x in moves):
            why = "is DoRA's, which divides by a row's length, and the columns were rescaled"
            raise self._refusal(lora.magnitude, why)
        if lora.magnitude and any(x.rows.angles is not None for x in moves):
            why = "is DoRA's, which divides by a row's length, and pairs of rows were turned"
            raise self._refusal(lora.magnitude, why)
        if lora.magnitude and before[0] != after[0]:
            why = "is DoRA's, which divides by a row's length, and a padded row has none"
            raise self._refusal(lora.magnitude, why)
        shared: dict[int | None, Move] = {}
        for part, own in zip(parts, moves, strict=True):
            first = shared.setdefault(part.item, own.columns)
            if any(x is not y for x, y in zip(first, own.columns, strict=True)):
                raise self._refusal(lora.a, "is shared by matrices whose inputs were moved apart")
        rank = self.adapter.specs[lora.a].shape[lora.is_swapped]
        a, b = (x[:: -1 if lora.is_swapped else 1] for x in ((rank, after[1]), (after[0], rank)))
        if columns_change:
            yield lora.a, Rewritten(a, partial(self._a, lora, shared, a))
        if rows_change:
            yield lora.b, Rewritten(b, partial(self._b, lora, moves, b))
            for key in filter(None, (lora.magnitude, lora.bias)):
                compute = partial(self._vector, key, moves[0].rows, lora.name, after[0])
                yield key, Rewritten((after[0],), compute)

    def _a(
        self, lora: Lora, moves: Mapping[int | None, Move], shape: tuple[int, ...]
    ) -> np.ndarray:
        old, new = self.adapter.floats(lora.a), np.zeros(shape, np.float32)
        for item, move in moves.items():
            self._fill(lora.own_a(new, item).T, lora.own_a(old, item).T, move, lora.name)
        return new

    def _b(self, lora: Lora, moves: list[Moves], shape: tuple[int, ...]) -> np.ndarray:
        old, new = self.adapter.floats(lora.b), np.zeros(shape, np.float32)
        pairs = self.original.parts(lora.name), self.padded.parts(lora.name), moves
        for before, after, own in zip(*pairs, strict=True):
            place = lora.own_b(new, after.item)[after.rows]
            self._fill(place, lora.own_b(old, before.item)[before.rows], own.rows, before.name)
        return new

    def _vector(self, key: str, move: Move, weight: str, size: int) -> np.ndarray:
        self._fill(new := np.zeros(size, np.float32), self.adapter.floats(key), move, weight)
        return new

    def _fill(self, new: np.ndarray, old: np.ndarray, move: Move, weight: str) -> None:
        """Zeros follow each projection of a fused matrix."""
        if any(x is not None and len(x) != len(old) for x in move):
            message = f"the folds of {self.padded.name} do not fit {weight}"
            raise QconvertError(message, "restore its config.json and qconvert.json")
        along = self.original.naming.blueprint.along_widths.get(weight)
        is_fused = along and len(new) != len(old) and not self.original.stack(weight)
        count = along.parts if along and is_fused else 1
        for at, part in enumerate(np.split(move.apply(old), count)):
            new[at * len(new) // count :][: len(part)] = part

    def _refusal(self, key: str, why: str) -> QconvertError:
        return QconvertError(
            f"{self.adapter.name} has no exact form for {self.padded.name}: {key} {why}",
            f"{MERGE_INSTEAD}, or quantize with --method auto, which keeps the channels",
        )
