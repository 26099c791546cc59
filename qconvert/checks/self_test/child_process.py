"""Runs kernels in a child process, where one that crashes or hangs can do no harm."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Any, Literal

import torch

from qconvert.errors import first_line
from qconvert.formats.base import Gemm
from qconvert.formats.schemes import Scheme
from qconvert.kernels.interface import BUNDLED_GEMMS, LinearKernel, kind_name

# For each step, which may have to import vLLM or compile a kernel.
TIME_LIMIT_SECONDS = 120.0
_EXIT_SECONDS = 30.0

# `refused`: it raised, crashed or hung. `not-run`: the trouble was not the kernel's.
Status = Literal["right", "wrong", "refused", "absent", "not-run"]

# The worker reports this just before it calls a kernel, and then the test's `Status`.
CALLING = "calling"
# Its last report, when a kernel has left the device unusable.
GIVING_UP = "giving-up"


@dataclass(frozen=True)
class Candidate:
    """`linear` is pickled by name. `tolerance` is relative to the size of a typical output."""

    name: str
    linear: LinearKernel
    is_ours: bool
    tolerance: float


@dataclass(frozen=True)
class KernelTest:
    kernel: Candidate
    gemm: Gemm
    m: int
    n: int
    k: int
    dtype: torch.dtype
    with_bias: bool = False
    variant: Scheme | None = None  # if its weights or inputs take other branches of the kernel

    @property
    def scheme(self) -> Scheme:
        return self.variant or BUNDLED_GEMMS[self.gemm]

    @property
    def kind(self) -> str:
        return kind_name(self.gemm, self.variant.name if self.variant else "")


@dataclass(frozen=True)
class Outcome:
    test: KernelTest
    status: Status
    detail: str = ""


def run_tests(
    device: torch.device, tests: Sequence[KernelTest], time_limit: float = TIME_LIMIT_SECONDS
) -> Iterator[Outcome]:
    """One outcome for each test, in order. A new child takes over from one that dies."""
    done = 0
    while done < len(tests):
        started_at, calling = done, False
        try:
            with closing(_reports(device, tests[done:], time_limit)) as reports:
                for event, detail in reports:
                    calling = event == CALLING
                    if event == GIVING_UP:
                        break
                    if not calling:
                        yield Outcome(tests[done], event, detail)
                        done += 1
                    if done == len(tests):
                        return
        except OSError as error:
            if calling:
                yield Outcome(tests[done], "refused", str(error))
                done += 1
            elif done == started_at:  # it cannot even start, so another would not either
                yield from (Outcome(test, "not-run", first_line(error)) for test in tests[done:])
                return


def _reports(
    device: torch.device, tests: Sequence[KernelTest], time_limit: float
) -> Generator[tuple[Any, str], None, None]:
    """What one child says, until it dies or falls silent: then a `ChildProcessError`."""
    with tempfile.TemporaryDirectory(prefix="qconvert-") as folder:
        order, log = Path(folder, "tests"), Path(folder, "log")
        order.write_bytes(pickle.dumps((device, list(tests))))
        with log.open("wb") as stderr:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "qconvert.checks.self_test.worker", order],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        lines: SimpleQueue[bytes] = SimpleQueue()
        Thread(target=_forward, args=(child.stdout, lines), daemon=True).start()
        try:
            while line := lines.get(timeout=time_limit):
                if line.startswith(b'["'):  # not what a library printed as the child started
                    yield tuple(json.loads(line))
            raise ChildProcessError(_cause_of_death(child.wait(time_limit), log))
        except (Empty, subprocess.TimeoutExpired):
            raise ChildProcessError(f"no answer within {time_limit:.0f} s") from None
        finally:
            child.kill()
            # Until it has gone, a GPU in exclusive mode is still its own.
            reaper = Thread(target=child.wait, daemon=True)
            reaper.start()
            reaper.join(_EXIT_SECONDS)  # one that is stuck inside the driver may never go


def _forward(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _cause_of_death(status: int, log: Path) -> str:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"the process died ({how})", *(line[:300] for line in last_words)])
