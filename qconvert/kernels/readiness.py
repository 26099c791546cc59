"""What keeps torch or Triton from a GPU that this machine has."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from qconvert.errors import QconvertError, first_line

# A container has the drivers' files only for the GPUs that it was given.
_DEVICES = Path("/dev")
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_BUILDS = "see https://pytorch.org/get-started/locally/"


def unusable_gpu() -> QconvertError | None:
    """Why `auto` is not a GPU. None if there is none, or the user has hidden them."""
    if torch.cuda.is_available():
        return unbuilt_for(0)
    if any(os.environ.get(name) in ("", "-1") for name in _HIDING):
        return None
    is_nvidia = any(_DEVICES.glob("nvidia[0-9]*")) or bool(ask_nvidia_smi("name"))  # as under WSL
    if not is_nvidia and not (_DEVICES / "kfd").exists():
        return None
    maker, needed = ("NVIDIA", "CUDA") if is_nvidia else ("AMD", "ROCm")
    built = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPUs only"
    opening = f"this machine has an {maker} GPU, but torch cannot use it"
    if built != needed:
        hint = f"install torch and torchvision for {needed}: {_BUILDS}"
        return QconvertError(f"{opening}: this torch is built for {built}", hint)
    version = f"{needed} {torch.version.hip or torch.version.cuda}"
    hint = f"install a driver for {version}, or torch and torchvision for your driver: {_BUILDS}"
    try:
        torch.cuda.init()  # unlike is_available, it says why
    except RuntimeError as error:
        return QconvertError(f"{opening}: {first_line(error)}", hint)
    return QconvertError(opening, hint)


def ask_nvidia_smi(field: str) -> str:
    """Of the first GPU. Empty if there is no answer."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        reply = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return reply.stdout.strip().partition("\n")[0]


def unbuilt_for(index: int) -> QconvertError | None:
    """torch offers a GPU for which it holds no code, such as a V100 under CUDA 13."""
    built = [re.fullmatch(r"(sm|compute)_(\d+)[af]?", x) for x in torch.cuda.get_arch_list()]
    codes = [(x[1], int(x[2])) for x in built if x]
    if torch.version.hip or not codes:  # ROCm may be told to take a GPU for another
        return None
    card = torch.cuda.get_device_properties(index)
    own = 10 * card.major + card.minor
    # Machine code runs on later GPUs of its generation, and PTX on all later ones.
    if any(at <= own and (kind == "compute" or at // 10 == card.major) for kind, at in codes):
        return None
    return QconvertError(
        f"this machine has an NVIDIA GPU, but torch cannot use it: it is sm{own}, and this torch "
        f"is built for {', '.join(dict.fromkeys(f'sm{at}' for _, at in codes))}",
        f"install torch and torchvision for a release of CUDA that has sm{own}: {_BUILDS}",
    )


def missing_build_tools() -> list[str]:
    """At its first launch Triton compiles a C module. It looks for these as is done here."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    found = {
        "a C compiler": any(map(shutil.which, compilers)),
        "Python.h": Path(sysconfig.get_path("include", scheme), "Python.h").exists(),
    }
    return [name for name, is_there in found.items() if not is_there]
