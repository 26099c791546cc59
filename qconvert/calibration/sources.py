"""Where rows come from: the bundled sets, a file, a folder or a Hub data set."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path

from qconvert.calibration.columns import Columns, parse_columns
from qconvert.calibration.pictures import IMAGE_SUFFIXES, Picture
from qconvert.calibration.rows import COLUMNS_HINT, Row, count_known_columns, image_row, to_row
from qconvert.calibration.tables import read_table
from qconvert.checkpoint.location import is_hub_id, list_files
from qconvert.errors import QconvertError, first_line

_BUNDLED = Path(__file__).parent / "text"

# The most that is read in one piece: a .json file, or one line of a .jsonl file.
MAX_JSON_CHARACTERS = 1 << 28
_TEXT_CHARACTERS = 1 << 24  # read from a .txt file: millions of tokens

_SHORT_PROBES, _SHORT_TOKENS, _LONG_TOKENS = 6, 224, 1536

_Records = Iterator[tuple[str, object]]


def calibration_rows(data: str | Path | None, limit: int, columns: Columns = None) -> list[Row]:
    if data is not None:
        return read_rows(data, limit, columns)
    # One row of each kind in turn, so that any number of samples is varied.
    kinds = [read_rows(path, limit) for path in sorted((_BUNDLED / "calibration").glob("*.jsonl"))]
    return _in_turn(*kinds)[:limit]


def evaluation_rows(
    data: str | Path | None, limit: int | None, columns: Columns = None
) -> list[Row]:
    return read_rows(_BUNDLED / "probes.jsonl" if data is None else data, limit, columns)


def default_evaluation_rows() -> list[Row]:
    """A short probe of each kind, and a long one of all the other texts, for the KV cache."""
    rows = evaluation_rows(None, None)
    long = "\n\n".join(row.text for row in rows[_SHORT_PROBES:] if row.text)
    short = [replace(row, seq_len=_SHORT_TOKENS) for row in rows[:_SHORT_PROBES]]
    return [*short, Row(text=long, kind="long", seq_len=_LONG_TOKENS)]


def finished_exchanges() -> list[Row]:
    """Questions with a complete answer, after which a model should stop."""
    return read_rows(_BUNDLED / "endings.jsonl", None)


def generation_prompts() -> list[Row]:
    return read_rows(_BUNDLED / "prompts.jsonl", None)


def read_rows(data: str | Path, limit: int | None, columns: Columns = None) -> list[Row]:
    """The first `limit` rows that are not empty. The rest is not read."""
    path, names = Path(data).expanduser(), parse_columns(columns)
    if path.is_dir():
        found: Iterable[Row] = _folder_rows(path, limit, names)
    elif path.exists():
        found = _file_rows(path, True, names)
    elif is_hub_id(str(data)) and path.suffix.lower() not in SUFFIXES:
        found = _to_rows(_hub_records(str(data)), None, names)
    else:
        raise QconvertError(f"{data} does not exist", "give a file, a folder or a Hub data set")
    if rows := list(islice(found, limit)):
        return rows
    raise QconvertError(f"{data} holds no text or images", COLUMNS_HINT)


def _in_turn(*kinds: list[Row]) -> list[Row]:
    return [row for row in chain.from_iterable(zip_longest(*kinds)) if row]


def _folder_rows(folder: Path, limit: int | None, names: list[str] | None) -> list[Row]:
    files = [folder / file for file in list_files(folder) if not Path(file).name.startswith(".")]
    files = [file for file in files if file.suffix.lower() in SUFFIXES]
    # Beside data files, a README describes the data and is no part of it.
    files = [file for file in files if file.stem.lower() != "readme"] or files
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    texts = (
        _file_rows(file, False, names)
        for file in files
        if file.suffix.lower() not in IMAGE_SUFFIXES
    )
    rows = list(islice(chain.from_iterable(texts), limit))
    sources = [picture.source for row in rows for picture in row.images]
    named = {source.resolve() for source in sources if isinstance(source, Path)}
    unnamed = islice((file for file in images if file.resolve() not in named), limit)
    bare = [row for file in unnamed for row in _file_rows(file, False, names)]
    # Where rows name images, the others may belong to rows that were not read.
    return rows + bare if named else _in_turn(rows, bare)


def _to_rows(records: _Records, folder: Path | None, names: list[str] | None) -> Iterator[Row]:
    if names:
        records = ((where, _chosen(record, names, where)) for where, record in records)
    return (row for where, record in records if (row := to_row(record, where, folder)))


def _chosen(record: object, names: list[str], where: str) -> str:
    cells = record if isinstance(record, dict) else {}
    if not cells.keys() >= set(names):
        raise QconvertError(f"{where} has only the columns {', '.join(cells)}", "correct --columns")
    return "\n\n".join(str(cells[name]) for name in names if cells[name] is not None)


def _file_rows(path: Path, alone: bool, names: list[str] | None) -> Iterator[Row]:
    suffix = path.suffix.lower()
    try:
        if suffix in _READERS:
            yield from _to_rows(_READERS[suffix](path), path.parent, names)
        elif suffix in IMAGE_SUFFIXES:
            yield image_row(Picture(str(path), path))
        elif suffix in _PLAIN:
            with path.open(encoding="utf-8-sig") as file:
                if text := file.read(_TEXT_CHARACTERS).strip():
                    yield Row(text=text, continuous=alone)
        else:
            kinds = ", ".join(SUFFIXES)
            raise QconvertError(f"{path} is not a kind of file that qconvert reads", f"use {kinds}")
    except UnicodeDecodeError as error:
        raise QconvertError(f"{path} is not UTF-8 text", "save it again as UTF-8") from error


def _parse_json(text: str, where: str) -> object:
    if len(text) >= MAX_JSON_CHARACTERS:
        raise QconvertError(
            f"{where} is longer than {MAX_JSON_CHARACTERS} characters",
            "use a .jsonl file, with one row on each line",
        )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise QconvertError(
            f"{where} is not valid JSON: {first_line(error)}",
            "a .jsonl file holds one row on each line, and a .json file one list of rows",
        ) from error


def _jsonl_records(path: Path) -> _Records:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_CHARACTERS), ""), 1):
            if line.strip():
                yield f"{path}, line {number}", _parse_json(line, f"{path}, line {number}")


def _json_records(path: Path) -> _Records:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_JSON_CHARACTERS)
    try:
        content = _parse_json(text, str(path))
    except QconvertError as error:
        if getattr(error.__cause__, "msg", None) != "Extra data":
            raise
        yield from _jsonl_records(path)  # datasets' to_json writes lines under this suffix
        return
    if isinstance(content, dict) and not count_known_columns(content):
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 else content  # as in {"data": [...]}
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, row {number}", record


def _parquet_records(path: Path) -> _Records:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64)
        for number, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
            yield f"{path}, row {number}", record
    except pyarrow.ArrowException as error:
        message = f"{path} is not a valid Parquet file: {first_line(error)}"
        raise QconvertError(message, "download or export it again") from error


def _hub_records(name: str) -> _Records:
    import datasets

    repo, _, revision = name.partition("@")
    try:
        splits = datasets.load_dataset(repo, revision=revision or None, streaming=True)
        split = next((split for split in splits if split.startswith("train")), next(iter(splits)))
        for number, record in enumerate(splits[split], 1):
            yield f"{name}, {split} row {number}", record
    except Exception as error:  # datasets raises a different type for each way of failing
        raise QconvertError(
            f"{name} is not a file here, and failed as a Hub data set: {first_line(error)}",
            "check the spelling and your access, or export the rows to a .jsonl file",
        ) from error


_PLAIN = (".txt", ".md")
_READERS: dict[str, Callable[[Path], _Records]] = {
    ".jsonl": _jsonl_records,
    ".ndjson": _jsonl_records,
    ".json": _json_records,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": _parquet_records,
}
SUFFIXES = (*_READERS, *_PLAIN, *IMAGE_SUFFIXES)
