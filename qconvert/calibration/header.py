"""Where a CSV's table begins and what separates its cells, which `datasets` must be told."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from qconvert.calibration import columns
from qconvert.calibration.json_records import opened
from qconvert.errors import QconvertError

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_ROWS_INSPECTED = 200
_CHARACTERS_INSPECTED = 1 << 20
_CELL_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class Header:
    """`row` counts the rows above it. `width` is that of the widest row seen."""

    separator: str
    row: int
    names: list[str]
    width: int


def find_header(path: Path, chosen: Sequence[str] | None) -> Header:
    """The row that names most columns; of equals, the first under which the rows fit."""
    csv.field_size_limit(_CELL_CHARACTERS)
    with opened(path) as file:
        head = file.read(_CHARACTERS_INSPECTED)
    known = set(map(columns.plain_name, chosen)) if chosen else columns.KNOWN
    known |= {name.partition(".")[0] for name in known}
    named, tables = [], []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        rows = list(islice(reader, _ROWS_INSPECTED))
        for at, count in _named_rows(rows[:_ROWS_ABOVE_HEADER], known):
            fits = not any(_used(cells) > len(rows[at]) for cells in rows[at:])
            header = Header(separator, at, rows[at], max(map(len, rows)))
            named.append(((count, -at, len(rows[at]), fits), header))
        tables += [
            (_used(x), -at, x) for at, x in enumerate(rows[:_ROWS_ABOVE_HEADER]) if _is_names(x)
        ]
    if named:
        return max(named, key=lambda candidate: candidate[0])[1]
    wanted = f"the column {' or '.join(chosen)}" if chosen else "a known column"
    _, at, names = max(tables, default=(0, 0, []))
    found = f": line {1 - at} has {', '.join(names)[:300]}" if names else ""
    raise QconvertError(
        f"{path} has no header with {wanted} in its first {_ROWS_ABOVE_HEADER} rows{found}",
        "correct --columns" if chosen else columns.HINT,
    )


def _named_rows(
    rows: list[list[str]], known: set[str] | frozenset[str]
) -> Iterator[tuple[int, int]]:
    """Each row that could be the header, and its count of known names."""
    widths = set()
    for at, cells in enumerate(rows):
        names = [columns.plain_name(cell) for cell in cells if cell.strip()]
        count = sum(name in known or name.rpartition(".")[2] in known for name in names)
        # Under `id,type,body` the row `1,text,Hello` is data, though it spells a known name.
        if count and (_used(cells) not in widths or count == len(names)):
            yield at, count
            if len(names) > 1 and count == len(names):
                return
        if _is_names(cells):
            widths.add(_used(cells))


def _used(cells: Sequence[str]) -> int:
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_names(cells: Sequence[str]) -> bool:
    """As against a title, a date or a sentence."""
    names = [cell.strip() for cell in cells if cell.strip()]
    return bool(names) and all(
        name == "Unnamed: 0" or not (name[0].isdigit() or name.endswith(":") or name.count(" ") > 3)
        for name in names
    )
