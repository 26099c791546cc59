"""One release's source: from a wheel, from a folder, or fetched by pip."""

import ast
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email import message_from_bytes
from email.message import Message
from functools import cache
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

SERVERS = ("vllm", "sglang")
_COMPILED = (".so", ".h", ".hpp", ".cuh", ".cubin", ".inl")  # most of a wheel, and of no use here


class Unreadable(Exception):
    """A source that cannot be had, or that lacks what a part looks for."""


@dataclass(frozen=True)
class Settings:
    """What the command line gives to the parts. `cache` lasts from one run to the next."""

    cache: Path
    models: Path | None = None
    packages: Sequence[Path] = ()


@dataclass(frozen=True)
class Source:
    """`root` holds the package and its dist-info. Paths are from the package's own folder."""

    name: str
    exact_version: Version
    root: Path
    requirements: Sequence[str]
    settings: Settings

    @property
    def version(self) -> str:
        """Three numbers, as a `Release` has."""
        exact = self.exact_version
        return f"{exact.major}.{exact.minor}.{exact.micro}"

    @property
    def package(self) -> Path:
        return self.root / self.name

    def has(self, path: str) -> bool:
        return (self.package / path).exists()

    def text(self, path: str) -> str:
        return (self.package / path).read_text(encoding="utf-8")

    def tree(self, path: str) -> ast.Module:
        return parsed(self.package / path)


@cache
def parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes(), file)


def open_source(given: str, settings: Settings, scratch: Path) -> Source:
    root = Path(given) if Path(given).is_dir() else Path(tempfile.mkdtemp(dir=scratch))
    if Path(given).is_file():
        unpack(Path(given), root)
    elif not Path(given).is_dir():
        root = fetch(given, settings.cache)
    for metadata in map(_metadata, sorted(root.glob("*.dist-info/METADATA"))):
        if (name := metadata["Name"].lower()) in SERVERS:
            requirements = metadata.get_all("Requires-Dist", [])
            return Source(name, Version(metadata["Version"]), root, requirements, settings)
    raise Unreadable(f"{given} has no METADATA of {' or '.join(SERVERS)}")


def fetch(requirement: str, cache: Path) -> Path:
    """The unpacked wheel of `NAME==VERSION`, which pip downloads once."""
    try:
        asked = Requirement(requirement)
        (version,) = (x.version for x in asked.specifier if x.operator == "==")
    except (InvalidRequirement, ValueError):
        raise Unreadable(f"{requirement} is no wheel, folder or NAME==VERSION") from None
    if not (root := cache / f"{asked.name}-{version}").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", scratch]
            command += ["--only-binary", ":all:", "--ignore-requires-python", requirement]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise Unreadable(f"pip cannot fetch {requirement}: {done.stderr.strip()[-300:]}")
            unpack(next(Path(scratch).glob("*.whl")), Path(scratch, "unpacked"))
            shutil.move(Path(scratch, "unpacked"), root)
    return root


def unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [x for x in archive.namelist() if not x.endswith(_COMPILED)])
    except zipfile.BadZipFile:
        raise Unreadable(f"{wheel} is not a wheel") from None


def _metadata(file: Path) -> Message:
    return message_from_bytes(file.read_bytes())
