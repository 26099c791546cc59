"""How fast this machine did each kind of stage, kept in the cache."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import astuple
from typing import NamedTuple

from qconvert import cache
from qconvert.planning.timing.hardware import Hardware
from qconvert.version import __version__

RATES_FORMAT = 2  # raise it when the counts change

_ALIKE = 2  # works within this factor take each other's place
# Less work than this is mostly overhead, so its rate says nothing of a far larger model.
_TELLING_WORK, _REACH = 1.0, 30


class Rate(NamedTuple):
    """A stage took `fixed + pace * work` seconds, where `work` is a nominal machine's time."""

    family: str
    work: float
    pace: float
    fixed: float


class Rates:
    """For each kind of stage, the latest rate at each size. The nearest size is used."""

    def __init__(self, hardware: Hardware) -> None:
        told = json.dumps(["rates", RATES_FORMAT, __version__, astuple(hardware)])
        self._key = hashlib.sha256(told.encode()).hexdigest()
        self._known = _parse(cache.read(self._key))
        self._new: dict[str, Rate] = {}

    def nearest(self, kind: str, work: float) -> Rate | None:
        def distance(rate: Rate) -> float:
            return abs(math.log((rate.work + 1e-9) / (work + 1e-9)))

        return min(self._known.get(kind, ()), key=distance, default=None)

    def pace(self, kind: str, work: float, lenders: str | None = None) -> float | None:
        """Of that kind, or else of the kinds in the family `lenders`."""
        if own := _telling([self.nearest(kind, work)], work):
            return own[0].pace
        rates = _telling((self.nearest(x, work) for x in self._known), work)
        lent = [x for x in rates if x.family == lenders and x.work]
        return sum(x.pace * x.work for x in lent) / sum(x.work for x in lent) if lent else None

    def learn(self, kind: str, rate: Rate) -> None:
        self._new[kind] = rate
        _add(self._known, kind, rate)

    def save(self) -> None:
        """Beside what other runs have saved meanwhile."""
        if self._new:
            stored = _parse(cache.read(self._key))
            for kind, rate in self._new.items():
                _add(stored, kind, rate)
            cache.write(self._key, json.dumps(stored).encode())
            self._new = {}


def _telling(rates: Iterable[Rate | None], work: float) -> list[Rate]:
    return [x for x in rates if x and (x.work >= _TELLING_WORK or work <= _REACH * x.work)]


def _add(known: dict[str, list[Rate]], kind: str, rate: Rate) -> None:
    low, high = rate.work / _ALIKE, rate.work * _ALIKE
    known[kind] = [*(x for x in known.get(kind, ()) if not low <= x.work <= high), rate]


def _parse(stored: bytes | None) -> dict[str, list[Rate]]:
    try:
        known = {kind: [Rate(*x) for x in own] for kind, own in json.loads(stored or "{}").items()}
        is_sound = all(0 <= x < 1e12 for own in known.values() for rate in own for x in rate[1:])
    except (ValueError, TypeError, AttributeError):
        return {}
    return known if is_sound else {}
