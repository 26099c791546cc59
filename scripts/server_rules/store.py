"""Merge a release's data into a part's file, which qconvert/servers/generated.py reads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from qconvert.servers.generated import FORMAT, read_part

ByVersion = Mapping[str, Mapping[str, Any]]


def stored(server: str, file: Path) -> ByVersion:
    if not file.exists():
        return {}
    part = read_part(server, file)
    return {release.version: part.of(release) for release in part.releases}


def as_text(data: ByVersion) -> str:
    """JSON with a line for each change of a key, so that a new release only adds lines."""
    versions = sorted(data, key=Version)
    histories = []
    for key in sorted({key for x in data.values() for key in x}):
        last, lines = "null", []
        for version in versions:
            if (value := json.dumps(data[version].get(key), separators=(",", ":"))) != last:
                lines.append(f'"{version}":{(last := value)}')
        if lines:
            histories.append(f"{json.dumps(key)}:{{" + ",\n ".join(lines) + "}")
    head = f'"format":{FORMAT},\n"releases":{json.dumps(versions, separators=(",", ":"))}'
    return f'{{{head},\n"changes":{{\n' + ",\n".join(histories) + "\n}}\n"


def write(file: Path, data: ByVersion) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    (partial := file.with_suffix(".partial")).write_text(as_text(data), encoding="utf-8")
    partial.replace(file)
