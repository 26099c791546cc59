"""Records as `datasets` and pyarrow read them: CSV, Parquet, Arrow, and data sets of the Hub."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qconvert.calibration.data.csv_header import Header, find_header
from qconvert.calibration.data.file_types import unreadable
from qconvert.calibration.data.json_records import Records
from qconvert.errors import QconvertError, first_line

_ROWS_AT_ONCE = 64
_CSV_ROWS_AT_ONCE = 1024
_SPARE_CELLS = 4  # so that a row with too many is seen whole, and can be refused


def _tables(kind: str, path: Path, **options: Any) -> Iterator[Any]:
    """Streams one local file through the builder of its kind.

    `load_dataset` would report the use to a server, take the path for a pattern, and import torch.
    """
    from datasets.data_files import DataFilesDict, DataFilesList
    from datasets.download import StreamingDownloadManager
    from datasets.packaged_modules.arrow.arrow import Arrow
    from datasets.packaged_modules.csv.csv import Csv

    build = {"arrow": Arrow, "csv": Csv}[kind]
    files = DataFilesDict(train=DataFilesList([str(path.absolute())], [()]))
    with TemporaryDirectory() as scratch:  # for its lock file; streaming stores no rows
        builder = build(data_files=files, cache_dir=scratch, **options)
    with _unlogged():
        (split,) = builder._split_generators(StreamingDownloadManager())
        for _, table in builder._generate_tables(**split.gen_kwargs):
            yield table


@contextmanager
def _unlogged() -> Iterator[None]:
    """The builders log each error that they raise."""
    logger = logging.getLogger("datasets.packaged_modules")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _parquet_tables(path: Path) -> Iterator[Any]:
    """The builder lends Arrow's threads a Python file, and they abort a process that then ends."""
    from pyarrow import Table, parquet

    with parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            yield Table.from_batches([batch])


def arrow_records(path: Path) -> Records:
    kind = "parquet" if path.suffix.lower() == ".parquet" else "arrow"
    tables = _parquet_tables(path) if kind == "parquet" else _tables(kind, path)
    try:
        yield from _numbered(chain.from_iterable(map(_rows, tables)))
    except Exception as error:  # datasets raises a different type for each way of failing
        message = f"{path} is not a valid {kind.capitalize()} file: {first_line(error)}"
        raise QconvertError(message, "download or export it again") from error


def _rows(table: Any) -> Iterator[Any]:
    """Images stay encoded."""
    from datasets import Features

    features = Features.from_arrow_schema(table.schema)
    for batch in table.to_batches(_ROWS_AT_ONCE):
        yield from (_record(row, features) for row in batch.to_pylist())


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


def csv_records(path: Path, chosen: Sequence[str] | None) -> Records:
    header = find_header(path, chosen)
    names: list[str] = []
    for at, name in enumerate(header.names, 1):
        is_own = name.strip() and name not in names
        names.append(name if is_own else f"{name} (column {at})".strip())
    for line, cells in islice(_csv_rows(path, header), header.row + 1, None):
        own, extra = cells[: len(names)], cells[len(names) :]
        if "".join(extra).strip():
            raise QconvertError(
                f"{path}, line {line} has more cells than the header",
                f"put quotes around text that holds {header.separator!r}",
            )
        # Files that were joined repeat their header.
        is_header = len(own) > 1 and [own[0].removeprefix("\ufeff"), *own[1:]] == header.names
        if any(own) and not is_header:
            yield f"line {line}", dict(zip(names, own, strict=True))


def _csv_rows(path: Path, header: Header) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Every cell is a string, as it was written. Each row comes with its first line."""
    from datasets import Features, Value

    names = [str(at) for at in range(header.width + _SPARE_CELLS)]
    options = {
        **{"sep": header.separator, "header": None, "names": names, "encoding": "utf-8-sig"},
        **{"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True},
        "features": Features(dict.fromkeys(names, Value("string"))),
        "quoting": csv.QUOTE_MINIMAL if header.has_quoting else csv.QUOTE_NONE,
        "engine": "python",  # the other one drops stray quotes without a word
    }
    count, line = 0, 1
    # A fault loses its whole chunk. One row at a time, those before it are read, and it has a line.
    for size in (_CSV_ROWS_AT_ONCE, 1):
        tables = _tables("csv", path, chunksize=size, **options)
        try:
            for cells in islice(chain.from_iterable(map(_cells, tables)), count, None):
                yield line, cells
                count, line = count + 1, line + 1 + "".join(cells).count("\n")
            return
        except UnicodeError as error:
            raise unreadable(path, error) from error
        except Exception as error:
            if size == 1:
                line = header.faulty_line or line  # at the start, the reader looks ahead
                raise QconvertError(
                    f"{path}, line {line} is not valid CSV: {first_line(error)}",
                    "close each quoted cell, and double the quotes inside it",
                ) from error


def _cells(table: Any) -> Iterator[tuple[str, ...]]:
    """With line ends as in any text that is read."""
    from pyarrow.compute import replace_substring_regex

    columns = (replace_substring_regex(x.fill_null(""), "\r\n?", "\n") for x in table.columns)
    return zip(*(column.to_pylist() for column in columns), strict=True)


def hub_records(name: str) -> Records:
    import datasets

    repo, _, revision = name.partition("@")
    options = {"revision": revision or None, "streaming": True}
    try:
        try:
            subset, splits = "", datasets.load_dataset(repo, **options)
        except ValueError:  # it has several subsets and no default, as GSM8K does
            subset = datasets.get_dataset_config_names(repo, revision=revision or None)[0]
            splits = datasets.load_dataset(repo, subset, **options)
        split = training_split(splits)
        rows = (_record(row, {}) for row in splits[split])
        yield from _numbered(rows, f"{subset} {split} ".lstrip())
    except Exception as error:
        raise QconvertError(
            f"{name} is not a file here, and failed as a Hub data set: {first_line(error)}",
            "check the spelling and your access, or export the rows to a .jsonl file",
        ) from error


def training_split(splits: Iterable[str]) -> str:
    names = list(splits)
    return next((name for name in names if name.startswith("train")), names[0])
