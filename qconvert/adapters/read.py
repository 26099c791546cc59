"""An adapter opened by its config and header, in a folder or on the Hub."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qconvert.adapters.settings import Settings, parse_settings
from qconvert.checkpoint.borrowed_files import can_be_borrowed
from qconvert.checkpoint.digests import adapter_digest
from qconvert.checkpoint.floats import as_floats
from qconvert.checkpoint.header import Entry, read_header
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.location import ADAPTER_CONFIG, Location, is_hub_id, with_linked_files
from qconvert.errors import BadSource, QconvertError
from qconvert.formats.schemes import DTYPE_BYTES, TensorSpec

ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION = "generation_config.json"
ADAPTED_FILE = "qconvert_adapter.json"  # marks what `adapt` wrote

_PICKLE = "adapter_model.bin"
_MOST_NAMED = 3


@dataclass(frozen=True, eq=False)
class Adapter:
    location: Location
    config: dict[str, Any]
    settings: Settings
    specs: dict[str, TensorSpec]

    @property
    def name(self) -> str:
        return self.location.name

    @cached_property
    def digest(self) -> str:
        return adapter_digest(self.location, adapter_files(self.location))

    @property
    def channels(self) -> object:
        """The digest of the folds and padding that `adapt` has given it, if any."""
        is_ours = ADAPTED_FILE in self.location.files
        return read_json(self.location.path(ADAPTED_FILE)).get("channels") if is_ours else None

    def words(self, key: str) -> np.ndarray:
        """A tensor's stored values. They are mapped, so only the part that is used is read."""
        spec, (path, entries) = self.specs[key], self._opened
        kind = f"u{DTYPE_BYTES[spec.dtype]}"
        if not spec.size:
            return np.empty(spec.shape, kind)
        return np.asarray(np.memmap(path, kind, "r", entries[key].offset, spec.shape or (1,)))

    def floats(self, key: str, part: np.ndarray | None = None) -> np.ndarray:
        """In fp32: all of a tensor, or a `part` of its `words`."""
        words = np.ascontiguousarray(self.words(key) if part is None else part)
        values = as_floats(words, self.specs[key].dtype)
        if not np.isfinite(values).all():
            message = f"{key} in {self.name} holds NaN or infinity"
            raise BadSource(message, "the adapter is damaged: use an earlier save")
        return values

    @cached_property
    def _opened(self) -> tuple[Path, dict[str, Entry]]:
        path = self.location.path(ADAPTER_WEIGHTS)
        return path, read_header(path)


def open_adapter(name: str | Path) -> Adapter:
    location = locate_adapter(name)
    config = read_json(location.path(ADAPTER_CONFIG))
    settings = parse_settings(config, f"{ADAPTER_CONFIG} of {location.name}")
    if ADAPTER_WEIGHTS not in location.files:
        if _PICKLE in location.files:
            raise QconvertError(
                f"{location.name} has only {_PICKLE}, and qconvert never unpickles a file",
                f"load it with peft and call save_pretrained, which writes {ADAPTER_WEIGHTS}",
            )
        raise QconvertError(f"{location.name} has no {ADAPTER_WEIGHTS}", "finish the copy")
    if location.is_local(ADAPTER_WEIGHTS):
        specs = {key: x.spec for key, x in read_header(location.path(ADAPTER_WEIGHTS)).items()}
    else:
        specs = location.tensor_specs(ADAPTER_WEIGHTS)
    if not specs:
        message = f"{ADAPTER_WEIGHTS} of {location.name} holds no tensor"
        raise QconvertError(message, "save it again, with the weights of all ranks gathered")
    return Adapter(location, config, settings, specs)


def locate_adapter(name: str | Path) -> Location:
    if isinstance(name, str) and is_hub_id(name):
        from qconvert.checkpoint.hub.download import locate_on_hub

        return locate_on_hub(name, ADAPTER_CONFIG)
    root = Path(name).expanduser().resolve()
    hint = f"give the folder that holds {ADAPTER_CONFIG}, or a Hub id such as org/name"
    if not str(name) or not root.is_dir():
        raise QconvertError(
            f"the adapter {name} " + ("is a file" if root.is_file() else "does not exist"), hint
        )
    files = with_linked_files(root)
    if ADAPTER_CONFIG not in files:
        inner = [x for x in files if x.endswith(f"/{ADAPTER_CONFIG}")][-_MOST_NAMED:]
        found = " or ".join(str((root / x).parent) for x in inner)
        raise QconvertError(f"{name} has no {ADAPTER_CONFIG}", f"give {found}" if found else hint)
    return Location(str(root), root, files)


def tokenizer_files(location: Location) -> list[str]:
    """The tokenizer, templates and settings that were saved with an adapter."""
    return [x for x in location.files if can_be_borrowed(x) or x == GENERATION]


def adapter_files(location: Location) -> tuple[str, ...]:
    """All that a merge depends on. A Trainer's logs and its optimizer's state are not meant."""
    own = (x for x in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if x in location.files)
    return (*own, *tokenizer_files(location))
