"""Takes many forward passes through a model together, so that each block is loaded once.

Every job runs the model's ordinary forward in a thread of its own. A block's forward is replaced
by `pause`, which hands the arguments to the caller of `schedule` and waits for the output. Only one
thread runs at any time. Nothing is traced or replayed, so no family needs code of its own.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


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


class _Abandoned(BaseException):
    """Unwinds a paused job whose schedule has ended."""


class _Job(threading.Thread):
    def __init__(self, number: int, work: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.number = number
        self.call: Call | None = None
        self.result: Any = None
        self._work = work
        self._error: BaseException | None = None
        self._abandoned = False
        self._may_run = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad():  # the setting is per thread
                self.result = self._work()
        except BaseException as error:
            self._error = error
        self.call = None
        self._has_stopped.release()

    def pause(self, call: Call) -> Any:
        self.call = call
        self._has_stopped.release()
        self._wait()
        return call.output

    def resume(self) -> None:
        """Returns when the job is at its next block, or has ended."""
        self._may_run.release()
        self._has_stopped.acquire()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        self._abandoned = True
        self._may_run.release()
        self.join()

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._abandoned:
            raise _Abandoned


def is_scheduled() -> bool:
    return isinstance(threading.current_thread(), _Job)


def pause(block: int, hidden_states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    job = threading.current_thread()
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
    jobs: list[_Job] = []
    try:
        for number, function in enumerate(work):
            job = _Job(number, function)
            job.start()
            jobs.append(job)
        with torch.no_grad():
            yield Scheduler(jobs)
    finally:
        for job in jobs:
            job.abandon()
