"""Where a model's files are: a folder, or a Hub repository at one commit."""

import os
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qconvert.checkpoint.header import read_header
from qconvert.checkpoint.json_files import loosely, read_json
from qconvert.errors import QconvertError
from qconvert.formats.schemes import TensorSpec

ADAPTER_CONFIG = "adapter_config.json"

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@\S+)?")


@dataclass(frozen=True)
class Location:
    """A folder. `name` is what opens it again, and `files` are relative to `root`."""

    name: str
    root: Path
    files: tuple[str, ...]
    revision: str | None = None

    def path(self, file: str) -> Path:
        return self.root / file

    def gathered(self, files: Collection[str]) -> Path:
        """A local folder that holds them all, as transformers wants it."""
        for file in files:
            self.path(file)
        return self.root

    def is_local(self, file: str) -> bool:
        return (self.root / file).exists()

    def tensor_specs(self, file: str) -> dict[str, TensorSpec]:
        return {name: entry.spec for name, entry in read_header(self.path(file)).items()}


def is_hub_id(text: str) -> bool:
    return is_spelled_as_hub_id(text) and not Path(text).exists()


def is_spelled_as_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def locate(model: str | Path) -> Location:
    """Find a folder or `org/name[@revision]`. Of a Hub model, only config.json is downloaded."""
    if isinstance(model, str) and is_hub_id(model):
        from qconvert.checkpoint.hub.download import locate_model

        return _unless_adapter(locate_model(model), model)
    root = Path(model).expanduser().resolve()
    if not root.is_dir():
        raise QconvertError(
            f"{model} is a file, not a folder" if root.exists() else f"{model} does not exist",
            "give the folder that holds config.json, or a Hub id such as org/name",
        )
    if not (root / "config.json").is_file() and not (root / ADAPTER_CONFIG).is_file():
        unfinished = root.suffix == ".partial"
        raise QconvertError(
            f"{model} has no config.json",
            "it is an unfinished output: run the same quantize command again"
            if unfinished
            else "give the folder of a Hugging Face model",
        )
    return _unless_adapter(Location(str(root), root, with_linked_files(root)), model)


def _unless_adapter(place: Location, model: str | Path) -> Location:
    """Some trainers save the base's config beside an adapter."""
    weights = (x for x in place.files if x.endswith((".safetensors", ".safetensors.index.json")))
    has_weights = any("/" not in x and not x.startswith("adapter_") for x in weights)
    if ADAPTER_CONFIG not in place.files or ("config.json" in place.files and has_weights):
        return place
    base = ""
    with suppress(QconvertError):
        base = loosely(read_json(place.path(ADAPTER_CONFIG)), "base_model_name_or_path", str)
    words = ["qconvert", "quantize", base if base and base.isprintable() else "BASE_MODEL"]
    raise QconvertError(
        f"{model} is a PEFT adapter, not a whole model",
        f"give its base, and the adapter to merge: {shlex.join([*words, '--adapter', str(model)])}"
        " --target GPU",
    )


def with_linked_files(root: Path) -> tuple[str, ...]:
    """A link to a folder is followed for one level only: it may lead to a whole disk."""
    found = set(list_files(root))
    for link in (x for x in root.iterdir() if x.is_symlink() and not x.name.startswith(".")):
        with suppress(OSError):
            found |= {f"{link.name}/{x.name}" for x in link.iterdir() if x.is_file()}
    return tuple(sorted(found))


def list_files(root: Path) -> tuple[str, ...]:
    """Everything below `root`, but for hidden folders such as .git."""
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        paths = (Path(folder, name) for name in names)
        # Reading a pipe would never end. A dangling link stays, so that reading it says why.
        found += [x.relative_to(root).as_posix() for x in paths if x.is_file() or not x.exists()]
    return tuple(sorted(found))
