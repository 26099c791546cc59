"""The devices of this machine: which to use, which target each is, and what software drives it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from qconvert.errors import QconvertError
from qconvert.kernels.readiness import ask_nvidia_smi, unbuilt_for, unusable_gpu
from qconvert.progress import say
from qconvert.targets.gpus import TARGETS, Target

_CPU_INFO = Path("/proc/cpuinfo")
_AMD_DRIVER_VERSION = Path("/sys/module/amdgpu/version")
# ROCm builds of torch ship Triton under names of their own.
_PACKAGES = {"triton": ("triton", "triton-rocm", "pytorch-triton-rocm"), "vllm": ("vllm",)}

_say_once = cache(say)


def parse_devices(text: str) -> list[torch.device]:
    """The devices that `--device` names. `auto` is the first GPU, or else the CPU."""
    if text.strip().lower() == "all":
        return parse_devices(",".join(f"cuda:{x}" for x in range(_gpu_count())) or "auto")
    if text.strip().lower() == "auto":
        if _gpu_count() and not unbuilt_for(0):
            return [torch.device("cuda", 0)]
        if trouble := unusable_gpu():
            _say_once(f"Working on the CPU: {trouble.message}. To use it, {trouble.hint}")
        return [torch.device("cpu")]
    devices = list(dict.fromkeys(_parse_device(part.strip().lower()) for part in text.split(",")))
    if len({device.type for device in devices}) > 1:
        raise QconvertError(f"--device {text} mixes the CPU and GPUs", "name only GPUs, or cpu")
    count = _gpu_count() if devices[0].type == "cuda" else 0
    for device in devices:
        if device.type == "cuda" and device.index >= count:
            absent = QconvertError(f"there is no device {device}", _why_absent(count))
            raise absent if count else unusable_gpu() or absent
        if device.type == "cuda" and (trouble := unbuilt_for(device.index)):
            raise trouble
    return devices


def has_context(device: torch.device | None = None) -> bool:
    """Whether this process has taken the GPU, or by default any. Reading properties does not."""
    if (device and device.type != "cuda") or not torch.cuda.is_initialized():
        return False
    indices = [device.index or 0] if device else range(torch.cuda.device_count())
    return any(map(torch._C._cuda_hasPrimaryContext, indices))  # type: ignore[attr-defined]


def _parse_device(text: str) -> torch.device:
    if text == "cpu":
        return torch.device("cpu")
    # torch keeps the index in one signed byte, so a longer number would wrap around.
    if gpu := re.fullmatch(r"cuda(?::(\d{1,2}))?", text):
        return torch.device("cuda", int(gpu[1] or 0))
    raise QconvertError(
        f"unknown device {text!r}",
        "choose auto, all, cpu, cuda or a list such as cuda:0,cuda:1; AMD GPUs are called cuda too",
    )


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _why_absent(count: int) -> str:
    if count:
        return "torch sees " + ", ".join(f"cuda:{index}" for index in range(count))
    if not (torch.version.cuda or torch.version.hip):
        return "this torch is built for CPUs only: install a GPU build, or use --device cpu"
    return "torch sees no GPU: check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu"


def architecture_name(device: torch.device) -> str:
    """As targets are named: `sm120`, `gfx942`, `cpu`."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        # Features follow the name, as in gfx942:sramecc+:xnack-.
        return properties.gcnArchName.partition(":")[0]
    return f"sm{properties.major}{properties.minor}"


def device_target(device: torch.device) -> Target | None:
    """None for a GPU whose architecture is not in the table."""
    return TARGETS.get(architecture_name(device))


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device)
    model = re.search(r"^model name\s*:\s*(.+)$", _read(_CPU_INFO), re.MULTILINE)
    return model[1].strip() if model else "CPU"


def describe_run(devices: Sequence[torch.device], native: bool, kernels: str) -> dict[str, Any]:
    """A report's `execution`."""
    return {
        "device": ",".join(map(str, devices)),
        "native": native,
        "kernels": kernels,
        "device_name": device_name(devices[0]),
        "versions": machine_versions(devices[0]),
    }


def machine_versions(device: torch.device) -> dict[str, str]:
    """The software under the kernels on `device`. What is absent has no key."""
    versions = {"torch": str(torch.__version__)}
    versions |= {name: _installed_version(names) for name, names in _PACKAGES.items()}
    if device.type != "cpu" and torch.version.hip:
        versions |= {"hip": torch.version.hip, "driver": _read(_AMD_DRIVER_VERSION).strip()}
    elif device.type != "cpu":
        versions |= {"cuda": torch.version.cuda or "", "driver": ask_nvidia_smi("driver_version")}
    return {name: version for name, version in versions.items() if version}


def _installed_version(names: tuple[str, ...]) -> str:
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
