"""CSV as spreadsheets save it: any common separator, and perhaps a title above the header."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from qconvert.calibration.rows import COLUMNS_HINT, count_known_columns
from qconvert.errors import QconvertError

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_ROWS_INSPECTED = 200
_CELL_CHARACTERS = 1 << 24


def read_table(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row by column name, with its place."""
    csv.field_size_limit(_CELL_CHARACTERS)
    separator, header_row = _find_header(path)
    rows = islice(_rows(path, separator), header_row, None)
    _, header = next(rows)
    for line, cells in rows:
        if _overflows(cells, header):
            raise QconvertError(
                f"{path}, line {line} has more cells than the header",
                f"put quotes around text that holds {separator!r}",
            )
        yield f"{path}, line {line}", dict(zip(header, cells, strict=False))


def _rows(path: Path, separator: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                yield reader.line_num, cells
        except csv.Error as error:
            raise QconvertError(
                f"{path}, line {reader.line_num} is not valid CSV: {error}",
                "close each quoted cell, and double the quotes inside it",
            ) from error


def _overflows(cells: list[str], header: list[str]) -> bool:
    return any(cell.strip() for cell in cells[len(header) :])


def _find_header(path: Path) -> tuple[str, int]:
    """The separator and the row that name most columns; of equals, one under which rows fit."""
    candidates = []
    for separator in _SEPARATORS:
        rows = [cells for _, cells in islice(_rows(path, separator, False), _ROWS_INSPECTED)]
        for number, header in enumerate(rows[:_ROWS_ABOVE_HEADER]):
            if known := count_known_columns(header):
                fits = not any(_overflows(cells, header) for cells in rows[number:])
                candidates.append(((known, -number, len(header), fits), separator, number))
    if not candidates:
        raise QconvertError(
            f"{path} has no header in its first {_ROWS_ABOVE_HEADER} rows", COLUMNS_HINT
        )
    _, separator, number = max(candidates, key=lambda candidate: candidate[0])
    return separator, number
