"""Recipe files: finding them, reading them with their defaults, and errors by line."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from qconvert.batch.recipe import (
    NOT_FOR_CHECKPOINTS,
    PATH_KEYS,
    Combination,
    Entry,
    Gates,
    Recipe,
    Verification,
)
from qconvert.calibration.data.sources import SUFFIXES
from qconvert.checkpoint.location import is_hub_id
from qconvert.checks.accuracy.harness.files import is_path, words_of
from qconvert.errors import QconvertError
from qconvert.options import suggestion
from qconvert.planning.llmcompressor_recipe.file import is_recipe_path
from qconvert.progress import say
from qconvert.yaml_files import Place, plain_key, read_yaml_with_lines

MAX_SHARED_FILES = 16

_GIVE_A_RECIPE = "give a YAML recipe, or a folder of them"
_SUFFIXES = (".yaml", ".yml")
OUTER_KEYS = {"format", "defaults", "jobs"}
_SECTIONS: dict[object, type[BaseModel]] = {
    **{"verify": Verification, "exclude": Combination},
    **{"jobs": Entry, "defaults": Entry},
}


@dataclass(frozen=True)
class Matrix:
    """Its keys, with the defaults filled in, the paths resolved, and the gates under `verify`."""

    file: Path
    line: int
    keys: dict[str, Any]


def read_matrices(paths: Sequence[Path]) -> list[list[Matrix]]:
    """Those of each recipe. In a folder, a file that others refer to is no recipe."""
    files = list({x.resolve(): x for path in paths for x in _find(path)}.values())
    named, used = {path.resolve() for path in paths}, set[Path]()
    found: dict[Path, list[Matrix] | QconvertError] = {}
    for file in files:
        try:
            found[file.resolve()] = list(_matrices(file, used))
        except QconvertError as error:  # it may yet turn out to be llmcompressor's
            found[file.resolve()] = error
    recipes = []
    for file, matrices in found.items():
        if file in named or file not in used:
            if isinstance(matrices, QconvertError):
                raise matrices
            recipes.append(matrices)
    for circle in (x for x in found.values() if isinstance(x, QconvertError) and not recipes):
        raise circle  # files that name each other
    for folder in filter(Path.is_dir, paths):
        below = (x for x in sorted(folder.glob("[!.]*/**/*")) if x.suffix.lower() in _SUFFIXES)
        for file in (x for x in below if x.resolve() not in used | found.keys()):
            say(f"{file} is not run, since it is in a subfolder: name that too")
    return recipes


def _find(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise QconvertError(f"{path} does not exist", _GIVE_A_RECIPE)
    files = (x for x in path.iterdir() if x.is_file() and not x.name.startswith("."))
    if found := sorted(x for x in files if x.suffix.lower() in _SUFFIXES):
        return found
    raise QconvertError(f"{path} holds no .yaml file", _GIVE_A_RECIPE)


def _matrices(file: Path, used: set[Path]) -> Iterator[Matrix]:
    recipe, lines = _read(file)
    shared = _with_defaults(file, recipe, used, [file.resolve()])
    for index, entry in enumerate(recipe.jobs or [Entry()]):
        keys = without_nulls(_merged(shared, keys_of(entry, file.parent)))
        if is_recipe_path(keys.get("method", "")):
            used.add(Path(keys["method"]))
        yield Matrix(file, lines.get(("jobs", index)) or min(lines.values(), default=1), keys)


def _with_defaults(file: Path, recipe: Recipe, used: set[Path], read: list[Path]) -> dict[str, Any]:
    layers = []
    for item in recipe.defaults or ():
        if isinstance(item, Entry):
            layers.append(keys_of(item, file.parent))
            continue
        path = _path(item, file.parent)
        if not path.is_file():
            raise QconvertError(f"{file}: its defaults, {path}, do not exist", "correct the path")
        read.append(path)
        if len(read) > MAX_SHARED_FILES:
            message = f"{file}: `defaults` go round in a circle, or past {MAX_SHARED_FILES} files"
            raise QconvertError(message, "put the shared keys in one file that has no `defaults`")
        inner = _read(path)[0]
        if inner.jobs:
            raise QconvertError(f"{file}: its defaults, {path}, have `jobs`", "share only keys")
        used.add(path)
        layers.append(_with_defaults(path, inner, used, read))
    return reduce(_merged, [*layers, keys_of(recipe, file.parent)])


def _merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    both = {
        "verify": below["verify"] | above["verify"],
        "exclude": below["exclude"] + above["exclude"],
    }
    if above.get("checkpoint"):  # the shared keys may be meant for jobs that quantize
        below = {k: x for k, x in below.items() if k not in NOT_FOR_CHECKPOINTS}
    return {**below, **above, **both}


def without_nulls(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Until the merging is done, a key without a value stands for the command's default."""
    kept = {key: x for key, x in keys.items() if x is not None}
    return {key: without_nulls(x) if isinstance(x, dict) else x for key, x in kept.items()}


