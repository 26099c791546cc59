"""A record that holds a query and its documents, as pooling models' data does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qconvert.calibration.data import columns
from qconvert.calibration.data.cells import Cells, at_path
from qconvert.calibration.data.columns import DOCUMENTS, QUERIES
from qconvert.calibration.data.rows import Origin, Row
from qconvert.calibration.data.values import PHRASE, has_words, is_blank, unpacked

_TEXT_KEYS = ("text", "passage_text", "content")


def to_pairs(record: object, origin: Origin, chosen: Sequence[str] | None) -> Row | None:
    """None for any other record, and for one with text that this would leave out.

    The first of `--columns` is the query, whatever its name.
    """
    if isinstance(record, list) and len(record) == 2 and all(isinstance(x, str) for x in record):
        record = dict(zip(("query", "document"), record, strict=True))
    if not isinstance(record, Mapping):
        return None
    cells = Cells(record)
    kind = str(cells.take_first(columns.KIND) or "")[:40]
    if chosen:
        found = {path: cell[1] for path in chosen if (cell := at_path(record, path))}
        is_pair = chosen[0] in found
        unread = tuple(str(x) for x in record if x not in found)
    else:
        query = (cells.present(QUERIES) or cells.present(["text"]))[:1]
        documents_in = [x for x in cells.values if {x, x.rstrip("_0123456789")} & {*DOCUMENTS}]
        names = dict.fromkeys([*query, *documents_in])
        found = {cells.path[name]: cells.take(name) for name in names}
        rest = cells.present(cells.values)
        is_lost = any(
            has_words(cells.values[x], PHRASE) and not columns.is_metadata(x) for x in rest
        )
        is_pair, unread = bool(query) and not is_lost, cells.paths(rest)
    first, *others = [_texts(value) for value in found.values()] or [None]
    documents = tuple(text for texts in others for text in texts or ())
    if not (is_pair and first and len(first) == 1 and documents) or None in others:
        return None
    origin = replace(origin, columns=tuple(found), unread=unread)
    return Row(text=first[0], documents=documents, kind=kind, origin=origin)


def _texts(value: Any) -> list[str] | None:
    """None if it holds anything but texts."""
    if is_blank(value):
        return []
    inner = unpacked(value)
    if isinstance(inner, Mapping) and (key := next((x for x in _TEXT_KEYS if x in inner), None)):
        return None if "role" in inner else _texts(inner[key])
    if isinstance(inner, list) and None not in (parts := [_texts(x) for x in inner]):
        return [text for part in parts for text in part or ()]
    return [value] if isinstance(value, str) else None
