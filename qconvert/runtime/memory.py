"""Starts a run of the model, and starts it again when a GPU runs out of memory."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from qconvert.errors import QconvertError, first_line, is_out_of_gpu_memory
from qconvert.numerics import pinned_numerics
from qconvert.progress import say
from qconvert.runtime.model import Machine

T = TypeVar("T")

_ROOMS = (1, 1 / 4, 1 / 16)


def release_memory() -> None:
    """Hands the GPUs' driver back all that torch holds and nothing uses."""
    gc.collect()
    torch.cuda.empty_cache()


def within_memory(machine: Machine, run: Callable[[Machine], T]) -> T:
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
