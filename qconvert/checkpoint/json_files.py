"""The JSON files of a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from qconvert.errors import QconvertError, first_line

T = TypeVar("T")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        message = f"{path} is not valid JSON: {first_line(error)}"
        raise QconvertError(message, "correct it, or download it again") from error
    if not isinstance(content, dict):
        raise QconvertError(f"{path} is not a JSON object", "correct it, or download it again")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replaces the file in one step, so that no reader ever sees half of it."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    unfinished.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    unfinished.replace(path)


class Malformed(ValueError):
    """A JSON value is not of the type that its reader needs."""


def typed(content: Mapping[str, Any], key: str, kind: type[T], default: T | None = None) -> T:
    """`content[key]`, which may be absent or null only if there is a default."""
    value = default if content.get(key) is None else content[key]
    if not isinstance(value, kind):
        raise Malformed(f"{key} is {value!r:.60}, not of type {kind.__name__}")
    return value


def strings(content: Mapping[str, Any], key: str, default: list[str] | None = None) -> list[str]:
    values = typed(content, key, list, default)
    if not all(isinstance(value, str) for value in values):
        raise Malformed(f"{key} holds something other than strings")
    return values
