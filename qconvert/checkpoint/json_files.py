"""The JSON files of a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qconvert.errors import QconvertError, first_line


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
