"""What each unit of a model would take in each scheme, and the best choice within a size."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter

from qconvert.errors import QconvertError
from qconvert.formats.schemes import Scheme, TensorSpec

Choice = Scheme | None  # None: 16 bits
Sizes = Mapping[str, Mapping[Choice, int]]  # by unit
Losses = Mapping[str, Mapping[Choice, float]]

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_HEADER_BYTES = 100  # for each tensor, beside its name


@dataclass(frozen=True)
class Budget:
    """`sizes` gives each unit's bytes by choice, and `fixed` those of all the rest."""

    nbytes: int
    fixed: int
    sizes: dict[str, dict[Choice, int]]

    @property
    def least(self) -> int:
        return self.fixed + sum(min(x.values()) for x in self.sizes.values())

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(x for sizes in self.sizes.values() for x in sizes if x))


def parse_size(text: str) -> int:
    """GB are decimal, as on the Hub and in the plan."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*([kmgt])(i?)b?", text.strip().lower())
    if not found or not float(found[1]):
        raise QconvertError(
            f"cannot read --max-size {text!r}", "give a size with a unit, such as 18GB or 17.5GiB"
        )
    return round(float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2]])


def file_bytes(specs: Mapping[str, TensorSpec]) -> int:
    """With their entries in the header, which are no larger than this."""
    return sum(spec.nbytes + len(name) + _HEADER_BYTES for name, spec in specs.items())


def smallest_of(sizes: Sizes) -> dict[str, Choice]:
    return {unit: min(x, key=x.__getitem__) for unit, x in sizes.items()}


def choose(sizes: Sizes, losses: Losses, room: int) -> dict[str, Choice]:
    return smallest_of(sizes) | dict(upgrades(sizes, losses, room))


def upgrades(sizes: Sizes, losses: Losses, room: float) -> Iterator[tuple[str, Choice]]:
    """Starts from the smallest, and takes the steps that save most loss for each byte."""
    chosen = smallest_of(sizes)
    room -= sum(sizes[unit][choice] for unit, choice in chosen.items())

    def best_step(unit: str) -> tuple[float, int, str, Choice] | None:
        size, loss, old = sizes[unit], losses[unit], chosen[unit]
        steps = (
            ((loss[old] - loss[new]) / cost, cost, unit, new)
            for new in size
            if 0 < (cost := size[new] - size[old]) <= room and loss[new] < loss[old]
        )
        return max(steps, key=itemgetter(0), default=None)

    while step := max(filter(None, map(best_step, sizes)), key=itemgetter(0), default=None):
        _, cost, unit, new = step
        chosen[unit], room = new, room - cost
        yield unit, new
