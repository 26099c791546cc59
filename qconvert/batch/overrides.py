"""`--set KEY=VALUE`: the last layer of keys, above all that the recipes say."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from qconvert.batch.recipe import NOT_FOR_CHECKPOINTS, Entry
from qconvert.batch.recipe_files import OUTER_KEYS, Matrix, explained, keys_of, without_nulls
from qconvert.commands.quantize import model_name
from qconvert.errors import QconvertError, first_line
from qconvert.yaml_files import plain_key

_SOURCES = ("model", "checkpoint")
_EXAMPLE = "write KEY=VALUE, such as model=runs/checkpoint-600 or verify.max_kl=0.1"


def read_overrides(texts: Sequence[str]) -> dict[str, Any]:
    """As a matrix holds its keys. Paths are relative to the current folder, and the last wins."""
    found: dict[str, Any] = {"verify": {}}
    for keys in map(_read, texts):
        found |= keys | {"verify": found["verify"] | keys["verify"]}
    return found


def _read(text: str) -> dict[str, Any]:
    name, _, written = text.partition("=")
    path = [plain_key(x) for x in name.split(".")]
    if not (all(path) and written.strip()):  # an unset shell variable must not reset the key
        raise QconvertError(
            f"--set {text} lacks a key or a value", f"{_EXAMPLE}; null resets a key"
        )
    if path[0] in OUTER_KEYS:
        raise QconvertError(f"--set cannot change `{path[0]}`", "set a key that a job may have")
    try:
        content = _value(written.strip())
        for key in reversed(path):
            content = {key: content}
        keys = keys_of(Entry.model_validate(content), Path.cwd())
    except (yaml.YAMLError, RecursionError) as error:
        cause = getattr(error, "problem", None) or first_line(error)
        hint = "close each bracket and quote, and put quotes around a pattern in a list"
        raise QconvertError(f"--set {text} is not valid YAML: {cause}", hint) from error
    except ValidationError as error:
        raise explained(f"--set {text}", {}, error.errors(include_input=False)[0]) from error
    return {key: x for key, x in keys.items() if key != "exclude" or key in content}


def _value(text: str) -> Any:
    """The key gives a scalar its type: to YAML, folders named 0600 or 2026-01-31 are no strings."""
    if text.lower() in ("null", "~"):
        return None
    return yaml.load(text, yaml.BaseLoader) if text[0] in "[{'\"" else text


def overridden(recipes: list[list[Matrix]], keys: Mapping[str, Any]) -> list[list[Matrix]]:
    matrices = [matrix for recipe in recipes for matrix in recipe]
    for key in (x for x in keys if matrices and not any(_takes(m, x) for m in matrices)):
        lacking = "checkpoint" if key == "checkpoint" else "model"
        raise QconvertError(f"--set {key}: no job has a `{lacking}`", "set another key")
    return [[_changed(matrix, recipe, keys) for matrix in recipe] for recipe in recipes]


def _takes(matrix: Matrix, key: str) -> bool:
    """A job that quantizes goes on doing so, and one that only verifies too."""
    if "checkpoint" in matrix.keys:
        return key not in NOT_FOR_CHECKPOINTS
    return key != "checkpoint" or "model" not in matrix.keys


def _changed(matrix: Matrix, recipe: Sequence[Matrix], keys: Mapping[str, Any]) -> Matrix:
    taken = {key: x for key, x in keys.items() if _takes(matrix, key)}
    merged = without_nulls(matrix.keys | taken | {"verify": matrix.keys["verify"] | keys["verify"]})
    for key in (x for x in _SOURCES if len(taken.get(x) or ()) == 1 and "name" not in merged):
        merged["name"] = _lasting_name(matrix, recipe, key, taken[key][0])
    return replace(matrix, keys=merged)


def _lasting_name(matrix: Matrix, recipe: Sequence[Matrix], key: str, source: str) -> str:
    """Folders, repositories and the baseline go by the name, so it must not follow the source."""
    own = {x for each in recipe if "name" not in each.keys for x in each.keys.get(key, ())}
    if source in own:
        return model_name(source)
    return model_name(own.pop() if len(own) == 1 else matrix.file.stem)
