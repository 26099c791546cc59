"""Experts that are stacked in 3-D tensors on disk, seen as the 2-D ones that servers quantize."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.schemes import DTYPE_BYTES, FLOAT_DTYPES, TensorSpec
from qconvert.models.families import text_section
from qconvert.models.names import is_mtp

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"

_SLICE = re.compile(r"(.*\.)mlp\.experts\.\d+\.(gate|up|down)_proj\.weight(\w*)")


def split_experts(checkpoint: Checkpoint, in_fp8: bool = False) -> Checkpoint:
    """A view in which each of the decoder's experts has a gate, an up and a down `weight`.

    `in_fp8` splits codes and their block scales instead. Scales that cannot be cut are left out.
    """
    dtypes, ends = (("F8_E4M3",), ("", "_scale_inv")) if in_fp8 else (FLOAT_DTYPES, ("",))
    hidden = text_section(checkpoint.config).get("hidden_size")
    added: dict[str, Derived] = {}
    removed = []
    for name in checkpoint.specs:
        if not name.endswith(GATE_UP) or is_mtp(name):
            continue
        block = name.removesuffix(GATE_UP)
        if (transposed := is_transposed(checkpoint, block, hidden, dtypes)) is None:
            continue
        for end in ends:
            added.update(_slices(checkpoint, block, transposed, end))
            removed += [name + end, block + DOWN + end]
    return checkpoint.with_tensors(added, removed) if added else checkpoint


def stacked_name(stored: Checkpoint, name: str) -> str | None:
    """The tensor on disk of which `name` is one expert's slice, if it is one."""
    found = _SLICE.fullmatch(name)
    codes = found and found[1] + (DOWN if found[2] == "down" else GATE_UP)
    return f"{codes}{found[3]}" if found and codes in stored.specs else None


def is_transposed(
    checkpoint: Checkpoint, block: str, hidden: object, dtypes: tuple[str, ...] = FLOAT_DTYPES
) -> bool | None:
    """Qwen3-VL-MoE stores `[experts, in, out]`, others `[experts, out, in]`. None: neither fits.

    Both tensors are asked, since one may be square.
    """
    gate_up, down = (checkpoint.specs.get(block + name) for name in (GATE_UP, DOWN))
    # gpt-oss has biases, and interleaves gate with up.
    if not gate_up or not down or f"{block}{GATE_UP}_bias" in checkpoint.specs:
        return None
    if len(down.shape) != 3 or not down.size or {gate_up.dtype, down.dtype} - set(dtypes):
        return None
    count, first, second = down.shape
    if first == hidden and gate_up.shape == (count, 2 * second, hidden):
        return False
    if second == hidden and gate_up.shape == (count, hidden, 2 * first):
        return True
    return None


def _slices(
    checkpoint: Checkpoint, block: str, transposed: bool, end: str
) -> Iterator[tuple[str, Derived]]:
    for stored, projections in ((GATE_UP, ("gate_proj", "up_proj")), (DOWN, ("down_proj",))):
        name = block + stored + end
        spec = checkpoint.specs.get(name)
        if not spec or len(spec.shape) != 3 or not spec.size:
            continue
        count, *matrix = spec.shape
        rows, columns = reversed(matrix) if transposed else matrix
        if rows % len(projections):
            continue
        part = TensorSpec(spec.dtype, (rows // len(projections), columns))
        for expert in range(count):
            for index, projection in enumerate(projections):
                read = partial(_read, checkpoint, name, expert, index, part, transposed)
                yield f"{block}mlp.experts.{expert}.{projection}.weight{end}", Derived(part, read)


def _read(
    checkpoint: Checkpoint, name: str, expert: int, index: int, part: TensorSpec, transposed: bool
) -> np.ndarray:
    raw = checkpoint.read_item(name, expert)
    if not transposed:
        return raw[index * part.nbytes :][: part.nbytes]
    words = raw.view(f"u{DTYPE_BYTES[part.dtype]}")
    rows, columns = part.shape
    return words.reshape(columns, -1)[:, index * rows : (index + 1) * rows].T.ravel().view(np.uint8)
