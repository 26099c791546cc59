"""One release's source: from a wheel, from a folder, or fetched by pip."""

import ast
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email import message_from_bytes
from email.message import Message
from functools import cache
from pathlib import Path

from packaging.version import Version

from qconvert.servers.versions import parse_server

from .index import Unreadable, download

SERVERS = ("vllm", "sglang")
_COMPILED = (".so", ".h", ".hpp", ".cuh", ".cubin", ".inl")  # most of a wheel, and of no use here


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
        """As a `Release` has it: vLLM's 0.10.1.1 stands for 0.10.1."""
        return parse_server(f"{self.name}=={self.exact_version}").version

    @property
    def package(self) -> Path:
        return self.root / self.name

    def has(self, path: str) -> bool:
        return (self.package / path).exists()

    def text(self, path: str) -> str:
        return (self.package / path).read_text(encoding="utf-8")

    def files(self, *patterns: str) -> list[Path]:
        """Files move between releases, so any of the globs may match nothing."""
        return sorted({file for pattern in patterns for file in self.package.glob(pattern)})

    def tree(self, path: str) -> ast.Module:
        return parsed(self.package / path)


@cache
def parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes(), file)


def open_source(given: str, settings: Settings, scratch: Path) -> Source:
    if not (root := Path(given)).is_dir():
        wheel = root if root.is_file() else download(given, settings.cache)
        unpack(wheel, root := Path(tempfile.mkdtemp(dir=scratch)))
    for metadata in map(_metadata, sorted(root.glob("*.dist-info/METADATA"))):
        if (name := metadata["Name"].lower()) in SERVERS:
            requirements = metadata.get_all("Requires-Dist", [])
            return Source(name, Version(metadata["Version"]), root, requirements, settings)
    raise Unreadable(f"{given} has no METADATA of {' or '.join(SERVERS)}")


def unpack(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [x for x in archive.namelist() if not x.endswith(_COMPILED)])
    except zipfile.BadZipFile:
        raise Unreadable(f"{wheel} is not a wheel") from None


def _metadata(file: Path) -> Message:
    return message_from_bytes(file.read_bytes())
