"""Records from CSV, whose header and separator have to be found first."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from qconvert.calibration.data import columns
from qconvert.calibration.data.json_records import Records, opened
from qconvert.calibration.data.values import SENTENCE, has_words
from qconvert.errors import QconvertError, first_line

_SEPARATORS = ",;\t|"
_LABELS = ("label", "labels", "class", "sentiment", "lang", "language", "split", "index")
_ROWS_ABOVE_HEADER = 20
_ROWS_INSPECTED = 200
_CHARACTERS_INSPECTED = 1 << 20
_CELL_CHARACTERS = 1 << 24


def csv_records(path: Path, chosen: Sequence[str] | None, also: Sequence[str] = ()) -> Records:
    """`also` are further names by which a header is known."""
    csv.field_size_limit(_CELL_CHARACTERS)
    with opened(path) as file:
        head = file.read(_CHARACTERS_INSPECTED)
    separator, above, header = _find_header(path, head, chosen, also)
    has_quoting = not _is_plain_tsv(head, separator, header, above)
    names: list[str] = []
    for at, name in enumerate(header, 1):
        is_own = name.strip() and name not in names
        names.append(name if is_own else f"{name} (column {at})".strip())
    for line, cells in islice(_rows(path, separator, has_quoting), above + 1, None):
        cells += [""] * (len(names) - len(cells))  # a row may end early
        own, extra = cells[: len(names)], cells[len(names) :]
        if "".join(extra).strip():
            raise QconvertError(
                f"{path}, line {line} has more cells than the header",
                f"put quotes around text that holds {separator!r}",
            )
        # Files that were joined repeat their header.
        is_header = len(own) > 1 and [own[0].removeprefix("\ufeff"), *own[1:]] == header
        if any(own) and not is_header:
            yield f"line {line}", dict(zip(names, own, strict=True))


def _rows(path: Path, separator: str, has_quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line."""
    with opened(path) as file:
        reader, line = _reader(file, separator, True, has_quoting), 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise QconvertError(
                f"{path}, line {line} is not valid CSV: {first_line(error)}",
                "close each quoted cell, and double the quotes inside it",
            ) from error


def _find_header(
    path: Path, head: str, chosen: Sequence[str] | None, also: Sequence[str]
) -> tuple[str, int, list[str]]:
    """The separator, how many rows are above the header, and its names.

    It is the row that names most columns; of equals, the first under which the rows fit.
    """
    known = set(map(columns.plain_name, chosen) if chosen else {*columns.HEADINGS, *also})
    known |= {name.partition(".")[0] for name in known}
    split = {x: list(islice(_reader(io.StringIO(head), x), _ROWS_INSPECTED)) for x in _SEPARATORS}
    tables = [
        (_used(cells), -at, cells)
        for rows in split.values()
        for at, cells in enumerate(rows[:_ROWS_ABOVE_HEADER])
        if _is_names(cells) and _used(cells) >= max(map(_used, rows[at:]))
    ]
    named = []
    for separator, rows in split.items():
        for at, count in _named_rows(rows, known):
            # Under another separator, a line of a cell that says `code` looks like a row.
            quotes = sum(cell.count('"') for cells in rows[:at] for cell in cells)
            if quotes % 2 == 0 or len(rows[at]) > 1:
                fits = not any(_used(cells) > len(rows[at]) for cells in rows[at:])
                named.append(((count, -at, len(rows[at]), fits), separator, at))
    if named:
        _, separator, at = max(named, key=lambda candidate: candidate[0])
        return separator, at, split[separator][at]
    wanted = f"the column {' or '.join(chosen)}" if chosen else "a known column"
    _, first, names = max(tables, default=(0, 0, []))
    found = f": line {1 - first} has {', '.join(names)[:300]}" if names else ""
    raise QconvertError(
        f"{path} has no header with {wanted} in its first {_ROWS_ABOVE_HEADER} rows{found}",
        "correct --columns" if chosen else columns.HINT,
    )


def _reader(
    lines: Iterable[str], separator: str, strict: bool = False, has_quoting: bool = True
) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )


def _is_plain_tsv(head: str, separator: str, names: list[str], at: int) -> bool:
    """Tab-separated values, as their standard has them, know no quoting: one line is one row."""
    reader = _reader(io.StringIO(head), separator, strict=True)
    try:
        list(islice(reader, _ROWS_INSPECTED))
    except csv.Error:
        is_cut = len(head) == _CHARACTERS_INSPECTED and reader.line_num >= head.count("\n")
        tabs = {line.count("\t") for line in head.split("\n")[at:-1][:_ROWS_INSPECTED] if line}
        return not is_cut and separator == "\t" and tabs == {len(names) - 1} != {0}
    return False


def _named_rows(rows: list[list[str]], known: set[str]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each row that could be the header, and its counts of sure names and of all known ones."""
    for at, cells in enumerate(rows[:_ROWS_ABOVE_HEADER]):
        names = {n: columns.plain_name(cell) for n, cell in enumerate(cells) if cell.strip()}
        found = [n for n, x in names.items() if x in known or x.rpartition(".")[2] in known]
        if not found or cells[0].strip().isdigit():  # a row's number
            continue
        others = (x for n, x in names.items() if n not in found)
        is_plainly = all(columns.is_metadata(x) or x in _LABELS for x in others)
        # Under `ref,type,body` the row `a,text,Hi` is data: no sentence stands below its `text`.
        above = (x for x in rows[:at] if len(x) == len(cells) and _used(x) >= _used(cells))
        below = [x[n] for x in rows[at + 1 :] for n in found if n < len(x)]
        heads_text = _is_names(cells) and has_words(below, SENTENCE)
        if is_plainly or heads_text or not any(map(_is_names, above)):
            yield at, (sum(names[n] not in columns.LAST_RESORT for n in found), len(found))
            if is_plainly and len(names) > 1:
                return


def _used(cells: Sequence[str]) -> int:
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_names(cells: Sequence[str]) -> bool:
    """As against a title, a date or a sentence."""
    names = [cell.strip() for cell in cells if cell.strip()]
    return (
        bool(names)
        and "".join(names).isprintable()
        and all(
            name == "Unnamed: 0"
            or not (name[0].isdigit() or name.endswith(":") or name.count(" ") > 3)
            for name in names
        )
    )
