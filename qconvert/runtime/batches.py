"""Work in batches that fit a device's memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

T = TypeVar("T")

_SHARE_OF_GPU = 0.25
_CPU_BYTES = 1 << 26  # a CPU gains only while each operation is small


def batch_bytes(device: torch.device, room: float, on_cpu: int = _CPU_BYTES) -> int:
    """A share of all of a GPU's memory, not of what is free, so that runs are alike."""
    usual = on_cpu if device.type == "cpu" else torch.cuda.mem_get_info(device)[1] * _SHARE_OF_GPU
    return int(usual * room)


def batched(
    items: Sequence[T], size: Callable[[T], int], room: int, most: int = 0
) -> list[list[T]]:
    """In order, as many to a batch as fit `room`, but at least one and at most any `most`."""
    batches: list[list[T]] = []
    held = 0
    for item in items:
        held += size(item)
        if not batches or held > room or len(batches[-1]) == most:
            batches.append([])
            held = size(item)
        batches[-1].append(item)
    return batches
