"""Gives the work on each block to this process, or to one of several workers.

A task is a generator. It first yields what the next block waits for, and then does the work on
which no other block depends. So several blocks are under way at once, and their results are taken
in order. A task depends on nothing but its arguments and a state that every process builds alike,
so it gives the same bytes wherever it runs.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qconvert.runtime.scheduler import Call

if TYPE_CHECKING:
    from qconvert.runtime.model import Machine

State = TypeVar("State")

# It is given the state, and then its own arguments.
Task = Callable[..., Iterator[Any]]
Then = Callable[[Iterator[Any]], None]

_PLAIN = Tensor | Mapping | torch.dtype | torch.device | int | float | str | None


class Start(Protocol):
    def __call__(self, task: Task, *arguments: Any) -> Iterator[Any]:
        """Returns at once. The task's results come with any tensor of a GPU on this process's."""


class Workers(Protocol):
    """Other processes, each with one device. `hardware` names the kinds of those."""

    count: int

    @property
    def hardware(self) -> Sequence[str]: ...

    def sharing(
        self, make: Callable[["Machine"], Any], machine: "Machine"
    ) -> AbstractContextManager[Start]:
        """A worker calls `make` before its first task. At the end, what is left is cancelled."""


class Pipeline(Generic[State]):
    """`state` is this process's own."""

    def __init__(self, state: State, start: Start | None, count: int) -> None:
        self.state, self._start, self._count = state, start, count
        self._unfinished: deque[tuple[Iterator[Any], Then]] = deque()

    def can_send(self, calls: Sequence[Call]) -> bool:
        """Any other object, such as a cache, may carry values from block to block."""
        given = (tree_leaves((call.args, call.kwargs)) for call in calls)
        return self._start is not None and all(isinstance(x, _PLAIN) for own in given for x in own)

    def run(
        self, task: Task, calls: Sequence[Call], *arguments: Any, then: Then, here: bool = False
    ) -> Any:
        """The task's first result, once `calls` have any outputs. `then` later gets the rest."""
        if here or not self.can_send(calls):
            self.finish()
            results = task(self.state, calls, *arguments)
            first = next(results)
        else:
            assert self._start
            results = self._start(_replying, task, calls, *arguments)
            self.finish(self._count - 1)  # until a worker is free
            first = _take_reply(calls, *next(results))
        self._unfinished.append((results, then))
        return first

    def run_in_shares(
        self, task: Task, calls: Sequence[Call], *arguments: Any, may_split: bool
    ) -> list[Any]:
        """The one result of each share of the calls, in their order."""
        if not (self._start and self.can_send(calls)):
            self.finish()
            return list(task(self.state, calls, *arguments))
        size = -(-len(calls) // self._count) if may_split else len(calls)
        shares = [calls[at : at + size] for at in range(0, len(calls), size)]
        started = [self._start(_replying, task, share, *arguments) for share in shares]
        return [_take_reply(x, *reply) for x, (reply,) in zip(shares, started, strict=True)]

    def finish(self, but: int = 0) -> None:
        """Takes the remaining results of all but the latest few tasks."""
        while len(self._unfinished) > but:
            results, then = self._unfinished.popleft()
            then(results)


@contextmanager
def pipeline(make: Callable[["Machine"], State], machine: "Machine") -> Iterator[Pipeline[State]]:
    workers = machine.workers
    with workers.sharing(make, machine) if workers else nullcontext() as start:
        yield Pipeline(make(machine), start, workers.count if workers else 1)


def _replying(state: Any, task: Task, calls: Sequence[Call], *arguments: Any) -> Iterator[Any]:
    """On a worker, whose calls are copies."""
    results = task(state, calls, *arguments)
    first = next(results)
    yield first, [(call.output, _tables(call)) for call in calls]
    yield from results


def _tables(call: Call) -> dict[str, MutableMapping[Any, Any]]:
    """Through these, blocks pass values on, such as shared keys."""
    return {key: x for key, x in call.kwargs.items() if isinstance(x, MutableMapping)}


def _take_reply(calls: Sequence[Call], first: Any, replies: Sequence[tuple[Any, Any]]) -> Any:
    for call, (output, tables) in zip(calls, replies, strict=True):
        call.output = tree_map_only(Tensor, methodcaller("to", call.hidden.device), output)
        for key, table in _tables(call).items():
            table.update(tables[key])
    return first
