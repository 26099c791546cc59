"""YAML that users write, with limits on its size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from qconvert.errors import QconvertError, first_line

MAX_BYTES = 1 << 18
MAX_DEPTH = 8
MAX_VALUES = 100_000  # aliases multiply, so a few lines can stand for billions

Place = tuple[str | int, ...]  # the keys and indices that lead to a value


def read_yaml(
    path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader, depth: int = MAX_DEPTH
) -> Any:
    return read_yaml_with_lines(path, loader, depth)[0]


def read_yaml_with_lines(
    path: Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader, depth: int = MAX_DEPTH
) -> tuple[Any, dict[Place, int]]:
    if path.stat().st_size > MAX_BYTES:
        raise QconvertError(f"{path} is larger than {MAX_BYTES} bytes", "is it really a recipe?")
    raw = path.read_bytes()
    try:
        _check_size(path, raw, depth)
        lines = dict(_lines(path, yaml.compose(raw, yaml.SafeLoader), ()))
        return yaml.load(raw, loader), lines
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or first_line(error)
        raise QconvertError(
            f"{place} is not valid YAML: {cause}",
            "save it as UTF-8"
            if isinstance(error, yaml.reader.ReaderError)
            else "indent with spaces, and put single quotes around patterns such as '*.down_proj' "
            "and paths with backslashes",
        ) from error


def _check_size(path: Path, raw: bytes, depth: int) -> None:
    """As if each alias were written out. One inside its own anchor would be endless."""
    anchors: dict[str | None, tuple[int, int]] = {}  # values, and levels
    unclosed: list[tuple[str | None, int, list[int]]] = []
    count = 0
    for event in yaml.parse(raw, yaml.SafeLoader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count, [0]))
            anchors[event.anchor] = MAX_VALUES + 1, 0
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, inner = unclosed.pop()
            levels = max(inner) + 1
            anchors[anchor] = count - start, levels
        elif isinstance(event, yaml.AliasEvent):
            values, levels = anchors.get(event.anchor, (1, 0))
            count += values
        else:
            count += 1
        if unclosed:
            unclosed[-1][2].append(levels)
        if count > MAX_VALUES or len(unclosed) + levels > depth:
            raise QconvertError(
                f"{path} has more than {MAX_VALUES:,} values or {depth} levels of nesting, "
                "with its aliases written out",
                "split it, or share values through `defaults`",
            )


def _lines(path: Path, node: yaml.Node | None, place: Place) -> Iterator[tuple[Place, int]]:
    """Refuses a repeated key: YAML lets the last win, which could drop a gate without a word."""
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*place, index), item.start_mark.line + 1
            yield from _lines(path, item, (*place, index))
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in (x for x in node.value if isinstance(x[0], yaml.ScalarNode)):
            name, line = plain_key(key.value), key.start_mark.line + 1
            if name in seen:
                message = f"{path}, line {line} repeats the key {key.value}"
                raise QconvertError(message, "give it one value or a list")
            seen.add(name)
            yield (*place, name), line
            yield from _lines(path, value, (*place, name))


def plain_key(key: object) -> str:
    """`KV-Cache` and `--kv-cache` are `kv_cache`."""
    return str(key).strip().lstrip("-").lower().replace("-", "_")
