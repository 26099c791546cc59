"""YAML that users write, with limits on its size."""

from pathlib import Path
from typing import Any

import yaml

from qconvert.errors import QconvertError, first_line

MAX_BYTES = 1 << 18
MAX_DEPTH = 8
MAX_ALIASES = 32  # merged aliases multiply, so a few lines can stand for billions of keys


def read_yaml(path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise QconvertError(f"{path} is larger than {MAX_BYTES} bytes", "is it really a recipe?")
    raw = path.read_bytes()
    try:
        _check_events(path, raw)
        _check_keys(path, yaml.compose(raw, yaml.SafeLoader))
        return yaml.load(raw, loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or first_line(error)
        raise QconvertError(
            f"{place} is not valid YAML: {cause}",
            "indent with spaces, and put single quotes around patterns such as '*.down_proj'",
        ) from error


def _check_events(path: Path, raw: bytes) -> None:
    aliases = depth = 0
    for event in yaml.parse(raw, yaml.SafeLoader):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if aliases > MAX_ALIASES or depth > MAX_DEPTH:
            raise QconvertError(
                f"{path} has more than {MAX_ALIASES} aliases or {MAX_DEPTH} levels of nesting",
                "write the values out",
            )


def _check_keys(path: Path, root: yaml.Node | None) -> None:
    """YAML lets the last of two equal keys win, which could drop a gate without a word."""
    top = root.value if isinstance(root, yaml.MappingNode) else []
    for pairs in (top, *(node.value for _, node in top if isinstance(node, yaml.MappingNode))):
        seen = set()
        for key in (key for key, _ in pairs if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                place = f"{path}, line {key.start_mark.line + 1}"
                raise QconvertError(
                    f"{place} repeats the key {key.value}", "give it one value or a list"
                )
            seen.add(key.value)
