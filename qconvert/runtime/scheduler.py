"""Takes many forward passes through a model together, so that each block is loaded once.

Every job runs the model's ordinary forward in a greenlet of its own. A block's forward is replaced
by `pause`, which hands the arguments to the caller of `schedule` and waits for the output. Nothing
is traced or replayed, so no family needs code of its own.

Threads would do too, but each that multiplies matrices gets a cuBLAS handle and a workspace, which
is 32 MiB on an H100. Greenlets share those of one thread, however many samples there are.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.overrides import _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

T = TypeVar("T")

_KINDS = "cpu", "cuda"  # of device


@dataclass
class Call:
    """A job waiting at a block. `job` is its place in the schedule, whose owner sets `output`."""

    block: int
    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    job: int = 0
    output: Any = None

    def cast(self, dtype: torch.dtype) -> "Call":
        """The same call, for a model that computes in another type.

        It has its own copy of any table through which blocks pass values on, such as shared keys.
        """

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.dtype == self.hidden.dtype else tensor

        named = {key: dict(x) if isinstance(x, Mapping) else x for key, x in self.kwargs.items()}
        hidden, args, kwargs = tree_map_only(Tensor, convert, (self.hidden, self.args, named))
        return Call(self.block, hidden, args, kwargs, self.job)


class _Job(greenlet):
    def __init__(self, number: int, work: Callable[[], Any]) -> None:
        super().__init__(self._run)
        self.number = number
        self.call: Call | None = None
        self.result: Any = None
        self._work = work
        self._callers_modes = 0

    def _run(self) -> None:
        torch.set_grad_enabled(False)
        self.result = self._work()

    def pause(self, call: Call) -> Any:
        assert self.parent is not None
        self.call = call
        try:
            with _set_aside(self._callers_modes):
                self.parent.switch()
        finally:
            self.call = None
        return call.output

    def resume(self) -> None:
        """Returns when the job is at its next block, or has ended."""
        self._enter(self.switch)

    def abandon(self) -> None:
        """Unwinds it, if it has not ended."""
        self._enter(self.throw)

    def _enter(self, switch: Callable[[], Any]) -> None:
        self._callers_modes = torch._C._len_torch_function_stack()
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            switch()


@contextmanager
def _set_aside(callers_modes: int) -> Iterator[None]:
    """torch keeps these settings by thread, so those of a paused job would reach the others."""
    has_grad, autocast = torch.is_grad_enabled(), list(filter(torch.is_autocast_enabled, _KINDS))
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack() - callers_modes)]
    for kind in autocast:
        torch.set_autocast_enabled(kind, False)
    try:
        yield
    finally:
        torch.set_grad_enabled(has_grad)
        for kind in autocast:
            torch.set_autocast_enabled(kind, True)
        for mode in reversed(modes):
            _push_mode(mode)


def is_scheduled() -> bool:
    return isinstance(getcurrent(), _Job)


def pause(block: int, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    job = getcurrent()
    assert isinstance(job, _Job), "a streamed model runs only under a scheduler"
    return job.pause(Call(block, hidden_states, args, kwargs, job.number))


class Scheduler(Generic[T]):
    """Iterating gives the calls that wait at the earliest block, in the order of the jobs."""

    def __init__(self, jobs: Sequence[_Job]) -> None:
        self._jobs = jobs

    def __iter__(self) -> Iterator[list[Call]]:
        ready = self._jobs
        while True:
            for job in ready:
                job.resume()
            waiting = [(job, job.call) for job in self._jobs if job.call]
            if not waiting:
                return
            earliest = min(call.block for _, call in waiting)
            ready = [job for job, call in waiting if call.block == earliest]
            yield [call for _, call in waiting if call.block == earliest]

    def finish(self) -> list[T]:
        """The jobs' results. Call it once the last block's calls have their outputs."""
        for job in self._jobs:
            if job.call:
                job.resume()
        assert not any(job.call for job in self._jobs), "a job has blocks left to run"
        return [job.result for job in self._jobs]


@contextmanager
def schedule(work: Sequence[Callable[[], T]]) -> Iterator[Scheduler[T]]:
    jobs = [_Job(number, function) for number, function in enumerate(work)]
    try:
        with torch.no_grad():
            yield Scheduler(jobs)
    finally:
        for job in jobs:
            job.abandon()
