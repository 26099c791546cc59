"""A server's processes: started with a log, waited for, and always stopped."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType

from platformdirs import user_state_path

from qconvert.checks.endpoint.address import Address
from qconvert.checks.endpoint.client import is_ready, seconds_in
from qconvert.progress import SECONDS_BETWEEN_LINES, say

TIMEOUT_VARIABLE = "QCONVERT_SERVE_TIMEOUT"
START_SECONDS = 900.0  # to import, to compile kernels and to capture graphs
SECONDS_PER_GB = 10.0  # to download the weights, or to read them from a slow disk
STOP_SECONDS = 10.0  # between SIGTERM and SIGKILL, as Docker allows
LOGS_KEPT = 20

_PAUSE_SECONDS = 0.2
_LONGEST_POLL = 5.0  # SGLang's /health generates a token, and takes a second at least


@dataclass(frozen=True)
class ShellLine:
    """`afterwards` stops what no signal reaches: a container."""

    text: str
    variables: Mapping[str, str]
    afterwards: str | None = None


def start_seconds(nbytes: int) -> float:
    """How long a server may take to be ready."""
    return seconds_in(TIMEOUT_VARIABLE, round(START_SECONDS + SECONDS_PER_GB * nbytes / 1e9))


def new_log() -> Path:
    """Only its owner can read it. The oldest logs are removed."""
    folder = user_state_path("qconvert") / "logs"
    named = partial(tempfile.mkstemp, ".log", time.strftime("server-%Y%m%d-%H%M%S-"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for old in sorted(folder.glob("server-*.log"))[: 1 - LOGS_KEPT]:
            old.unlink(missing_ok=True)
        descriptor, name = named(str(folder))
    except OSError:  # a user with no home folder to write in
        descriptor, name = named()
    os.close(descriptor)
    return Path(name)


class Running:
    """It writes straight to the log, so no pipe can fill up and block it."""

    def __init__(self, line: ShellLine, log: Path, scratch: Path) -> None:
        shell = shutil.which("bash") or "/bin/sh"
        task = {
            "words": [shell, "-c", line.text],
            "last_words": line.afterwards and [shell, "-c", line.afterwards],
            "seconds": STOP_SECONDS,
            "scratch": str(scratch),
        }
        with log.open("ab") as file:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                bufsize=0,
                env={"PYTHONUNBUFFERED": "1", **os.environ, **line.variables},
                start_new_session=True,  # Ctrl-C is ours to hear
            )
        self._said = b""
        assert self._supervisor.stdin
        with suppress(BrokenPipeError):
            self._supervisor.stdin.write(f"{json.dumps(task)}\n".encode())

    def status(self, within: float = 0) -> int | None:
        """As a shell gives it, or None while the server runs."""
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(within)
        return self._supervisor.returncode

    def becomes_ready(self, address: Address, seconds: float) -> bool:
        started = told = time.monotonic()
        while (left := started + seconds - time.monotonic()) > 0:
            is_up = is_ready(address, min(left, _LONGEST_POLL))
            if self.status(0 if is_up else _PAUSE_SECONDS) is not None:
                return False
            if is_up:
                say(f"The server is ready after {time.monotonic() - started:.0f} s")
                return True
            if time.monotonic() - told > 2 * SECONDS_BETWEEN_LINES:
                told = time.monotonic()
                say(f"Waiting for the server: {told - started:.0f} of {seconds:g} s")
        return False

    def stop(self) -> None:
        """Returns when all has ended. It takes no lock, since a signal's handler calls it too."""
        assert self._supervisor.stdin and self._supervisor.stdout
        self._supervisor.stdin.close()
        while part := os.read(self._supervisor.stdout.fileno(), 1 << 16):
            self._said += part

    def close(self) -> None:
        self.stop()
        assert self._supervisor.stdout
        self._supervisor.stdout.close()
        group, *left = self._said.decode().split() or [""]
        if self._supervisor.wait() < 0 and group:  # something has killed the supervisor itself
            with suppress(OSError):
                os.killpg(int(group), signal.SIGKILL)
        if left:
            say(f"These processes of the server did not end on SIGKILL: {' '.join(left)}")


@contextmanager
def running(line: ShellLine, log: Path, scratch: Path) -> Iterator[Running]:
    """`scratch` is removed once the server has ended."""
    server = Running(line, log, scratch)
    try:
        with _stopped_first(server):
            yield server
            server.stop()
    finally:
        server.close()


@contextmanager
def _stopped_first(server: Running) -> Iterator[None]:
    """A signal has its usual effect only afterwards, so qconvert never exits before its server."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
    earlier = {x: signal.getsignal(x) for x in numbers}
    earlier = {x: how for x, how in earlier.items() if how not in (signal.SIG_IGN, None)}

    def restore() -> None:
        for number, how in earlier.items():
            signal.signal(number, how)

    def hear(number: int, _: FrameType | None) -> None:
        server.stop()
        restore()
        signal.raise_signal(number)

    for number in earlier:
        signal.signal(number, hear)
    try:
        yield
    finally:
        restore()
