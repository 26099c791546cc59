"""Where rows come from: the bundled sets, a file, a folder or a Hub data set."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from qconvert.calibration.data import file_types, tables
from qconvert.calibration.data.columns import HINT, QUERIES, Columns, parse_columns
from qconvert.calibration.data.csv_records import csv_records
from qconvert.calibration.data.file_types import SUFFIXES, kind_of
from qconvert.calibration.data.folders import data_files
from qconvert.calibration.data.images import IMAGE_SUFFIXES, Picture
from qconvert.calibration.data.json_records import Records, json_records, opened
from qconvert.calibration.data.pairs import to_pairs
from qconvert.calibration.data.records import to_row
from qconvert.calibration.data.rows import BUNDLED, Origin, Row, image_row, transcription
from qconvert.calibration.data.sounds import (
    AUDIO_SUFFIXES,
    Sound,
)
from qconvert.checkpoint.location import is_hub_id
from qconvert.errors import QconvertError, failing_as

_BUNDLED = Path(__file__).parent.parent / "text"

_TEXT_CHARACTERS = 1 << 24  # read from a .txt file: millions of tokens

_SHORT_PROBES, _SHORT_TOKENS, _LONG_TOKENS = 6, 224, 1536


class _Chosen(NamedTuple):
    """How records are read: by `--columns`, and whether a query may have documents."""

    columns: Sequence[str] | None = None
    has_pairs: bool = False


def calibration_rows(
    data: str | Path | None, limit: int | None, columns: Columns = None, has_pairs: bool = False
) -> list[Row]:
    if data is not None:
        return read_rows(data, limit, columns, has_pairs)
    # One row of each kind in turn, so that any number of samples is varied.
    return _in_turn(*map(_bundled, sorted((_BUNDLED / "calibration").glob("*.jsonl"))))[:limit]


def evaluation_rows(
    data: str | Path | None, limit: int | None, columns: Columns = None, has_pairs: bool = False
) -> list[Row]:
    if data is not None:
        return read_rows(data, limit, columns, has_pairs)
    return _bundled(_BUNDLED / "probes.jsonl")[:limit]


def default_evaluation_rows() -> list[Row]:
    """A short probe of each kind, and a long one of all the other texts, for the KV cache."""
    rows = evaluation_rows(None, None)
    long = "\n\n".join(row.text for row in rows[_SHORT_PROBES:] if row.text)
    short = [replace(row, seq_len=_SHORT_TOKENS) for row in rows[:_SHORT_PROBES]]
    return [*short, Row(text=long, kind="long", seq_len=_LONG_TOKENS, origin=BUNDLED)]


def finished_exchanges() -> list[Row]:
    """Questions with a complete answer, after which a model should stop."""
    return _bundled(_BUNDLED / "endings.jsonl")


def generation_prompts() -> list[Row]:
    return _bundled(_BUNDLED / "prompts.jsonl")


def _bundled(path: Path) -> list[Row]:
    return [replace(row, origin=BUNDLED) for row in _file_rows(path, _Chosen())]


def read_for_any_model(data: str | Path, limit: int | None, columns: Columns) -> list[Row]:
    """Before the model is known, rows that only a pooling model takes are no fault."""
    try:
        return read_rows(data, limit, columns)
    except QconvertError:
        with suppress(QconvertError):
            return read_rows(data, limit, columns, has_pairs=True)
        raise


def read_rows(
    data: str | Path, limit: int | None, columns: Columns = None, has_pairs: bool = False
) -> list[Row]:
    """The first `limit` rows that are not empty. The rest is not read."""
    path, chosen = Path(data).expanduser(), _Chosen(parse_columns(columns), has_pairs)
    if path.is_dir():
        found: Iterable[Row] = _folder_rows(path, limit, chosen)
    elif path.exists():
        found = _file_rows(path, chosen, is_alone=True)
    elif is_hub_id(str(data)) and path.suffix.lower() not in SUFFIXES:
        found = _hub_rows(str(data), limit, chosen)
    else:
        raise QconvertError(f"{data} does not exist", "give a file, a folder or a Hub data set")
    if not (rows := list(islice(found, limit))):
        raise QconvertError(f"{data} holds no text, images or audio", HINT)
    # Some rows may lack a column. One that all lack is a slip.
    seen = {name for row in rows for name in row.origin.columns}
    if missing := [name for name in chosen.columns or () if name not in seen]:
        origin = rows[0].origin
        others = ", ".join((*origin.columns, *origin.unread)) or "plain text or an image"
        message = f"{origin} has no column {' or '.join(missing)}, only {others}"
        raise QconvertError(message, "correct --columns")
    return rows


def _hub_rows(name: str, limit: int | None, chosen: _Chosen) -> list[Row]:
    from qconvert.checkpoint.hub.download import reading_data_set

    with reading_data_set(name):
        return list(islice(_to_rows(tables.hub_records(name), name, None, chosen), limit))


def _in_turn(*kinds: list[Row]) -> list[Row]:
    return [row for row in chain.from_iterable(zip_longest(*kinds)) if row]


def _folder_rows(folder: Path, limit: int | None, chosen: _Chosen) -> list[Row]:
    files, left_out = data_files(folder)
    media = [file for file in files if kind_of(file) in file_types.MEDIA]
    transcripts = (_transcript_of(file) for file in media if kind_of(file) in AUDIO_SUFFIXES)
    no_rows = {*media, *transcripts}
    texts = (_file_rows(file, chosen) for file in files if file not in no_rows)
    rows = list(islice(chain.from_iterable(texts), limit))
    sources = [x.source for row in rows for x in row.images]
    sources += [x.source for row in rows for x in row.sounds]
    named = {source.resolve() for source in sources if isinstance(source, Path)}
    unnamed = islice((file for file in media if file.resolve() not in named), limit)
    bare = [row for file in unnamed for row in _file_rows(file, chosen)]
    # Where rows name images or audio, the others may belong to rows that were not read.
    rows = rows + bare if named else _in_turn(rows, bare)
    left_out = tuple(x for x in left_out if not (named and x.lower().endswith(file_types.MEDIA)))
    return [replace(row, origin=replace(row.origin, left_out=left_out)) for row in rows]


def _transcript_of(recording: Path) -> Path:
    return recording.with_suffix(".txt")


def _read_text(path: Path) -> str:
    with opened(path) as file:
        return file.read(_TEXT_CHARACTERS).strip()


def _file_rows(path: Path, chosen: _Chosen, is_alone: bool = False) -> Iterator[Row]:
    kind, origin = kind_of(path), Origin(str(path))
    if kind in file_types.JSON:
        yield from _to_rows(json_records(path), str(path), path.parent, chosen)
    elif kind in file_types.CSV:
        yield from _to_rows(
            csv_records(path, chosen.columns, QUERIES * chosen.has_pairs),
            str(path),
            path.parent,
            chosen,
        )
    elif kind in file_types.ARROW:
        yield from _to_rows(tables.arrow_records(path), str(path), path.parent, chosen)
    elif kind in IMAGE_SUFFIXES:
        yield replace(image_row(Picture(str(path), path)), origin=origin)
    elif kind in AUDIO_SUFFIXES:
        said = _read_text(beside) if (beside := _transcript_of(path)).is_file() else ""
        yield Row(
            messages=tuple(transcription(said)), sounds=(Sound(str(path), path),), origin=origin
        )
    elif kind in file_types.PLAIN:
        if text := _read_text(path):
            yield Row(text=text, continuous=is_alone, origin=origin)
    else:
        kinds = ", ".join((*file_types.RECORDS, *file_types.PLAIN, *file_types.MEDIA))
        message = f"{path} is not a kind of file that qconvert reads"
        raise QconvertError(message, f"unpack it, or save it as one of {kinds}")


def _to_rows(records: Records, file: str, folder: Path | None, chosen: _Chosen) -> Iterator[Row]:
    for place, record in records:
        origin = Origin(file, place)
        with failing_as(f"{origin} is nested too deeply", "correct that row", RecursionError):
            row = to_pairs(record, origin, chosen.columns) if chosen.has_pairs else None
            row = row or to_row(record, origin, folder, chosen.columns)
        if row:
            yield row
