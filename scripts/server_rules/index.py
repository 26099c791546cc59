"""Wheels and lists of versions from the package index, through pip."""

import subprocess
import sys
import tempfile
from datetime import date
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version


class Unreadable(Exception):
    """A source that cannot be had, or that lacks what a part looks for."""


def download(requirement: str, cache: Path) -> Path:
    """The wheel of `NAME==VERSION`."""
    try:
        asked = Requirement(requirement)
        (version,) = (x.version for x in asked.specifier if x.operator == "==")
    except (InvalidRequirement, ValueError):
        raise Unreadable(f"{requirement} is no wheel, folder or NAME==VERSION") from None
    if not (wheel := cache / f"{asked.name}-{version}.whl").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _pip("download", "--no-deps", "--only-binary", ":all:", "--dest", scratch, requirement)
            next(Path(scratch).glob("*.whl")).rename(wheel)
    return wheel


def published(name: str, cache: Path) -> list[Version]:
    """Oldest first. The index is asked once a day."""
    if not (file := cache / f"{name}-{date.today()}.txt").exists():
        cache.mkdir(parents=True, exist_ok=True)
        file.write_text(_pip("index", "versions", name), encoding="utf-8")
    listed = file.read_text(encoding="utf-8").partition("Available versions:")[2]
    return sorted(map(Version, listed.partition("\n")[0].split(",")))


def _pip(*arguments: str) -> str:
    command = [sys.executable, "-m", "pip", *arguments, "--ignore-requires-python"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise Unreadable(f"pip cannot fetch {arguments[-1]}: {done.stderr.strip()[-300:]}")
    return done.stdout
