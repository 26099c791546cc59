"""Under which name each class of the newest SGLang looks each matrix up in the config.

It is seen by building the classes. Whatever could not be built is listed on stderr.
"""

import json
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ...child import in_child
from ...source import Source, Unreadable

SERVERS = ("sglang",)
NEWEST_ONLY = True


def read(source: Source) -> dict[str, Any]:
    if not (models := source.settings.models):
        raise Unreadable("it needs --models")
    from .no_gpu import import_sglang

    with tempfile.TemporaryDirectory() as scratch:
        import_sglang(source.root, source.settings.packages, Path(scratch))
        import_module("sglang.srt.models.registry")  # once, and not in each child
        from .observe import observe

        found: dict[str, Any] = {}
        for file in sorted(models.glob("*/config.json")):
            name = json.loads(file.read_bytes())["architectures"][0]
            if error := (row := in_child(partial(observe, file.parent))).get("error"):
                print(f"{name}: {error}", file=sys.stderr)
            else:
                found.setdefault(name, row)
        return found
