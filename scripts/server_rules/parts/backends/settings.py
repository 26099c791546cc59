"""Stand-ins for a server's settings, with the defaults that its source declares."""

import ast
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...source import parsed


class Settings:
    """A setting that is neither given nor declared with a plain default is None."""

    def __init__(self, declared: Mapping[str, Any] | None = None, /, **given: Any) -> None:
        vars(self).update(declared or {}, **given)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return None


def declared_defaults(files: Iterable[Path]) -> dict[str, dict[str, Any]]:
    """By class, each field whose default is a literal, or a `Field(default=...)` with one."""
    found: dict[str, dict[str, Any]] = {}
    for kind in (x for file in files for x in parsed(file).body if isinstance(x, ast.ClassDef)):
        for node in kind.body:
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
                given = {x.arg: x.value for x in getattr(node.value, "keywords", ())}
                with suppress(ValueError):
                    value = ast.literal_eval(given.get("default", node.value))
                    found.setdefault(kind.name, {})[node.target.id] = value
                if getattr(given.get("default_factory"), "id", "") in ("dict", "list"):
                    found.setdefault(kind.name, {})[node.target.id] = {}
    return found
