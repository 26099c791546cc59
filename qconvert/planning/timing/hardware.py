"""What a rate depends on in this machine, told without torch."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qconvert.planning.timing.counts import H100, Device, cpu

_ROOT = Path("/")
_GPU_NAMES = {  # each file has a line that starts with this word
    "proc/driver/nvidia/gpus/*/information": "Model",
    "sys/class/kfd/kfd/topology/nodes/*/properties": "device_id",
}
_GPU_NODES = ("dev/nvidia[0-9]*", "dev/dxg")  # where a container or WSL hides the names
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Hardware:
    """No host's name is in it, so that machines of one kind can share a cache."""

    processor: str
    threads: int
    gpus: tuple[str, ...]
    workers: str

    @property
    def nominal(self) -> Device:
        return H100 if self.gpus else cpu(self.threads)


def hardware_for(device: str, ray: str | None) -> Hardware:
    device, gpus = device.strip().lower(), _gpus()
    if device == "cpu":
        gpus = []
    elif ray not in (None, "local"):  # its GPUs cannot be seen from here
        gpus = gpus or ["unknown"]
    elif device != "all" and ray is None:
        gpus = gpus[: device.count(",") + 1]
    workers = ray or "local" * (device == "all" and len(gpus) > 1)
    processor = _value(_ROOT / "proc/cpuinfo", "model name") or platform.machine()
    return Hardware(processor, _threads(), tuple(gpus), workers)


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdecimal() and len(asked) < 6 else 0) or cores or 1


def _gpus() -> list[str]:
    names = []
    with suppress(OSError):
        names = [_value(x, word) for files, word in _GPU_NAMES.items() for x in _ROOT.glob(files)]
        names = [x for x in names if x not in ("", "0")]  # AMD's driver lists the CPUs too
        names = names or [nodes for nodes in _GPU_NODES for _ in _ROOT.glob(nodes)]
    for visible in (os.environ[x] for x in _VISIBLE if x in os.environ):
        names = names[: sum(x.strip() not in ("", "-1") for x in visible.split(","))]
    return sorted(names)


def _value(file: Path, word: str) -> str:
    with suppress(OSError), file.open(errors="replace") as lines:
        return next((x[len(word) :].strip(" \t\n:") for x in lines if x.startswith(word)), "")
    return ""