def keys_of(entry: Entry, folder: Path) -> dict[str, Any]:
    keys = _beside(entry.model_dump(exclude_unset=True, exclude=OUTER_KEYS), folder)
    moved = (*Gates.model_fields, "reference", "serve")
    gates = {key: keys.pop(key) for key in moved if key in keys}
    keys["verify"] = gates | _beside(keys.get("verify") or {}, folder)
    keys["exclude"] = [_beside(without_nulls(x), folder) for x in keys.get("exclude") or []]
    return keys


def _beside(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A path is relative to the recipe. What is not there and looks like a Hub id is one."""

    def located(text: str) -> str:
        path = _path(text, folder)
        is_file = path.exists() or path.suffix.lower() in SUFFIXES
        is_hub = is_hub_id(text) and not is_file
        return text if is_hub else str(path)

    for key in (x for x in PATH_KEYS if keys.get(x) and x != "method"):
        given = keys[key]
        keys[key] = list(map(located, given)) if isinstance(given, list) else located(given)
    if keys.get("tasks"):
        words = words_of(keys["tasks"])
        keys["tasks"] = ",".join(str(_path(x, folder)) if is_path(x, folder) else x for x in words)
    if is_recipe_path(keys.get("method") or ""):
        keys["method"] = str(_path(keys["method"], folder))
    return keys


def _path(text: str, folder: Path) -> Path:
    """A recipe that was written on Windows has backslashes."""
    return (folder / Path(text.replace("\\", "/")).expanduser()).resolve()


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """As a number, `server: 0.20` would be release 0.2."""
        for key, value in node.value:
            if plain_key(key.value) in ("server", "name") and value.tag.endswith(":float"):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def _read(path: Path) -> tuple[Recipe, dict[Place, int]]:
    content, lines = read_yaml_with_lines(path, _Loader)
    if not isinstance(content, dict):
        raise QconvertError(f"{path} is not a recipe", "give at least `model:` and `target:`")
    try:
        return Recipe.model_validate(content), lines
    except ValidationError as error:
        problems = error.errors(include_input=False)
    if any(x["loc"] == ("format",) for x in problems):
        raise QconvertError(f"{path} has a format that is not 1", "upgrade qconvert, or correct it")
    # Of a union, each branch complains. The one that got furthest knows best.
    raise explained(
        path, lines, max(problems, key=lambda x: len(x["loc"]) * ("defaults" in x["loc"]))
    )


def explained(
    path: Path | str, lines: Mapping[Place, int], problem: Mapping[str, Any]
) -> QconvertError:
    place: Place = ()
    for step in problem["loc"]:  # it also names branches of unions, and lists that were one value
        place += (step,) if (*place, step) in lines else ()
    where = f"{path}, line {lines[place]}" if place else str(path)
    if problem["type"] == "extra_forbidden":
        *outer, key = problem["loc"]
        section = next((_SECTIONS[x] for x in reversed(outer) if x in _SECTIONS), Recipe)
        return QconvertError(f"{where}: unknown key {key}", _nearest(plain_key(key), section))
    cause = getattr(problem.get("ctx", {}).get("error"), "__cause__", None)
    if isinstance(cause, QconvertError):
        return QconvertError(f"{where}: {cause.message}", cause.hint)
    name = ".".join(x for x in place if isinstance(x, str))
    where += f": {name}" if name else ""
    return QconvertError(f"{where}: {problem['msg']}", "correct that value")


def _nearest(key: str, section: type[BaseModel]) -> str:
    if key == "server_command":
        return "a recipe never holds a command line; `serve: true` starts the server on the PATH"
    if section in (Recipe, Entry) and key in Verification.model_fields:
        return "it belongs under `verify`"
    return suggestion(key, list(section.model_fields))
