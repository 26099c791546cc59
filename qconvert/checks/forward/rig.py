"""The models of a run, and the tasks that compute with them, in this process or on workers.

A task is a generator that is given a `Rig`. It yields None after each block, if it can keep in step
with another pass, and last its result. Its numbers do not depend on where it runs.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from qconvert.calibration.ranges import Ranges
from qconvert.checks.contents import Contents
from qconvert.checks.forward.comparison import Reference
from qconvert.checks.forward.context import ForwardContext, Placed
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.checks.forward.rtn_baseline import rtn_weights, smoothing_in
from qconvert.checks.weights.against_reference import oriented
from qconvert.checks.weights.transforms import find_rotation
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.spread.workers import Start
from qconvert.runtime.weights import AS_INTENDED, Serving, stored_weights

T = TypeVar("T")

Steps = Generator[T | None, None, None]


@dataclass(frozen=True)
class _Recipe:
    contents: Contents
    serving: Serving
    dtype: str
    run: ReferenceRun | None
    rotation: Tensor | None


class Pending(Generic[T]):
    """In this process, a task runs only as far as it is asked to."""

    def __init__(self, steps: Iterator[T | None], is_here: bool) -> None:
        self._steps, self._is_here = steps, is_here
        self._last: Any = None

    def step(self) -> None:
        """One block further, unless a worker does it."""
        if self._is_here:
            self._advance()

    def result(self) -> T:
        while self._advance():
            pass
        return self._last

    def _advance(self) -> bool:
        with torch.no_grad():  # also undoes what a task that ends makes of this setting
            for value in self._steps:
                self._last = value
                return True
        return False


class Rig:
    """`peaks` observes `subject`, the checkpoint. Models are built when they are first used."""

    _is_observing = True

    def __init__(self, recipe: _Recipe, machine: Machine, stack: ExitStack) -> None:
        self.contents, self.serving, self.run = recipe.contents, recipe.serving, recipe.run
        self.rotation, self.machine = recipe.rotation, machine
        self.dtype: torch.dtype = getattr(torch, recipe.dtype)
        contents, self.peaks, self._stack = self.contents, Ranges(), stack
        self.weights = stored_weights(
            contents.checkpoint, contents.layout, contents.schemes, self.serving
        )
        self.send: Callable[..., Iterator[Any]] | None = None
        if self.run:
            stack.enter_context(self.run.loaded(contents.layout, recipe.dtype, machine))

    @cached_property
    def subject(self) -> Model:
        model = Model(self.weights, self.dtype, self.machine, self._observe)
        self._stack.callback(model.unload_head)
        return model

    def _observe(self, module: str, point: str, values: Tensor) -> None:
        if self._is_observing:
            self.peaks(module, point, values)

    @contextmanager
    def unobserved(self) -> Iterator[Model]:
        """`subject`, for generation: to observe a few tokens costs a good part of running them."""
        self._is_observing = False
        try:
            yield self.subject
        finally:
            self._is_observing = True

    @cached_property
    def reference(self) -> Reference | None:
        if self.run is None:
            return None
        schemes, unrounded = set(self.contents.schemes.values()), None
        is_dynamic = not any(scheme.calibrates_inputs for scheme in schemes)
        if is_dynamic and any(scheme.integer_inputs for scheme in schemes):
            unrounded = cache(partial(self.served_with, round_inputs=False))
        rtn = Model(rtn_weights(self.run, self.contents, self.serving), self.dtype, self.machine)
        return Reference(self.run, rtn, self.rotation, unrounded, self._smoothed_like)

    def _smoothed_like(self, block: str) -> Model | None:
        assert self.run
        if self.rotation is not None:
            return None
        if not (smoothing := smoothing_in(block, self.contents, self.weights, self.run)):
            return None
        weights = rtn_weights(self.run, self.contents, self.serving, smoothing)
        return Model(weights, self.dtype, self.machine)

    def served_with(self, **changes: Any) -> Model:
        """The checkpoint, with these changes to `serving`."""
        contents, serving = self.contents, replace(self.serving, **changes)
        weights = stored_weights(contents.checkpoint, contents.layout, contents.schemes, serving)
        return Model(weights, self.dtype, self.machine)

    def start(self, task: Callable[..., Steps[T]], *arguments: Any) -> Pending[T]:
        """A worker begins at once. Whatever is not asked for in the end is dropped."""
        if self.send:
            return Pending(self.send(task, *arguments), is_here=False)
        self._stack.callback(_drop, steps := task(self, *arguments))
        return Pending(steps, is_here=True)

    def compute(self, task: Callable[..., Steps[T]], *arguments: Any) -> T:
        return self.start(task, *arguments).result()


@contextmanager
def rig_for(context: ForwardContext, run: ReferenceRun | None) -> Iterator[Rig]:
    """With workers, this process multiplies by no weight: its kernels have not been tested."""
    recipe = _Recipe(context.contents, context.serving, context.dtype, run, None)
    with ExitStack() as stack:
        rig = Rig(recipe, context.machine, stack)
        rig.rotation = _find_rotation(context.contents, run) if run else None
        if workers := context.machine.workers:
            sent = replace(recipe, run=run.for_a_worker() if run else None, rotation=rig.rotation)
            make = partial(_set_up, sent, context.place)
            start = stack.enter_context(workers.sharing(make, context.machine))
            rig.send = partial(_send, start, context.ran)
        yield rig


def _find_rotation(contents: Contents, run: ReferenceRun) -> Tensor | None:
    name, their_name = contents.layout.embedding_tensor, run.model.layout.embedding_tensor
    rotation = find_rotation(contents.checkpoint, name, run.checkpoint, their_name)
    if rotation is None:
        return None
    ours = stored_weights(contents.checkpoint, contents.layout, contents.schemes, AS_INTENDED)
    return oriented(rotation, contents, ours, run.checkpoint)


def _drop(steps: Steps[Any]) -> None:
    with torch.no_grad():
        steps.close()


def _send(
    start: Start, ran: list[Placed], task: Callable[..., Steps[T]], *arguments: Any
) -> Iterator[T]:
    replies = start(_on_a_worker, task, *arguments)

    def results() -> Iterator[T]:
        for placed, result in replies:
            ran.append(placed)
            yield result

    return results()


def _set_up(
    recipe: _Recipe, place: Callable[[Machine], tuple[Machine, Placed]], machine: Machine
) -> tuple[_Recipe, Machine, Placed]:
    return recipe, *place(machine)


def _on_a_worker(
    state: tuple[_Recipe, Machine, Placed], task: Callable[..., Steps[T]], *arguments: Any
) -> Iterator[tuple[Placed, T]]:
    """Each task has models of its own, so that none sees what another has observed."""
    recipe, machine, placed = state
    with ExitStack() as stack:
        result = Rig(recipe, machine, stack).compute(task, *arguments)
    yield placed, result
