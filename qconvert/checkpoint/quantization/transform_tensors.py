"""The matrices of online transforms: where they are stored, and how a view shows them.

A tool stores one matrix for each group and size, under any one of the layers that share it. In a
view each of those layers has its own, as `input_transform` or `output_transform`: the fp32 matrix
that multiplies each block of a token's channels from the right.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qconvert.checkpoint.floats import as_floats
from qconvert.checkpoint.quantization.transforms import (
    AROUND_LINEAR,
    RANDOM_MATRIX,
    SYLVESTER,
    Transform,
)
from qconvert.checkpoint.read import Checkpoint, Derived
from qconvert.formats.channel_maps import ChannelMaps
from qconvert.formats.lazy_torch import torch
from qconvert.formats.schemes import DTYPE_BYTES, FLOAT_DTYPES, TensorSpec

MATRIX_DTYPES = (*FLOAT_DTYPES, "F64")
VIEW_SUFFIXES = {location: f"{location}_transform" for location in AROUND_LINEAR}
INPUT_FACTORS = "pre_quant_scale"  # AWQ's, where ModelOpt could not fold them into a weight
LARGEST_SYLVESTER = 1 << 15  # that vLLM's kernel computes
_PIECE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Use:
    """A transform around one module, with a matrix of `size` rows.

    `tensor` is the stored matrix that serves it, if one has that size.
    """

    module: str
    transform: Transform
    width: int
    tensor: str | None

    @property
    def size(self) -> int:
        return self.transform.block or self.width

    @property
    def own_name(self) -> str:
        return f"{self.module}.{self.transform.child}.weight"

    @property
    def is_computable(self) -> bool:
        """Without a stored matrix."""
        is_plain = self.transform.kind == SYLVESTER and not self.transform.is_learnt
        return is_plain and self.size.bit_count() == 1 and self.size <= LARGEST_SYLVESTER


def stored_matrices(names: Iterable[str], transforms: Sequence[Transform]) -> dict[str, Transform]:
    """By tensor, a transform that it belongs to. One that is permuted also has a `perm`."""
    ends = {
        f".{x.child}.{leaf}": x
        for x in transforms
        if x.is_online
        for leaf in ("weight", *["perm"] * x.is_permuted)
    }
    own = [name for name in names if name.endswith(tuple(ends))] if ends else []
    return {name: x for name in own for end, x in ends.items() if name.endswith(end)}


def undeclared_matrices(stored: Checkpoint, transforms: Sequence[Transform]) -> list[str]:
    """Those that are named like a transform's, inside a layer, and that the config knows not."""
    named = [x for x in stored.specs if x.endswith(("_input.weight", "_output.weight"))]
    declared = stored_matrices(named, transforms)
    codes = ((x, f"{x.rsplit('.', 2)[0]}.weight") for x in named if x not in declared)
    return [x for x, own in codes if own in stored.specs or f"{own}_packed" in stored.specs]


def shared_matrices(
    stored: Checkpoint, matrices: Mapping[str, Transform]
) -> dict[tuple[str, int], list[str]]:
    """By group and size, the square matrices that a server loads into one place."""
    found: dict[tuple[str, int], list[str]] = {}
    for name, transform in matrices.items():
        spec = stored.specs[name]
        is_square = len(spec.shape) == 2 and spec.shape[0] == spec.shape[1] > 0
        if name.endswith(".weight") and is_square and spec.dtype in MATRIX_DTYPES:
            found.setdefault((transform.group, spec.shape[0]), []).append(name)
    return found


def with_uses(view: Checkpoint, stored: Checkpoint, uses: Iterable[Use]) -> Checkpoint:
    """Leaves out those that have no matrix, or one that does not fit: a check reports them."""
    added = {
        f"{x.module}.{VIEW_SUFFIXES[x.transform.location]}": Derived(
            TensorSpec("F32", (x.size, x.size)), partial(_multiplier, stored, x)
        )
        for x in uses
        if (x.tensor or x.is_computable) and x.width % x.size == 0
    }
    return view.with_tensors(added) if added else view


def channel_maps(view: Checkpoint, module: str, device: "torch.device | str") -> ChannelMaps:
    """Those of most layers change nothing."""
    from qconvert.checkpoint.tensors import read_tensor

    names = (f"{module}.{suffix}" for suffix in (INPUT_FACTORS, *VIEW_SUFFIXES.values()))
    maps = (read_tensor(view, x).to(device) if x in view.specs else None for x in names)
    return ChannelMaps(*maps)


def row_pieces(stored: Checkpoint, name: str) -> Iterator[tuple[slice, np.ndarray]]:
    """In fp32. The matrix of a large model's MLP takes several GiB as it is stored."""
    spec = stored.specs[name]
    size, row_bytes = spec.shape[0], spec.shape[0] * DTYPE_BYTES[spec.dtype]
    step = max(1, _PIECE_ELEMENTS // size)
    for start in range(0, size, step):
        raw = stored.read(name, start * row_bytes, step * row_bytes)
        values = raw.view(np.float64) if spec.dtype == "F64" else as_floats(raw, spec.dtype)
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float32).reshape(-1, size)
        yield slice(start, start + len(narrow)), narrow


def sylvester_rows(rows: slice, size: int) -> np.ndarray:
    """An entry is -1 where its row and its column have an odd number of bits in common."""
    common = np.arange(rows.start, rows.stop, dtype=np.uint32)[:, None]
    common = common & np.arange(size, dtype=np.uint32)
    for shift in (16, 8, 4, 2, 1):
        common ^= common >> shift
    return 1 - 2 * (common & 1).astype(np.float32)


def _multiplier(stored: Checkpoint, use: Use) -> np.ndarray:
    """As compressed-tensors applies it. It stores a random matrix as it is used."""
    transform, size = use.transform, use.size
    matrix = np.empty((size, size), np.float32)
    step = max(1, _PIECE_ELEMENTS // size)
    spans = (slice(at, min(at + step, size)) for at in range(0, size, step))
    computed = ((rows, sylvester_rows(rows, size)) for rows in spans)
    is_hadamard = transform.kind != RANDOM_MATRIX
    for rows, values in row_pieces(stored, use.tensor) if use.tensor else computed:
        (matrix.T if is_hadamard and transform.is_inverse else matrix)[rows] = values
    if is_hadamard:
        matrix /= np.sqrt(size, dtype=np.float32)
    return matrix.ravel().view(np.uint8)
