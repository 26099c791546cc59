"""A program that runs a server, and outlives qconvert for long enough to stop all of it.

It reads one line of JSON. When its stdin closes, which even a SIGKILL of qconvert causes, or when
the server ends, it stops every process that the server has started. It then exits with the
server's status. Its stderr is the server's log. It imports nothing of qconvert, so it starts fast.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_PAUSE_SECONDS = 0.05
_WATCH_SECONDS = 0.2


class _Family:
    """On Linux orphans become our children. Elsewhere only those that were seen are known."""

    def __init__(self, server: "subprocess.Popen[bytes]") -> None:
        self._server, self._seen = server, set[psutil.Process]()

    def living(self) -> set[psutil.Process]:
        self._seen |= set(psutil.Process().children(recursive=True))
        self._seen = set(filter(self._is_living, self._seen))
        return self._seen

    def _is_living(self, process: psutil.Process) -> bool:
        if process.pid == self._server.pid:
            return self._server.poll() is None
        with suppress(ChildProcessError):
            os.waitpid(process.pid, os.WNOHANG)
        try:
            return bool(process.is_running())
        except psutil.Error:
            return False

    def end(self, number: signal.Signals, seconds: float) -> None:
        """Each gets the signal once, even one that is started meanwhile."""
        deadline, told = time.monotonic() + seconds, set[psutil.Process]()
        while (left := self.living()) and time.monotonic() < deadline:
            for process in left - told:
                with suppress(psutil.Error):
                    process.send_signal(number)
            told |= left
            time.sleep(_PAUSE_SECONDS)


def _watch(server: "subprocess.Popen[bytes]", family: _Family, signals: list[int]) -> None:
    """A line that ends in `&` exits with 0 at once, and its server runs on."""
    while not (signals or select.select([sys.stdin], [], [], _WATCH_SECONDS)[0]):
        if not family.living() or server.poll():
            return


def _supervise(task: dict[str, Any]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda heard, _: signals.append(heard))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    server = subprocess.Popen(
        task["words"], stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
    )
    family = _Family(server)
    try:
        os.write(1, f"{server.pid}\n".encode())
        _watch(server, family, signals)
    finally:
        status = server.poll()
        family.end(signal.SIGTERM, task["seconds"])
        if task["last_words"]:
            with suppress(subprocess.TimeoutExpired):
                quiet: dict[str, Any] = dict.fromkeys(
                    ("stdin", "stdout", "stderr"), subprocess.DEVNULL
                )
                subprocess.run(task["last_words"], timeout=task["seconds"], check=False, **quiet)
        family.end(signal.SIGKILL, task["seconds"])
        shutil.rmtree(task["scratch"], ignore_errors=True)
    with suppress(BrokenPipeError):
        os.write(1, " ".join(str(x.pid) for x in family.living()).encode())
    return 128 - status if status and status < 0 else status or 0


if __name__ == "__main__":
    sys.exit(_supervise(json.loads(sys.stdin.readline())))
