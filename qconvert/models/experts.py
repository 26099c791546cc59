"""Experts that are stacked in 3-D tensors on disk, seen as the 2-D ones that servers quantize."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from qconvert.checkpoint.arrangement import Piece
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.schemes import DTYPE_BYTES, FLOAT_DTYPES, TensorSpec
from qconvert.models.blueprint import Experts
from qconvert.models.names import Naming, Place

_STACKING = {"Transpose", "Concatenate", "Interleave"}


class Stacked(NamedTuple):
    """A stored tensor with the weights, or the biases, of `parts` of each expert.

    Gate, up and down are the parts 0, 1 and 2.
    """

    module: str
    form: Experts
    parts: tuple[int, ...]
    is_bias: bool
    is_interleaved: bool

    def shape(self, is_transposed: bool) -> tuple[int, ...]:
        form, count = self.form, self.form.number + self.form.identities * (2 not in self.parts)
        matrix = (len(self.parts) * form.width, form.hidden)[:: -1 if 2 in self.parts else 1]
        return (
            (count, matrix[0]) if self.is_bias else (count, *matrix[:: -1 if is_transposed else 1])
        )


def as_stacked(naming: Naming, place: Place | None) -> Stacked | None:
    """None also for a stack that transformers rearranges in ways that are not known here."""
    module, _, leaf = place.targets[0].rpartition(".") if place else ("", "", "")
    if not place or not (form := naming.blueprint.experts.get(module)):
        return None
    rule = None if place.rule is None else naming.blueprint.renamings[place.rule]
    operations = {name for name, _ in rule.operations} if rule else set()
    if len(place.targets) > 1 or not operations <= _STACKING:
        return None
    parts = {"gate_up_proj": (0, 1), "up_proj": (1,), "down_proj": (2,)}[leaf.removesuffix("_bias")]
    parts = (place.branch,) if "Concatenate" in operations else parts
    is_interleaved = form.is_interleaved or "Interleave" in operations
    return Stacked(module, form, parts, leaf.endswith("_bias"), is_interleaved)


def orientation(checkpoint: Checkpoint, stacks: dict[str, Stacked]) -> bool | None:
    """Whether one layer's stacks are `[experts, in, out]`. None if they fit neither way round.

    Published Qwen3-VL-MoE has them otherwise than transformers. All are asked: one may be square.
    """
    usual = next(iter(stacks.values())).form.is_transposed
    for is_transposed in (usual, not usual):
        if all(checkpoint.specs[k].shape == x.shape(is_transposed) for k, x in stacks.items()):
            return is_transposed
    return None


def split_stacks(
    checkpoint: Checkpoint, naming: Naming, leaves: Sequence[str], in_fp8: bool = False
) -> Checkpoint:
    """A view in which each of the decoder's experts has a gate, an up and a down `weight`.

    `leaves` are the names of those three. `in_fp8` splits codes and their block scales instead.
    Scales that cannot be cut are left out.
    """
    dtypes = ("F8_E4M3",) if in_fp8 else FLOAT_DTYPES
    added: dict[str, Derived] = {}
    removed = []
    for stacks, is_transposed in _layers(checkpoint, naming, dtypes):
        for name, stacked in stacks.items():
            for end in ("", "_scale_inv")[: 1 + (in_fp8 and not stacked.is_bias)]:
                added.update(_slices(checkpoint, name, end, stacked, is_transposed, leaves))
                removed.append(name + end)
    return checkpoint.with_tensors(added, removed) if added else checkpoint


def stack_pieces(view: Checkpoint, naming: Naming, leaves: Sequence[str]) -> dict[str, Piece]:
    """The way back from `split_stacks`: where each of a view's experts lies in its stack.

    `naming` is of the stored tensors. A stack gets any new prefix that its experts have.
    """
    stored, pieces = view.stored, {}
    now = {view.name_before(name): name for name in view.derived if name in view.specs}
    for stacks, is_transposed in _layers(stored, naming, (*FLOAT_DTYPES, "F8_E4M3")):
        for name, stacked in stacks.items():
            owner, count = _owner(name), stored.specs[name].shape[0]
            suffix, parts = "bias" if stacked.is_bias else "weight", stacked.parts
            for (index, part), expert in product(enumerate(parts), range(count)):
                end = f"experts.{expert}.{leaves[part]}.{suffix}"
                if own := now.get(owner.removesuffix("experts") + end):
                    whole = own.removesuffix(end) + name[len(owner) - len("experts") :]
                    place = index, len(parts), stacked.is_interleaved, expert, count
                    pieces[own] = Piece(whole, is_transposed, *place)
    return pieces


def _layers(
    checkpoint: Checkpoint, naming: Naming, dtypes: Collection[str]
) -> Iterator[tuple[dict[str, Stacked], bool]]:
    """The stacks of each layer whose weights have these types, and whether they are transposed."""
    layers: dict[str, dict[str, Stacked]] = {}
    for name, spec in checkpoint.specs.items() if naming.blueprint.experts else ():
        may_be_stack = len(spec.shape) == 3 or name.endswith("_bias")
        if may_be_stack and (stacked := as_stacked(naming, naming.place(name))):
            layers.setdefault(stacked.module, {})[name] = stacked
    for stacks in layers.values():
        kinds = {checkpoint.specs[name].dtype for name, x in stacks.items() if not x.is_bias}
        is_transposed = orientation(checkpoint, stacks)
        if is_transposed is not None and kinds and kinds <= set(dtypes):
            yield stacks, is_transposed


def _owner(stack: str) -> str:
    before, experts, _ = stack.rpartition("experts.")
    return f"{before}experts" if experts else f"{stack.rsplit('.', 2)[0]}.experts"


def _slices(
    checkpoint: Checkpoint,
    name: str,
    end: str,
    stacked: Stacked,
    is_transposed: bool,
    leaves: Sequence[str],
) -> Iterator[tuple[str, Derived]]:
    spec, is_bias = checkpoint.specs.get(name + end), stacked.is_bias
    if not spec or len(spec.shape) != 3 - is_bias or not spec.size:
        return
    count, *matrix = spec.shape
    rows, *columns = reversed(matrix) if is_transposed else matrix
    if rows % len(stacked.parts):
        return
    owner = _owner(name)
    suffix, height = "bias" if is_bias else f"weight{end}", rows // len(stacked.parts)
    part = TensorSpec(spec.dtype, (height, *columns))
    for index, number in enumerate(stacked.parts):
        taken = slice(index * height, (index + 1) * height)
        taken = slice(index, None, len(stacked.parts)) if stacked.is_interleaved else taken
        for expert in range(count):
            read = partial(_read, checkpoint, name + end, expert, rows, taken, is_transposed)
            sliced = Derived(part, read, stacked_in=name + end)
            yield f"{owner}.{expert}.{leaves[number]}.{suffix}", sliced


def _read(
    checkpoint: Checkpoint, name: str, expert: int, rows: int, taken: slice, is_transposed: bool
) -> np.ndarray:
    words = checkpoint.read_item(name, expert).view(f"u{DTYPE_BYTES[checkpoint.specs[name].dtype]}")
    matrix = words.reshape(-1, rows).T if is_transposed else words.reshape(rows, -1)
    return matrix[taken].ravel().view(np.uint8)
