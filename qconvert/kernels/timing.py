"""Times calls against each other: they take turns, so that a busy spell slows them alike."""

import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
_LEAST_SECONDS = 0.2
# Writing this much empties any GPU's cache, and lasts long enough to hide Python's launch time.
_FLUSH_BYTES, _FLUSHES = 1 << 28, 4


def best_seconds(calls: Mapping[str, Call], device: torch.device) -> dict[str, float]:
    """The shortest time of each call. The first round, which may compile, does not count."""
    clock = cpu_seconds if device.type == "cpu" else _gpu_clock(device)
    for call in calls.values():
        clock(call)
    best = dict.fromkeys(calls, float("inf"))
    started = time.perf_counter()
    for rounds in range(1, _MOST_ROUNDS + 1):
        best = {name: min(best[name], clock(call)) for name, call in calls.items()}
        if rounds >= _LEAST_ROUNDS and time.perf_counter() - started > _LEAST_SECONDS:
            break
    return best


def cpu_seconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _gpu_clock(device: torch.device) -> Callable[[Call], float]:
    filler = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)

    def seconds(call: Call) -> float:
        with torch.cuda.device(device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(_FLUSHES):
                filler.zero_()
            start.record()
            call()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds
