"""Checks the catalogue itself: each fault changes its copy, and nothing else."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from .cases import chosen
from .catalogue import FAULTS
from .damaged import damaged


def same_tensor(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(
        one.flatten().view(torch.uint8), other.flatten().view(torch.uint8)
    )


def differences(old: Path, new: Path) -> list[str]:
    """In content: a file that is only written anew does not count."""
    if not new.exists():
        return [old.name]
    if old.samefile(new):
        return []
    try:
        if old.suffix == ".safetensors":
            a, b = load_file(old), load_file(new)
            return sorted(k for k in a | b if not (k in a and k in b and same_tensor(a[k], b[k])))
        read = json.loads if old.suffix == ".json" else bytes
        return [old.name] * (read(old.read_bytes()) != read(new.read_bytes()))
    except (SafetensorError, ValueError):
        return [old.name]


def inject(corpus: Path, only: list[str], keep: Path | None) -> int:
    problems = 0
    for name in chosen(FAULTS, only):
        files = sorted((corpus / FAULTS[name].base).glob("*"))
        written = [path.stat().st_mtime_ns for path in files]
        try:
            with damaged(FAULTS[name], corpus) as copy:
                changed = [x for old in files for x in differences(old, copy.folder / old.name)]
                if keep:
                    shutil.copytree(copy.folder, keep / name)
            assert changed, "nothing changed"
            assert written == [path.stat().st_mtime_ns for path in files], "the base changed"
            print(f"{name}: {changed[0]}{f' and {len(changed) - 1} more' * (len(changed) > 1)}")
        except Exception as error:
            problems += 1
            print(f"{name}: FAILED, {error!r}")
    return problems
