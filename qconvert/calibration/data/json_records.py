"""Records from JSON and JSON Lines, and plain text.

These do not go through `datasets`, whose JSON reader changes what it reads: the string "42" comes
back as a number, "2024-01-02" as a date, and 0.1234567890123 with other digits.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from qconvert.calibration.data import columns
from qconvert.calibration.data.file_types import compression_of
from qconvert.errors import QconvertError, first_line

# The most that is read in one piece: a JSON document, or one line of JSON Lines.
MAX_JSON_CHARACTERS = 1 << 28

Records = Iterator[tuple[str, object]]  # each with its place in the file

_ROLES = ("system", "developer", "user", "human", "assistant", "gpt", "tool")
_NOT_SPACE = re.compile(r"\S")


@contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    from fsspec.implementations.local import LocalFileSystem

    try:
        if compression_of(path) == "zip":
            _check_one_file(path)
        how = {"compression": compression_of(path), "encoding": "utf-8-sig"}
        with LocalFileSystem().open(str(path.absolute()), "r", **how) as file:
            yield file
    except QconvertError:
        raise
    except UnicodeError as error:
        raise QconvertError(f"{path} is not UTF-8 text", "save it again as UTF-8") from error
    except Exception as error:  # each kind of compression has its own errors
        hint = "check that it is whole and yours to read, and that its suffix says what it is"
        raise QconvertError(f"{path} cannot be read: {first_line(error)}", hint) from error


def _check_one_file(path: Path) -> None:
    """Of several, the libraries would read the first or all, whatever their splits."""
    with ZipFile(path) as archive:
        names = [x for x in archive.namelist() if not x.startswith("__MACOSX/")]
    if len(names) != 1:
        raise QconvertError(
            f"{path} holds {len(names)} entries: {', '.join(names[:5])}",
            "unpack it, and give the folder or one file",
        )


def json_records(path: Path) -> Records:
    """Either suffix may hold either layout: `datasets` and pandas write lines into `.json`."""
    with opened(path) as file:
        values = _values(file, path)
        first = list(islice(values, 1))
        rows = _rows_of(first[0][1]) if first else None
        # An object is a whole table only if no other follows it.
        if rows is not None:
            first += islice(values, 1)
        if rows is not None and len(first) == 1:
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
            return
        for line, value in chain(first, values):
            rows = _rows_of(value) if isinstance(value, list) else None
            yield from ((f"line {line}", row) for row in ([value] if rows is None else rows))


def _values(file: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_CHARACTERS), ""), 1):
        _check_length(line, f"{path}, line {number}")
        line = line.removeprefix("\ufeff")  # of a file that was appended to another
        if not line.strip():
            continue
        if is_first and not _is_whole(line):
            line += file.read(MAX_JSON_CHARACTERS - len(line))
            _check_length(line, f"{path}, whose line {number} is not valid JSON by itself,")
        is_first = False
        yield from _parsed(line, number, path)


def _is_whole(line: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(line.lstrip())
    except (ValueError, RecursionError):
        return False
    return True


def _parsed(text: str, line: int, path: Path) -> Iterator[tuple[int, Any]]:
    """The values that follow each other in `text`, as jq prints them, and the line of each."""
    decoder, start, end = json.JSONDecoder(), 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            stop = min(getattr(error, "pos", start), len(text.rstrip()))
            line += text.count("\n", start, stop)
            raise QconvertError(
                f"{path}, line {line} is not valid JSON: {getattr(error, 'msg', error)}",
                "a .jsonl file holds one row on each line, and a .json file one list of rows",
            ) from error
        yield line, value


def _check_length(text: str, what: str) -> None:
    if len(text) >= MAX_JSON_CHARACTERS:
        raise QconvertError(
            f"{what} is longer than {MAX_JSON_CHARACTERS} characters",
            "use a .jsonl file, with one row on each line",
        )


def _rows_of(value: Any) -> list[Any] | None:
    """The rows of a whole table, in the layouts of pandas and `datasets`. None for one row."""
    if isinstance(value, list):
        return None if value and all(map(_is_message, value)) else value
    if not isinstance(value, Mapping) or not value:
        return None
    names, cells = value.get("columns"), list(value.values())
    if isinstance(names, list) and isinstance(data := value.get("data"), list):
        return [dict(zip(names, x, strict=False)) if isinstance(x, list) else x for x in data]
    known = columns.HEADINGS.intersection(map(columns.plain_name, value))
    if all(isinstance(x, Mapping) and x for x in cells) and _is_indexed(cells, bool(known)):
        return [{name: value[name].get(at) for name in value} for at in cells[0]]
    if known <= {"description"}:  # which may be the table's own
        if isinstance(value.get("train"), list):
            return _rows_of(value["train"])
        if len(lists := [x for x in cells if isinstance(x, list)]) == 1:
            return _rows_of(lists[0])  # as in {"data": [...]}
        is_by_id = len(cells) > 1 and all(isinstance(x, Mapping) for x in cells)
        if is_by_id and all(x.keys() == cells[0].keys() for x in cells):
            return cells
    if not known:
        return None
    is_by_column = all(isinstance(x, list) and len(x) == len(cells[0]) > 1 for x in cells)
    if is_by_column and not any(isinstance(x[0], Mapping) for x in cells):
        return [dict(zip(value, x, strict=True)) for x in zip(*cells, strict=True)]
    if len(cells) == 1 and isinstance(cells[0], list) and cells[0] and _is_row(cells[0][0]):
        return cells[0]  # as in {"conversations": [{"messages": ...}, ...]}
    return None


def _is_indexed(cells: list[Any], has_known_name: bool) -> bool:
    """pandas saves each column as an object, whose keys are the rows' numbers or labels."""
    if all(key.isdigit() for x in cells for key in x):
        return True
    labels = cells[0].keys()
    is_alike = len(cells) > 1 and len(labels) > 1 and all(x.keys() == labels for x in cells)
    return has_known_name and is_alike and columns.HEADINGS.isdisjoint(labels)


def _is_message(item: object) -> bool:
    """As against a row whose `role` is someone's job."""
    return isinstance(item, Mapping) and item.get("role", item.get("from")) in _ROLES


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and not item.keys().isdisjoint(columns.CONVERSATION)
