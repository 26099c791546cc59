"""Times `qconvert explain` on generated logs of 100 MB, each with one known error at its end.

.venv/bin/python scripts/bench_explain.py
"""

import argparse
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import count
from string import ascii_lowercase

_BYTES = 100 * 10**6
_STAMP = "INFO 03-02 10:00:00 [logger.py:43]"
_ERROR = "\nOSError: [Errno 98] Address already in use\n"


def _statistics() -> Iterator[str]:
    return (f"{_STAMP} Avg generation throughput: {x / 10} tokens/s\n" for x in count())


def _requests() -> Iterator[str]:
    draw = random.Random(0)
    words = ["".join(draw.choices(ascii_lowercase, k=6)) for _ in range(10_000)]
    for number in count():
        prompt = " ".join(draw.choices(words, k=40))
        yield f"{_STAMP} Received request {number}: prompt: '{prompt}'\n"


def _one_line() -> Iterator[str]:
    return (x.replace("\n", " ") for x in _statistics())


def _measure(lines: Iterator[str]) -> tuple[float, int]:
    """Seconds on the CPU, which other load does not change, and the peak memory in KiB."""
    command = [sys.executable, "-m", "qconvert", "explain", "-"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    assert child.stdin
    with child.stdin as log:
        written = 0
        while written < _BYTES:
            written += log.write(next(lines))
        log.write(_ERROR)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("explain did not recognise the error")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    logs: dict[str, Callable[[], Iterator[str]]] = {
        "Lines of statistics": _statistics,
        "Requests, each with another prompt": _requests,
        "One line": _one_line,
    }
    for name, make in logs.items():
        seconds, kib = _measure(make())
        print(f"| {name} | {seconds:.1f} s | {kib >> 10} MiB |")
