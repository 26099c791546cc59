"""Rows that are to be scored: each as a prompt, and apart from it, its answer."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from qconvert.calibration.data import columns, file_types, tables
from qconvert.calibration.data.cells import at_path
from qconvert.calibration.data.columns import Columns, parse_columns, plain_name
from qconvert.calibration.data.csv_records import csv_records
from qconvert.calibration.data.folders import data_files
from qconvert.calibration.data.json_records import json_records
from qconvert.calibration.data.records import to_row
from qconvert.calibration.data.rows import Origin, Row
from qconvert.calibration.data.sources import evaluation_rows
from qconvert.calibration.data.values import as_json, holds, is_blank
from qconvert.checkpoint.location import is_hub_id
from qconvert.errors import QconvertError, failing_as
from qconvert.options import VerifyOptions

# Best first. A `response` is not among them: in a log, it is what some model said.
ANSWERS = (
    *("answer", "answers", "final_answer", "correct_answer", "expected_answer", "gold_answer"),
    *("reference_answer", "expected", "expected_output", "ground_truth", "ideal", "target"),
)
_GRADED_AGAINST = (*ANSWERS, *columns.REPLY, *columns.EXPECTED, "label", "labels", "gold", "truth")
# Stands for the answer while the other columns are given their roles, which depend on there being
# one: beside a question and its answer, `text` is a passage, and without an answer it is the reply.
_STAND_IN = "qconvert0answer"
_HINT = "give each row an `answer`, or pass --columns with the prompt's and, last, the answer's"


@dataclass(frozen=True)
class Question:
    """`answer` is as the file has it. `prompt` ends before the reply."""

    prompt: Row
    answer: Any
    answer_column: str

    @property
    def answered(self) -> Row:
        text = self.answer if isinstance(self.answer, str) else as_json(self.answer)
        reply = {"role": "assistant", "content": text}
        return replace(self.prompt, messages=(*self.prompt.messages, reply))


class _Record(NamedTuple):
    cells: Mapping[str, Any]
    origin: Origin
    folder: Path | None


def read_questions(data: str | Path, limit: int | None, named: Columns = None) -> list[Question]:
    """The first `limit` rows that are not empty. `named` is `--columns`."""
    chosen = parse_columns(named)
    with closing(_records(data, chosen)) as found:
        records = list(
            islice((x for x in found if not all(map(is_blank, x.cells.values()))), limit)
        )
    if not records:
        raise QconvertError(f"{data} holds no rows", _HINT)
    asking, answer = _split(chosen, records) if chosen else (None, None)
    questions = []
    for record in records:
        with failing_as(
            f"{record.origin} is nested too deeply", "correct that row", RecursionError
        ):
            questions.append(_question(record, asking, answer))
    return questions


def rows_to_measure(options: VerifyOptions, has_pairs: bool) -> list[Row]:
    """For KL. Rows that are scored are read in the same way for both."""
    data, count = options.data, options.num_samples
    if options.score and data is not None:
        return [x.answered for x in read_questions(data, count, options.columns)]
    return evaluation_rows(data, count, options.columns, has_pairs)


def _records(data: str | Path, chosen: Sequence[str] | None) -> Generator[_Record, None, None]:
    path = Path(data).expanduser()
    if path.exists():
        for file in data_files(path)[0] if path.is_dir() else [path]:
            kind = file_types.kind_of(file)
            if kind in file_types.JSON:
                yield from _placed(json_records(file), str(file), file.parent)
            elif kind in file_types.CSV:
                yield from _placed(csv_records(file, chosen, ANSWERS), str(file), file.parent)
            elif kind in file_types.ARROW:
                yield from _placed(tables.arrow_records(file), str(file), file.parent)
            elif not (path.is_dir() and kind in file_types.MEDIA):  # rows may name these
                hint = f"give a file of rows with an `answer`: {', '.join(file_types.RECORDS)}"
                raise QconvertError(f"{file} is not a kind of file that holds answers", hint)
    elif is_hub_id(str(data)) and path.suffix.lower() not in file_types.SUFFIXES:
        from qconvert.checkpoint.hub.download import reading_data_set

        with reading_data_set(str(data)):
            yield from _placed(
                tables.hub_records(str(data), tables.held_out_split), str(data), None
            )
    else:
        raise QconvertError(f"{data} does not exist", "give a file, a folder or a Hub data set")


def _placed(
    records: Iterator[tuple[str, object]], file: str, folder: Path | None
) -> Iterator[_Record]:
    for place, record in records:
        key = "messages" if isinstance(record, list) else "text"
        cells = record if isinstance(record, Mapping) else {key: record}
        yield _Record(cells, Origin(file, place), folder)


def _split(chosen: Sequence[str], records: Sequence[_Record]) -> tuple[list[str], str | None]:
    """The prompt's columns, and the answer's if it is among those that were named."""
    for name in chosen:
        if not any(at_path(x.cells, name) for x in records):
            message = f"{records[0].origin} has no column {name}, only {_keys(records[0])}"
            raise QconvertError(message, "correct --columns")
    last = chosen[-1]
    answer = next((x for x in chosen if not set(_steps(x)).isdisjoint(ANSWERS)), None)
    if answer is None and len(chosen) > 1:
        is_reply = _steps(last)[-1] in _GRADED_AGAINST or columns.is_like_a_reply(plain_name(last))
        has_own = any(_answer_key(x.cells) or _is_chat(x, last) for x in records)
        answer = last if is_reply or not has_own else None
    return [x for x in chosen if x != answer], answer


def _steps(path: str) -> list[str]:
    return [plain_name(x) for x in path.split(".")]


def _is_chat(record: _Record, column: str) -> bool:
    return _steps(column)[-1] in columns.CONVERSATION and bool(at_path(record.cells, column))


def _answer_key(cells: Mapping[str, Any]) -> str | None:
    keys = [key for key in cells if plain_name(key) in ANSWERS]
    return min(keys, key=lambda key: ANSWERS.index(plain_name(key)), default=None)


def _question(record: _Record, asking: Sequence[str] | None, column: str | None) -> Question:
    cells, origin = record.cells, record.origin
    if (column := column or _answer_key(cells)) is None:
        return _from_a_chat(record, asking)
    key, answer = at_path(cells, column) or (column, None)
    if is_blank(answer) and not isinstance(answer, list | dict):  # in JSON, [] is an answer
        raise QconvertError(f"{origin} has no answer: its `{column}` is empty", _HINT)
    if asking is None:
        shown = {k: x for k, x in cells.items() if not _gives_away(k, cells, answer)}
    else:
        shown = _chosen(cells, asking)
    chosen = None if asking is None else [*shown, "answer"]
    row = to_row({**shown, "answer": _STAND_IN}, origin, record.folder, chosen)
    prompt = _before_the_reply(row, origin)
    if asking is None:
        replies = (*columns.REPLY, *columns.EXPECTED)
        asking = [x for x in prompt.origin.columns if plain_name(x) not in replies]
    used = {key, *asking, *(found[0] for x in asking if (found := at_path(cells, x)))}
    unread = tuple(str(x) for x in cells if x not in used and not is_blank(cells[x]))
    origin = replace(origin, columns=tuple(asking), unread=unread)
    return Question(replace(prompt, origin=origin), answer, column)


def _gives_away(key: str, cells: Mapping[str, Any], answer: object) -> bool:
    """Alpaca's `text` is the question and the answer, laid out for training."""
    if plain_name(key) in ANSWERS:
        return True
    asked = [x for k, x in cells.items() if plain_name(k) in (*columns.PROMPT, *columns.REQUEST)]
    is_laid_out = any(isinstance(x, str) and x.strip() and holds(cells[key], x) for x in asked)
    has_chat = any(plain_name(k) in columns.CONVERSATION for k in cells)
    is_text = plain_name(key) in columns.TEXT
    return is_text and (is_laid_out or has_chat) and holds(cells[key], str(answer))


