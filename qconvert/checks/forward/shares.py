"""The comparison of the models, and that of their weights: in one pass, or in shares on workers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from torch import Tensor

from qconvert.calibration.ranges import Ranges
from qconvert.checks.forward.cases import Case, in_order
from qconvert.checks.forward.comparison import Comparison
from qconvert.checks.forward.layer_damage import find_faults
from qconvert.checks.forward.layer_error import StageError
from qconvert.checks.forward.reference_run import looked_into
from qconvert.checks.forward.rig import Pending, Rig, Steps
from qconvert.checks.weights.against_reference import WeightComparison, compared_modules, comparer
from qconvert.models.names import block_of
from qconvert.progress import progress
from qconvert.runtime.block import Block

C = TypeVar("C", bound=Comparison)

Measured = dict[str, WeightComparison]


@dataclass(frozen=True)
class _Share:
    """What a worker found. `tables` are the comparison's, by the cases' places in the share."""

    tables: list[dict[int, Any]]
    stages: list[StageError]
    non_finite: str | None
    peaks: Ranges
    reached: set[str]
    ranges: bytes
    inputs: dict[str, list[Tensor]]


def compare(
    rig: Rig, kind: type[C], cases: Sequence[Case], beside: Sequence[Pending[Any]] = ()
) -> tuple[C, Callable[[], Measured]]:
    """Also gives a function for the comparison of single weights.

    That, and the passes `beside` it, use each block's weights while this pass has them in memory.
    """
    comparison = kind(rig.subject, rig.reference, rig.contents.layout, cases, rig.peaks)
    modules = compared_modules(rig.contents) if rig.run and rig.rotation is None else []
    if workers := rig.machine.workers:
        size = max(1, -(-len(modules) // -(-workers.count // 2)))  # the passes need the others
        spans = range(0, len(modules), size)
        parts = [rig.start(_measure, modules[at : at + size]) for at in spans]
        _compare_in_shares(rig, comparison, workers.count)
        return comparison, lambda: {k: x for part in parts for k, x in part.result().items()}

    found: dict[str, WeightComparison | None] = {}
    of_weight = _comparer(rig) if modules else None
    by_block = defaultdict(list)
    for module in modules:
        by_block[block_of(module)].append(module)
    judged, is_sound = 0, True

    def measure(some: Sequence[str]) -> None:
        found.update({x: of_weight(x) for x in some if of_weight and x not in found})

    def after_block(block: Block) -> None:
        nonlocal judged, is_sound
        measure(by_block[block.name])
        is_sound = is_sound and not find_faults(comparison.stages[judged:], rig.contents)
        judged = len(comparison.stages)
        for other in beside if is_sound and not block.in_tower else ():  # else none is asked for
            other.step()

    def measured() -> Measured:
        measure(modules)
        return {module: x for module in modules if (x := found[module])}

    comparison.run(after_block)
    return comparison, measured


def _comparer(rig: Rig) -> Callable[[str], WeightComparison | None]:
    assert rig.run
    return comparer(rig.contents, rig.weights, rig.run.checkpoint, rig.run.model.device)


def _measure(rig: Rig, modules: Sequence[str]) -> Steps[Measured]:
    of_weight = _comparer(rig)
    yield {module: x for module in modules if (x := of_weight(module))}


def _compare_in_shares(rig: Rig, comparison: Comparison, count: int) -> None:
    """The cases on which blocks are compared go last: the baseline takes the ranges of all."""
    cases, start = in_order(comparison.cases), partial(rig.start, _compare, type(comparison))
    # Samples meet at the experts, so there a wave stays together.
    may_split = not any(block.experts for block in rig.subject.blocks)
    waves = []
    for size in rig.compute(_wave_sizes, cases):
        wave, cases = cases[:size], cases[size:]
        first = looked_into(wave) if rig.run else 0
        first = size if first and not may_split else first
        shares = _split(wave[first:], count if may_split else 1)
        waves.append((wave, wave[:first], [(x, start(x, b"", False)) for x in shares]))
    label = f"{comparison.label} on {count} workers"
    with progress(label, len(comparison.cases), "compare") as advance:
        for number, (wave, leading, started) in enumerate(waves):
            before, ranges, done = _ranges_of(rig), Ranges(), list[tuple[list[Case], _Share]]()
            for share, pending in started:
                done.append((share, pending.result()))
                advance(len(share))
            if leading:
                for known in filter(None, (before, *(x.ranges for _, x in done))):
                    ranges.add_bytes(known)
                done.insert(0, (leading, start(leading, ranges.to_bytes(), not number).result()))
                advance(len(leading))
            if len(done) > 1 and any(x.non_finite for _, x in done):
                # One process would stop all of them, at the first block where any fails.
                done = [(wave, start(wave, before, not number).result())]
            for share, outcome in done:
                _take(rig, comparison, share, outcome)
            if comparison.non_finite:
                return


def _split(cases: Sequence[Case], count: int) -> list[list[Case]]:
    """In order, and with about as many tokens in each."""
    sizes = [len(case.sample) for case in cases]
    total, shares = sum(sizes), defaultdict[int, list[Case]](list)
    for case, size, end in zip(cases, sizes, accumulate(sizes), strict=True):
        shares[(2 * end - size) * count // (2 * total)].append(case)
    return list(shares.values())


def _wave_sizes(rig: Rig, cases: Sequence[Case]) -> Steps[list[int]]:
    """They depend on the device."""
    yield list(map(len, rig.subject.waves([case.sample for case in cases])))


def _ranges_of(rig: Rig) -> bytes:
    return rig.run.ranges.to_bytes() if rig.run else b""


def _compare(
    rig: Rig, kind: type[Comparison], cases: Sequence[Case], ranges: bytes, is_first: bool
) -> Steps[_Share]:
    if rig.run and ranges:
        rig.run.assume(ranges)
    comparison = kind(rig.subject, rig.reference, rig.contents.layout, cases, rig.peaks)
    comparison.run_wave(cases, is_first)
    places = {case: at for at, case in enumerate(cases)}
    tables = [{places[case]: x for case, x in table.items()} for table in comparison.tables]
    reached = {tap.name for tap in rig.subject.attention_taps if tap.reached}
    of_reference = _ranges_of(rig), dict(rig.run.inputs.seen) if rig.run else {}
    yield _Share(
        tables, comparison.stages, comparison.non_finite, rig.peaks, reached, *of_reference
    )


def _take(rig: Rig, comparison: Comparison, cases: Sequence[Case], share: _Share) -> None:
    for own, table in zip(comparison.tables, share.tables, strict=True):
        own.update({cases[at]: x for at, x in table.items()})
    comparison.stages += share.stages
    comparison.non_finite = share.non_finite
    rig.peaks.add(share.peaks)
    for tap in rig.subject.attention_taps:
        tap.reached |= tap.name in share.reached
    if rig.run:
        rig.run.ranges.add_bytes(share.ranges)
        rig.run.inputs.add(share.inputs)
