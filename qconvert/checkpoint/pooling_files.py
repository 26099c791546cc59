"""The steps that sentence-transformers runs after the model, as `modules.json` lists them."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from qconvert.checkpoint.json_files import read_json, read_text
from qconvert.checkpoint.location import Location
from qconvert.errors import QconvertError

MODULES = "modules.json"
PROMPTS = "config_sentence_transformers.json"
LENGTH_SETTINGS = re.compile(r"sentence_[a-z-]+_config\.json")
PICKLED = "pytorch_model.bin"

# Older releases have a flag for each mode. Several modes are joined in this order.
_FLAGS = {
    **{"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"},
    **{"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"},
    "lasttoken": "lasttoken",
}
MODES = tuple(_FLAGS.values())


class Step(NamedTuple):
    """`kind` is its class's last name, such as `Pooling`: the rest differs between releases."""

    kind: str
    folder: str
    settings: dict[str, Any]

    def file(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def weights(self, location: Location) -> str | None:
        files = map(self.file, ("model.safetensors", PICKLED) if self.folder != "." else ())
        return next((file for file in files if file in location.files), None)

    @property
    def modes(self) -> list[str]:
        """Of a `Pooling`."""
        if named := self.settings.get("pooling_mode"):
            return [str(x).lower() for x in (named if isinstance(named, list) else [named])]
        return [x for flag, x in _FLAGS.items() if self.settings.get(f"pooling_mode_{flag}")]


def listed_modules(location: Location) -> list[dict[str, Any]]:
    """Empty if the file is absent or damaged, which the checks report."""
    path = location.path(MODULES) if MODULES in location.files else None
    try:
        listed = json.loads(read_text(path)) if path else None
    except (QconvertError, ValueError, RecursionError):
        listed = None
    listed = listed.get("modules") if isinstance(listed, dict) else listed
    return [x for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []


def read_steps(location: Location) -> list[Step]:
    """But for the model itself. A path is only ever looked up among the location's own files."""
    named = (
        Step(str(x.get("type")).rpartition(".")[2], posixpath.normpath(str(x.get("path"))), {})
        for x in listed_modules(location)
    )
    # The model comes first and lies at the top, whatever its own code calls it.
    steps = [x for at, x in enumerate(named) if x.kind != "Transformer" and (at or x.folder != ".")]
    return [x._replace(settings=settings_of(location, x.file("config.json"))) for x in steps]


def has_pooling(location: Location) -> bool:
    return any(step.kind == "Pooling" for step in read_steps(location))


def pooling_files(location: Location) -> Iterator[str]:
    for step in read_steps(location):
        files = MODULES, step.file("config.json"), step.weights(location)
        yield from (file for file in files if file in location.files)


def length_settings(location: Location) -> tuple[str | None, dict[str, Any]]:
    """The file that gives `max_seq_length` and `do_lower_case`, and its content."""
    file = next(filter(LENGTH_SETTINGS.fullmatch, location.files), None)
    return file, settings_of(location, file) if file else {}


def settings_of(location: Location, file: str) -> dict[str, Any]:
    """Empty for one that is absent, or damaged, which the checks report."""
    path = location.path(file) if file in location.files else None
    try:
        return read_json(path) if path else {}
    except QconvertError:
        return {}
