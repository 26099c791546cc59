"""Appending channels to a weight, or to its codes and scales."""

import torch
from torch import Tensor


def pad_parts(tensor: Tensor, axis: int, parts: int, size: int, value: float = 0) -> Tensor:
    """`axis` holds `parts` stacked projections. Each is lengthened, until the axis has `size`."""
    shape = list(tensor.shape)
    shape[axis] = (size - shape[axis]) // parts
    filler = torch.full(shape, value, device=tensor.device).to(tensor.dtype)
    pieces = [piece for part in tensor.chunk(parts, axis) for piece in (part, filler)]
    return torch.cat(pieces, axis)


def unpad_parts(tensor: Tensor, axis: int, parts: int, size: int) -> Tensor:
    """Undoes `pad_parts`. `size` is what the axis had before."""
    return torch.cat([x.narrow(axis, 0, size // parts) for x in tensor.chunk(parts, axis)], axis)