def _chosen(cells: Mapping[str, Any], asking: Sequence[str]) -> dict[str, Any]:
    """Under names that put all of them in the prompt: a `response` may be what is asked about."""
    shown: dict[str, Any] = {}
    for number, path in enumerate(asking):
        if found := at_path(cells, path):
            name = _steps(path)[-1]
            is_own = name not in (*columns.REPLY, *columns.EXPECTED, *shown)
            shown[name if is_own else f"part_{number}"] = found[1]
    return shown


def _from_a_chat(record: _Record, asking: Sequence[str] | None) -> Question:
    """Its last message is the answer, if that is the assistant's."""
    if any(_is_chat(record, name) for name in asking or record.cells):
        own = {k: x for k, x in record.cells.items() if plain_name(k) not in _GRADED_AGAINST}
        row = to_row(own, record.origin, record.folder, asking)
        last = row.messages[-1] if row and row.messages else {}
        if last.get("role") == "assistant" and last["content"].strip():
            return Question(_before_the_reply(row, record.origin), last["content"], "")
    raise QconvertError(f"{record.origin} has no answer, only {_keys(record)}", _HINT)


def _before_the_reply(row: Row | None, origin: Origin) -> Row:
    turns = list(row.messages) if row else []
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if row is None or not any(turn["role"] == "user" for turn in turns):
        hint = "give it a `prompt` or `messages`, or pass --columns with the prompt's"
        raise QconvertError(f"{origin} has an answer, but no question", hint)
    if row.sounds:
        raise QconvertError(f"{origin} has audio, which --score does not take", "drop --score")
    return replace(row, messages=tuple(turns))


def _keys(record: _Record) -> str:
    return ", ".join(map(str, record.cells))[:300]
