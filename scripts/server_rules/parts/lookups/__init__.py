"""Under which name each class of the newest SGLang looks each matrix up in the config.

It is seen by building the classes. Whatever could not be built is listed on stderr.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ...child import in_child
from ...source import Source, Unreadable

SERVERS = ("sglang",)
NEWEST_ONLY = True


def read(source: Source) -> dict[str, Any]:
    return for_each_model(source, _observe)


def for_each_model(source: Source, work: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """By architecture, what `work` finds for its tiny model, once SGLang can be imported."""
    if not (models := source.settings.models):
        raise Unreadable("it needs --models")
    from .no_gpu import import_sglang

    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        import_sglang(source.root, source.settings.packages, Path(scratch))
        import_module("sglang.srt.models.registry")  # once, and not in each child
        for file in sorted(models.glob("*/config.json")):
            name = json.loads(file.read_bytes())["architectures"][0]
            if error := (row := in_child(partial(work, file.parent))).get("error"):
                print(f"{name}: {error}", file=sys.stderr)
            elif row:
                found.setdefault(name, row)
    return found


def _observe(folder: Path) -> dict[str, Any]:
    from .observe import observe

    return observe(folder)
