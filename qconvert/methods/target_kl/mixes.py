"""The mixes that are worth a trial, from the smallest up, by the backward pass's estimates."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import attrgetter

from qconvert.planning.size_budget import Choice, Losses, Sizes, smallest_of, upgrades


@dataclass(frozen=True, eq=False)
class Mix:
    """`nbytes` are those of its units, and `loss` is their estimated KL."""

    units: dict[str, Choice]
    nbytes: int
    loss: float


def finest_of(sizes: Sizes) -> dict[str, Choice]:
    """Each unit's largest choice short of 16 bits."""
    return {unit: max(filter(None, x), key=x.__getitem__) for unit, x in sizes.items()}


def ranked_mixes(sizes: Sizes, losses: Losses, can_mix: bool, towers: Collection[str]) -> list[Mix]:
    """Each is larger than the one before it, and loses less. The `towers` have no loss in KL."""
    ladders = [sizes]
    if not can_mix:
        ladders = [
            {unit: {x: sizes[unit][x] for x in (choice, None)} for unit, choice in ends.items()}
            for ends in (smallest_of(sizes), finest_of(sizes))
        ]
    found: list[Mix] = []
    every = (mix for ladder in ladders for mix in _climb(ladder, losses, towers))
    for mix in sorted(every, key=attrgetter("nbytes")):
        if any(mix.units.values()) and (not found or mix.loss < found[-1].loss):
            found.append(mix)
    return found


def _climb(sizes: Sizes, losses: Losses, towers: Collection[str]) -> Iterator[Mix]:
    def mix_of(units: dict[str, Choice]) -> Mix:
        nbytes = sum(sizes[unit][x] for unit, x in units.items())
        return Mix(units, nbytes, sum(losses[k][x] for k, x in units.items() if k not in towers))

    yield (mix := mix_of(smallest_of(sizes)))
    for unit, choice in upgrades(sizes, losses, math.inf):
        yield (mix := mix_of(mix.units | {unit: choice}))
