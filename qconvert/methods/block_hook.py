"""A pass of calibration in which a method rounds each block as soon as it can."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from qconvert.methods.meter import Meter, Point, Rounder, Step
from qconvert.models.names import block_of
from qconvert.planning.method import Method
from qconvert.runtime.block import Block
from qconvert.runtime.linear import linears_in
from qconvert.runtime.scheduler import Call
from qconvert.runtime.spread.workers import Pipeline


class BlockHook(Protocol):
    """How `refine` works on each block. `runs` is by block, where the model runs some often."""

    @property
    def rounder(self) -> Rounder: ...

    @property
    def runs(self) -> Mapping[str, int]: ...

    @property
    def method(self) -> Method: ...

    def wants(self, block: str) -> bool:
        """Whether the block is still to be rounded."""

    def known(self, block: str) -> Any:
        """What the rounder needs for it, besides what it sees."""

    def store(self, block: str, results: Iterator[Any]) -> None:
        """The rounder's. Every block comes here once, when its ranges are complete."""


class HookedPass:
    """Has each block rounded once every use of its weights has been seen."""

    def __init__(
        self,
        steps: Pipeline[Meter],
        hook: BlockHook,
        points: Sequence[Point],
        check: Callable[[Sequence[Point]], None],
        repeated: Mapping[int, int],
    ) -> None:
        self._steps, self._hook, self._check, self._repeated = steps, hook, check, repeated
        self._waiting = defaultdict(list)
        for point in points:
            self._waiting[block_of(point[0])].append(point)
        self._owners = _owners(steps.state.model.blocks)
        runs = ((own, hook.runs.get(block.name, 1)) for block, own in self._owners.items())
        self._uses = Counter(x for own, count in runs for x in own * count)
        self._shared = {block for block, count in self._uses.items() if count > 1}

    def run_block(self, calls: Sequence[Call], done: Callable[[bool], None]) -> None:
        """`done` is told whether the block needed no rounding."""
        meter, hook = self._steps.state, self._hook
        block = meter.model.blocks[calls[0].block]
        owners = self._owners[block]
        self._uses.subtract(owners)
        waiting = [x for x in owners if x.name in self._waiting]  # a tower may run for each image
        watched = [x.name for x in waiting if hook.wants(x.name)]
        due = {x: self._waiting.pop(x.name) for x in waiting if not self._uses[x]}
        step = Step(meter.routed_in(block), watched, self._repeated)
        # What several steps have seen of a weight is added up in one place, which is here.
        is_shared = not self._shared.isdisjoint(owners)

        def store(results: Iterator[Any]) -> None:
            for owner, points in due.items():
                self._check(points)
                if is_shared and owner.name in watched:
                    given = meter.seen.ranges, hook.known(owner.name), meter.model.room
                    results = hook.rounder.round(owner, *given)
                hook.store(owner.name, results)
            done(bool(waiting) and not watched)

        run = partial(self._steps.run, then=store, here=is_shared)
        if watched and not is_shared:
            meter.seen.add(run(Meter.run_and_round, calls, step, hook.known(block.name)))
        else:
            meter.seen.add(run(Meter.run, calls, step))


def _owners(blocks: Sequence[Block]) -> dict[Block, list[Block]]:
    """For each block, those whose weights it uses: itself, and any that it is tied to."""
    by_name = {block.name: block for block in blocks}
    used = {x: [x.name, *(block_of(y.name) for y in linears_in(x.module))] for x in blocks}
    return {x: [by_name[y] for y in dict.fromkeys(own) if y in by_name] for x, own in used.items()}
