"""Work in batches that fit a device's memory, and in smaller ones when a GPU runs out of it."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import torch

from qconvert.errors import QconvertError, first_line, is_out_of_gpu_memory
from qconvert.numerics import pinned_numerics
from qconvert.progress import say

if TYPE_CHECKING:
    from qconvert.runtime.model import Machine

T = TypeVar("T")

_ROOMS = (1, 1 / 4, 1 / 16)


_SHARE_OF_GPU = 0.25
_CPU_BYTES = 1 << 26  # a CPU gains only while each operation is small


def release_memory() -> None:
    """Hands the GPUs' driver back all that torch holds and nothing uses."""
    gc.collect()
    torch.cuda.empty_cache()


def within_memory(machine: "Machine", run: Callable[["Machine"], T]) -> T:
    """Runs again with smaller batches, as long as that may help."""
    for room in _ROOMS:
        if room < 1:
            say(f"The GPU ran out of memory; going on with batches of {room:.0%} of the size")
        try:
            with pinned_numerics():
                return run(replace(machine, room=room))
        except RuntimeError as error:
            if not is_out_of_gpu_memory(error):
                raise
            cause = first_line(error)
        release_memory()  # here the traceback has let go of the tensors
    raise QconvertError(
        f"one block does not fit the GPU's memory, even with the smallest batch: {cause}",
        "stop other programs on the GPU, lower --seq-len, or use --device cpu",
    )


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
