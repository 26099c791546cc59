"""What a buggy converter does to one tensor. Each returns a new one, of the same shape and type."""

from collections.abc import Callable

import torch
from torch import Tensor

Change = Callable[[Tensor], Tensor]
E4M3 = torch.float8_e4m3fn
HEAD = 64  # SmolLM2's


def times(factor: float) -> Change:
    return lambda x: (x.float() * factor).to(x.dtype)


def filled(value: float) -> Change:
    return lambda x: torch.full(x.shape, value).to(x.dtype)


def inverted(x: Tensor) -> Tensor:
    return 1 / x


def zero_at(*index: int | slice) -> Change:
    def change(x: Tensor) -> Tensor:
        x = x.clone()
        x[index] = 0
        return x

    return change


def one_element(value: float) -> Change:
    def change(x: Tensor) -> Tensor:
        x = x.clone()
        x.view(-1)[x.numel() // 3] = value
        return x

    return change


def on_bytes(change: Change) -> Change:
    """For 8-bit types, few of whose operations torch has."""
    return lambda x: change(x.view(torch.uint8)).contiguous().view(x.dtype)


def shifted(dim: int) -> Change:
    return lambda x: x.roll(1, dim)


def shuffled(dim: int) -> Change:
    def change(x: Tensor) -> Tensor:
        order = torch.randperm(x.shape[dim], generator=torch.Generator().manual_seed(0))
        return x.index_select(dim, order)

    return change


def column_major(x: Tensor) -> Tensor:
    return x.T.reshape(x.shape)


def swapped_nibbles(x: Tensor) -> Tensor:
    return (x << 4) | (x >> 4)


def halves_packed(x: Tensor) -> Tensor:
    """A byte holds codes i and i + K/2, not two neighbours."""
    low, high = torch.stack([x & 15, x >> 4], -1).flatten(1).chunk(2, 1)
    return low | (high << 4)


def swizzled(x: Tensor) -> Tensor:
    """In the tiles of 128 x 4 that Blackwell's kernels read, which the server makes itself."""
    tiles = x.reshape(len(x) // 128, 4, 32, -1, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(x.shape)


def rotary_interleaved(x: Tensor) -> Tensor:
    """Each head's rows in the order of GGUF."""
    return x.reshape(-1, 2, HEAD // 2, x.shape[1]).transpose(1, 2).reshape(x.shape)


def wrapped(x: Tensor) -> Tensor:
    """127.5 rounds to 128, which without a clamp is stored as -128."""
    return x.masked_fill(x == 127, -128)


def as_e5m2(x: Tensor) -> Tensor:
    return x.float().to(torch.float8_e5m2).view(E4M3)


def as_fnuz(x: Tensor) -> Tensor:
    return (x.float() * (240 / 448)).to(torch.float8_e4m3fnuz).view(E4M3)


def powers_of_two_below(x: Tensor) -> Tensor:
    return x.float().log2().floor().exp2().to(x.dtype)
