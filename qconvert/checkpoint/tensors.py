"""A checkpoint's bytes as torch tensors."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from qconvert.checkpoint.output.write import ShardWriter
from qconvert.checkpoint.read import Checkpoint
from qconvert.errors import not_finite
from qconvert.formats.narrowing import too_large
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.formats.weight import largest_magnitude

TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
}

_scanned: WeakKeyDictionary[Checkpoint, set[str]] = WeakKeyDictionary()
_held: WeakKeyDictionary[Checkpoint, dict[str, np.ndarray | None]] = WeakKeyDictionary()


@contextmanager
def holding(checkpoint: Checkpoint, names: Iterable[str]) -> Iterator[None]:
    """Meanwhile each of these tensors is read once. Its readers share it, so none may change it."""
    _held[checkpoint] = dict.fromkeys(names)
    try:
        yield
    finally:
        _held.pop(checkpoint, None)


def _read(checkpoint: Checkpoint, name: str) -> np.ndarray:
    held = _held.get(checkpoint, {})
    if (raw := held.get(name)) is None:
        raw = checkpoint.read(name)
    if name in held:
        held[name] = raw
    return raw


def read_tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    spec = checkpoint.specs[name]
    if spec.size == 0:
        return torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])
    raw = _read(checkpoint, name)
    return torch.from_numpy(raw).view(TORCH_DTYPES[spec.dtype]).view(spec.shape)


def read_rows(checkpoint: Checkpoint, name: str, rows: Tensor) -> Tensor:
    if (whole := _held.get(checkpoint, {}).get(name)) is None:
        raw = checkpoint.read_rows(name, rows.cpu().numpy())
    else:
        raw = whole.reshape(checkpoint.specs[name].shape[0], -1)[rows.cpu().numpy()]
    return torch.from_numpy(raw).view(TORCH_DTYPES[checkpoint.specs[name].dtype])


def read_finite(source: Checkpoint, name: str) -> Tensor:
    """A tensor of the original model, which must hold no NaN or infinity. It is scanned once."""
    tensor, scanned = read_tensor(source, name), _scanned.setdefault(source, set())
    must_be_finite = source.specs[name].dtype in FLOAT_DTYPES and not source.specs[name].is_bound
    if must_be_finite and tensor.numel() and name not in scanned:
        if not math.isfinite(largest_magnitude(tensor)):
            raise not_finite(name, source.name)
        scanned.add(name)
    return tensor


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()


def put_tensor(writer: ShardWriter, name: str, tensor: Tensor) -> None:
    """One in fp32 that is planned in 16 bits is rounded."""
    spec = writer.specs[name]
    if spec.dtype in ("BF16", "F16") and tensor.numel():
        tensor = tensor.to(TORCH_DTYPES[spec.dtype]) if tensor.dtype == torch.float32 else tensor
        if math.isinf(largest_magnitude(tensor)) and not spec.is_bound:
            raise too_large(name, spec.dtype)
    if (tensor.dtype, tensor.shape) != (TORCH_DTYPES[spec.dtype], spec.shape):
        raise ValueError(f"{name} is {tensor.dtype} {tensor.shape}, but planned as {spec}")
    if tensor.numel():
        writer.put(name, as_bytes(tensor))
