"""What a run asks of the simulated device, by the line of qconvert that asked."""

import sys
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor

import qconvert

_PACKAGE = f"{Path(qconvert.__file__).parent}/"
_BY_LINE = ("operations", "syncs", "float64", "bytes_to_device", "bytes_to_host")


@dataclass
class Counts:
    """An operation is one that launches a kernel. In a sync, the host waits for the device.

    cuBLAS keeps a workspace for each living thread that has multiplied matrices.
    """

    by_line: dict[str, Counter[str]] = field(
        default_factory=lambda: {kind: Counter() for kind in _BY_LINE}
    )
    held_bytes: int = 0
    peak_bytes: int = 0
    peak_at: str = ""
    workspaces: int = 0
    peak_workspaces: int = 0
    _storages: set[int] = field(default_factory=set)
    _thread: threading.local = field(default_factory=threading.local)

    def add(self, kind: str, amount: int = 1) -> None:
        self.by_line[kind][asking_line()] += amount

    def hold(self, values: Tensor) -> None:
        storage = values.untyped_storage()
        if id(storage) in self._storages:
            return
        self._storages.add(id(storage))
        self.held_bytes += storage.nbytes()
        weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        if self.held_bytes > self.peak_bytes:
            self.peak_bytes, self.peak_at = self.held_bytes, asking_line()

    def _release(self, storage: int, nbytes: int) -> None:
        self._storages.remove(storage)
        self.held_bytes -= nbytes

    def multiply(self) -> None:
        if not hasattr(self._thread, "workspace"):
            self._thread.workspace = threading.Event()  # any object that dies with the thread
            weakref.finalize(self._thread.workspace, self._end_thread)
            self.workspaces += 1
            self.peak_workspaces = max(self.peak_workspaces, self.workspaces)

    def _end_thread(self) -> None:
        self.workspaces -= 1

    def reset(self) -> None:
        for lines in self.by_line.values():
            lines.clear()
        self.peak_bytes, self.peak_workspaces = self.held_bytes, self.workspaces

    def as_dict(self) -> dict[str, Any]:
        peaks = {key: x for key, x in vars(self).items() if key.startswith("peak")}
        totals = {kind: lines.total() for kind, lines in self.by_line.items()}
        by_line = {kind: dict(lines.most_common()) for kind, lines in self.by_line.items()}
        return {**totals, **peaks, "by_line": by_line}


COUNTS = Counts()


def asking_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    if frame is None:
        return "torch"
    return f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}"
