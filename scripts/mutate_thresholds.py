"""Moves each limit of thresholds.py both ways, and requires tests/thresholds/ to notice.

.venv/bin/python scripts/mutate_thresholds.py

It runs the tests once, to see which read each limit, and then only those again, in this process.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import pytest
from _pytest.runner import runtestprotocol

from qconvert import thresholds

TESTS = Path(__file__).parent.parent / "tests/thresholds"
CHANGE = 0.1
LIMITS = {name: value for name, value in vars(thresholds).items() if name.isupper()}
read: set[str] = set()


class Watched(ModuleType):
    def __getattribute__(self, name: str) -> object:
        read.add(name)
        return super().__getattribute__(name)


def mutants(value: float) -> list[float]:
    step = max(1, round(CHANGE * value)) if isinstance(value, int) else CHANGE * value
    return [value - step, value + step]


def passes(test: pytest.Item) -> bool:
    return all(report.passed for report in runtestprotocol(test, log=False))


class Mutation:
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        readers, faults = defaultdict(list), ["a file of tests does not load"] * session.testsfailed
        thresholds.__class__ = Watched
        for test in session.items:
            read.clear()
            faults += [] if passes(test) else [f"{test.nodeid} fails unchanged"]
            for name in read:
                readers[name].append(test)
        for name, value in LIMITS.items():
            for mutant in mutants(value):
                setattr(thresholds, name, mutant)
                if all(map(passes, readers[name])):
                    faults.append(f"no test fails when {name} goes from {value:g} to {mutant:g}")
            setattr(thresholds, name, value)
        held = f"each of {len(LIMITS)} limits fails a test when moved {CHANGE:.0%} either way"
        pytest.exit("\n".join(faults) or held, returncode=bool(faults))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.exit(pytest.main([str(TESTS), "-q", "--tb=no"], plugins=[Mutation()]))
