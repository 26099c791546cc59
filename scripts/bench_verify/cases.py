"""Choosing cases, and keeping their results in a JSON Lines file."""

import json
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def chosen(names: Iterable[str], only: list[str], shard: tuple[int, int] = (1, 1)) -> list[str]:
    index, count = shard
    matches = [name for name in names if any(fnmatch(name, pattern) for pattern in only)]
    return matches[index - 1 :: count]


def read_rows(results: Path) -> dict[str, Row]:
    lines = results.read_text(encoding="utf-8").splitlines() if results.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def append_row(results: Path, row: Row) -> None:
    # In one write, so that two shards can share the file.
    with results.open("ab", buffering=0) as file:
        file.write(json.dumps(row).encode() + b"\n")
