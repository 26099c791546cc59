"""Records from Parquet and Arrow files, and data sets of the Hub."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from qconvert.calibration.data.json_records import Records
from qconvert.errors import failing_as

_ROWS_AT_ONCE = 64


def arrow_records(path: Path) -> Records:
    kind = "Parquet" if path.suffix.lower() == ".parquet" else "Arrow"
    batches = _parquet_batches(path) if kind == "Parquet" else _arrow_batches(path)
    # pyarrow and datasets raise a type for each way of failing.
    with failing_as(f"{path} is not a valid {kind} file", "download or export it again", Exception):
        yield from _numbered(chain.from_iterable(map(_rows, batches)))


def _parquet_batches(path: Path) -> Iterator[Any]:
    """Without Arrow's threads, which may abort a process that ends while they read."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)


def _arrow_batches(path: Path) -> Iterator[Any]:
    """`datasets` saves a stream. A Feather file has an index instead."""
    from pyarrow import ArrowInvalid, ipc

    with path.open("rb") as file:
        try:
            batches = ipc.open_stream(file)
        except (OSError, ArrowInvalid):
            indexed = ipc.open_file(file)
            batches = map(indexed.get_batch, range(indexed.num_record_batches))
        for batch in batches:
            batch.validate(full=True)  # a damaged offset would crash the process
            yield from (
                batch[at : at + _ROWS_AT_ONCE] for at in range(0, len(batch), _ROWS_AT_ONCE)
            )


def _rows(batch: Any) -> Iterator[Any]:
    """Images and audio stay encoded."""
    from datasets import Features

    features = Features.from_arrow_schema(batch.schema)
    return (_record(row, features) for row in batch.to_pylist())


def _record(row: Mapping[str, Any], features: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _as_written(value, features.get(key)) for key, value in row.items()}


def _as_written(value: Any, feature: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if type(feature).__name__ == "Json":
        return json.loads(value) if isinstance(value, str) else value
    if isinstance(value, list):
        return [_as_written(x, getattr(feature, "feature", None)) for x in value]
    if not isinstance(value, Mapping):
        return value
    inner = feature if isinstance(feature, Mapping) else {}
    return {key: _as_written(x, inner.get(key)) for key, x in value.items() if x is not None}


def _numbered(rows: Iterable[Any], prefix: str = "") -> Records:
    return ((f"{prefix}row {number}", row) for number, row in enumerate(rows, 1))


def training_split(splits: Iterable[str]) -> str:
    names = list(splits)
    return next((name for name in names if name.startswith("train")), names[0])


def held_out_split(splits: Iterable[str]) -> str:
    names = list(splits)
    held_out = (x for start in ("test", "val", "dev") for x in names if x.startswith(start))
    return next(held_out, names[0])


def hub_records(name: str, choose: Callable[[Iterable[str]], str] = training_split) -> Records:
    import datasets

    repo, _, revision = name.partition("@")
    options = {"revision": revision or None, "streaming": True}
    message = f"{name} is not a file here, and failed as a Hub data set"
    hint = "check the spelling and your access, or export the rows to a .jsonl file"
    with failing_as(message, hint, Exception):
        try:
            subset, splits = "", datasets.load_dataset(repo, **options)
        except ValueError:  # it has several subsets and no default, as GSM8K does
            subset = datasets.get_dataset_config_names(repo, revision=revision or None)[0]
            splits = datasets.load_dataset(repo, subset, **options)
        split = choose(splits)
        yield from _numbered(_streamed(splits[split]), f"{subset} {split} ".lstrip())


def _streamed(data: Any) -> Iterator[dict[str, Any]]:
    """`datasets` would decode audio, for which it needs FFmpeg. Its Arrow tables hold the files."""
    from datasets.utils.file_utils import xopen

    features = getattr(data, "features", None) or {}
    if not (audio := [key for key, x in features.items() if type(x).__name__ == "Audio"]):
        yield from (_record(row, {}) for row in data)
        return
    for row in chain.from_iterable(map(_rows, data.with_format("arrow").iter(1))):
        for cell in filter(None, map(row.get, audio)):
            if "bytes" not in cell and cell.get("path", "").startswith("hf://"):
                with xopen(cell["path"], "rb") as file:  # a folder of files in the repository
                    cell["bytes"] = file.read()
        yield row
