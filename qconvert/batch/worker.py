"""Steps run in a second process, so that a crash or the kernel's OOM killer ends only one job.

multiprocessing would run the caller's own script again, so this is a module with a pipe each way.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from queue import SimpleQueue

from qconvert.batch.steps import Perform, Step, answer, report_in
from qconvert.errors import QconvertError
from qconvert.reports.report import Report


class _Worker:
    """A process serves steps until one uses a GPU: importing torch and transformers is slow."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def perform(self, step: Step) -> Report:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(step)), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()).endswith("\n"):
            status = process.wait()
            self.stop()
            raise _crashed(status)
        answered = json.loads(line)
        # After a fault of CUDA's every call fails, and a GPU that is held may admit no self-test.
        if not answered.get("is_expected", True) or answered["holds_gpu"]:
            self.stop()
        return report_in(answered)

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.communicate()


def _crashed(status: int) -> QconvertError:
    how = f"with status {status}"
    if status < 0:
        how = f"by signal {-status} ({signal.strsignal(-status)})"
    hint = "it may have run out of memory" if status == -signal.SIGKILL else "see its log above"
    return QconvertError(f"the job's process ended {how}", f"{hint}; the next run resumes the job")


@contextmanager
def local_worker() -> Iterator[Perform]:
    worker = _Worker()
    try:
        yield worker.perform
    finally:
        worker.stop()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and hangs up
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    requests: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # even in mid-step, which resumes: an orphan would hold the job's lock

    threading.Thread(target=listen, daemon=True).start()
    while True:
        answered = answer(Step(**json.loads(requests.get())))
        print(json.dumps(answered | {"holds_gpu": _holds_gpu()}), file=answers, flush=True)


def _holds_gpu() -> bool:
    if "torch" not in sys.modules:
        return False
    from qconvert.kernels.devices import has_context

    return has_context()


if __name__ == "__main__":
    _serve()
