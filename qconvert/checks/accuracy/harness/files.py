"""The user's own tasks: their YAML files, read without running anything that they name."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from qconvert.errors import QconvertError
from qconvert.yaml_files import read_yaml

Config = dict[str, Any]

SUFFIXES = (".yaml", ".yml")
_DEPTH = 24  # groups nest, and so do their members' settings


class Function(NamedTuple):
    """In the place of a `!function`, which the harness would import."""

    name: str


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor("!function", lambda _, node: Function(str(node.value)))


def words_of(tasks: object) -> list[str]:
    return [word.strip() for word in str(tasks).split(",") if word.strip()]


def is_path(given: str, folder: Path = Path()) -> bool:
    """A folder that only shares a task's name, such as one of its results, is not meant."""
    path = Path(given).expanduser()
    is_spelled_so = path.suffix.lower() in SUFFIXES or path.name != given
    return is_spelled_so or ((folder / path).is_dir() and any(_yaml_files(folder / path)))


def task_files(given: str) -> tuple[dict[Path, Config], dict[Path, Config]]:
    """Those that are asked for, and those beside them that a group may name."""
    path = Path(given).expanduser()
    if not path.exists():
        raise QconvertError(f"{given} does not exist", "give a task's name, YAML file or folder")
    if path.is_dir():
        found = {file: x for file in _yaml_files(path) if name_of(x := read_config(file))}
        if not found:
            raise QconvertError(f"{given} holds no task", "give a YAML file with a `task` key")
        return found, {}
    if not name_of(config := read_config(path)):
        raise QconvertError(f"{given} has no `task` or `group`", "give the task a name there")
    return {path: config}, dict(_readable(path.parent)) if "group" in config else {}


def name_of(config: Mapping[str, Any]) -> str | None:
    name = config.get("group" if "group" in config and "class" not in config else "task")
    return name if isinstance(name, str) else None


def _yaml_files(folder: Path) -> Iterator[Path]:
    for file in sorted(folder.rglob("*")):
        is_hidden = any(x.startswith(".") for x in file.relative_to(folder).parts)
        if file.suffix.lower() in SUFFIXES and file.is_file() and not is_hidden:
            yield file


def _readable(folder: Path) -> Iterator[tuple[Path, Config]]:
    for file in _yaml_files(folder):
        try:
            config = read_config(file)
        except QconvertError:
            continue
        if name_of(config):
            yield file, config


def read_config(path: Path, within: tuple[Path, ...] = ()) -> Config:
    """With what it includes, whose keys its own replace."""
    if path.resolve() in within:
        raise QconvertError(f"{path} includes itself", "remove that `include`")
    if within and not path.is_file():
        raise QconvertError(f"{within[-1]} includes {path}, which does not exist", "correct that")
    own = read_yaml(path, _Loader, _DEPTH)
    if not isinstance(own, dict):
        return {}
    included, merged = own.pop("include", None) or [], Config()
    for name in included if isinstance(included, list) else [included]:
        merged |= read_config(path.parent / str(name), (*within, path.resolve()))
    return merged | own


def with_data_beside(config: Config, file: Path) -> Config:
    """The harness looks for data from the working folder. What lies beside the YAML comes first."""

    def located(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(x) for key, x in value.items()}
        if isinstance(value, list):
            return list(map(located, value))
        if not (isinstance(value, str) and value) or "://" in value or Path(value).is_absolute():
            return value
        is_beside = (file.parent / value).exists() or any(file.parent.glob(value))
        return str((file.parent / value).resolve()) if is_beside else value

    config = dict(config)
    settings = config.get("dataset_kwargs") or {}
    if paths := {
        key: located(settings[key]) for key in ("data_files", "data_dir") if key in settings
    }:
        config["dataset_kwargs"] = settings | paths
    elif "dataset_path" in config:
        config["dataset_path"] = located(config["dataset_path"])
    if isinstance(members := config.get("task"), list):
        config["task"] = [with_data_beside(x, file) if isinstance(x, dict) else x for x in members]
    return config
