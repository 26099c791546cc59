"""Put together the table of one release: what each class declares, and what it was seen to do."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry

from ...child import in_child
from .attributes import declared, is_pooling
from .observe import observe
from .published import as_published

Row = dict[str, Any]
_BY_NAME = ("modules", "kv_scales")


def make_table(models: Path, saved: Path | None) -> dict[str, Any]:
    rows = {name: declared(name) for name in sorted(ModelRegistry.get_supported_archs())}
    for folder, config in _tiny_models(models, list(rows)):
        name = config["architectures"][0]
        seen = _observed(folder, config, saved and saved / f"{folder.name}.{name}.json")
        for note in [seen["error"]] if "error" in seen else seen.pop("notes", []):
            print(f"{name}: {note}", file=sys.stderr)
        if "error" not in seen:
            runner = "pooling" if is_pooling(name) else "generate"
            unlisted = {"backend": "transformers", "runner": runner, "is_unlisted": True}
            rows[name] = _merged(rows.get(name, unlisted), seen)
    _share_observations(rows)
    return {name: {x: y for x, y in row.items() if y} for name, row in rows.items()}


def _tiny_models(models: Path, listed: list[str]) -> Iterator[tuple[Path, Row]]:
    """transformers spells some classes otherwise than the checkpoints that vLLM lists."""

    def folded(name: str) -> str:
        return re.sub(r"_|For(CausalLM|ConditionalGeneration)$", "", name).lower()

    for file in sorted(models.glob("*/config.json")):
        config = as_published(json.loads(file.read_text(encoding="utf-8")))
        own = config["architectures"][0]
        others = [] if own in listed else [x for x in listed if folded(x) == folded(own)]
        for name in (own, *others):
            yield file.parent, config | {"architectures": [name]}


def _observed(folder: Path, config: Row, file: Path | None) -> Row:
    if file and file.exists():
        return dict(json.loads(file.read_text(encoding="utf-8")))
    seen = in_child(lambda: observe(folder, config))
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(seen), encoding="utf-8")
    return seen


def _merged(row: Row, seen: Row) -> Row:
    """Several tiny models may show one class, each with other layers."""
    earlier = {key: seen[key] | row[key] for key in _BY_NAME if key in row and key in seen}
    return {x: y for x, y in row.items() if x != "plain_paths"} | seen | earlier


def _share_observations(rows: dict[str, Row]) -> None:
    """An architecture without a tiny model goes by another of the same class."""
    is_seen = [name for name, row in rows.items() if row.keys() & {"modules", "refusal"}]
    for name, row in rows.items():
        same = (x for x in is_seen if rows[x].get("class") == row.get("class"))
        if name not in is_seen and row["backend"] == "native" and (other := next(same, None)):
            rows[name] = {"like": other, "runner": row["runner"]}
