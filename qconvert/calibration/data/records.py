"""A record of a data file as a row: read whole, or refused by its line and its keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qconvert.calibration.data import columns
from qconvert.calibration.data.cells import Cells, at_path
from qconvert.calibration.data.content_parts import place_media, to_text
from qconvert.calibration.data.conversation import repeats, turns_by_choice, turns_by_name
from qconvert.calibration.data.images import IMAGE_SUFFIXES, Picture, to_picture
from qconvert.calibration.data.messages import REASONING_KEYS, Turn, to_tools
from qconvert.calibration.data.rows import Origin, Row, transcription
from qconvert.calibration.data.sounds import (
    Sound,
    is_sound,
    language_code,
    to_sound,
)
from qconvert.calibration.data.values import (
    PHRASE,
    SENTENCE,
    has_words,
    holds,
    is_blank,
    strings_in,
    unpacked,
)
from qconvert.errors import QconvertError, failing_as

_DWARFS = 4  # times as long
_KIND_CHARACTERS = 40
_KEYS_CHARACTERS = 300


def to_row(
    record: object, origin: Origin, folder: Path | None, chosen: Sequence[str] | None
) -> Row | None:
    """None for an empty row. Its images and audio are under `folder`. `chosen` is `--columns`."""
    if record is None or isinstance(record, str):
        record = {"text": record}
    elif isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise QconvertError(f"{origin} is neither an object nor a string", columns.HINT)
    cells = Cells(record)
    kind = str(cells.take_first(columns.KIND) or "")[:_KIND_CHARACTERS]
    if chosen:
        row = _by_choice(record, cells, chosen, origin, folder)
    else:
        row = _by_names(cells, origin, folder)
    return row and replace(row, kind=kind)


def _by_names(cells: Cells, origin: Origin, folder: Path | None) -> Row | None:
    where = str(origin)
    images = cells.take_first(columns.IMAGES)
    # The column of datasets' image folders. In other data it names any kind of file.
    if images is None and str(cells.values.get("file_name")).lower().endswith(IMAGE_SUFFIXES):
        images = cells.take("file_name")
    named = [
        x for x in cells.present((*columns.AUDIO, *columns.FILES)) if _is_audio(x, cells.values[x])
    ]
    sounds = _sounds(cells.take(named[0]), cells, folder, where) if named else []
    asking = *columns.CONVERSATION, *columns.PROMPT, *columns.REQUEST
    is_transcription = bool(sounds) and not cells.present(asking)
    if is_transcription:
        turns = transcription(to_text(cells.take_first(columns.TRANSCRIPT) or "", where))
    else:
        turns = turns_by_name(cells, images is not None, where)
    row = _assembled(turns, cells, images, sounds, folder, where)
    if not turns and cells.values and cells.empty.isdisjoint(columns.HEADINGS):
        raise QconvertError(f"{where} has only the columns {_keys(cells)}", columns.HINT)
    unread = cells.present(cells.values)
    is_lost = _is_missed if _stands_alone(cells, turns) else _is_lost
    lost = next((name for name in unread if is_lost(name, cells.values[name], turns)), None)
    if lost and not is_transcription:  # a speech corpus has several spellings, and translations
        raise QconvertError(
            f"{where} has text in `{cells.path[lost]}`, which would be left out; its columns are "
            f"{_keys(cells)}",
            "pass --columns with those to read, in order",
        )
    origin = replace(origin, columns=cells.paths(cells.read), unread=cells.paths(unread))
    return row and replace(row, origin=origin)


def _is_audio(name: str, value: object) -> bool:
    is_file = name in columns.FILES and isinstance(value, str)
    return (is_file or name in columns.AUDIO) and is_sound(unpacked(value))


def _sounds(value: object, cells: Cells, folder: Path | None, where: str) -> list[Sound]:
    """NeMo's manifests name a stretch of a file by `offset` and `duration`."""
    values = value if isinstance(value := unpacked(value), list) else [value]
    details: dict[str, Any] = {"language": language_code(cells.take_first(columns.LANGUAGE))}
    if cells.present(["offset"]):
        message = f"the `offset` or `duration` of {where} is not a number of seconds"
        with failing_as(message, "correct that row", ValueError, TypeError, OverflowError):
            stretch = {"start": cells.take("offset"), "seconds": cells.take_first(["duration"])}
            details |= {k: round(1000 * float(x)) / 1000 for k, x in stretch.items() if x}
    return [replace(to_sound(x, folder, where), **details) for x in values]


def _stands_alone(cells: Cells, turns: list[Turn]) -> bool:
    """A `text`, or a conversation with its reply, was saved as all that a model sees."""
    if not turns:
        return not cells.empty.isdisjoint(("text", *columns.CONVERSATION))
    saved_whole = {"text": columns.TEXT, "assistant": columns.CONVERSATION}
    return any(name in cells.read for name in saved_whole.get(turns[-1]["role"], ()))


def _is_missed(name: str, value: object, turns: list[Turn]) -> bool:
    """Beside such a row, only by its name, or if it dwarfs what was read."""
    texts = list(strings_in(unpacked(value)))
    if isinstance(value, list) and any(has_words(x, SENTENCE) and holds(turns, x) for x in texts):
        return False  # the candidates from which its reply was chosen
    dwarfs = max(map(len, texts), default=0) > _DWARFS * sum(map(len, strings_in(turns))) > 0
    return (dwarfs or columns.is_like_a_part(name)) and _is_lost(name, value, turns)


def _is_lost(name: str, value: object, turns: list[Turn]) -> bool:
    """Whether a column that was not read holds text, and is not just a label or a repeat."""
    roles = [turn["role"] for turn in turns]
    lacks_request = roles == ["assistant"]  # which a `title` or a `source` may then be
    is_label = columns.is_metadata(name) and not lacks_request
    if is_label or (len(turns) > 1 and repeats(value, turns)):
        return False
    is_whole = roles[-1:] in (["assistant"], ["text"]) and not lacks_request
    new = [text for text in strings_in(unpacked(value)) if not holds(turns, text)]
    return name != "rejected" and has_words(new, SENTENCE if is_whole else PHRASE)


def _keys(cells: Cells) -> str:
    return ", ".join(cells.path.values())[:_KEYS_CHARACTERS]


def _assembled(
    turns: list[Turn],
    cells: Cells,
    images: Any,
    sounds: list[Sound],
    folder: Path | None,
    where: str,
) -> Row | None:
    names = images if isinstance(images := unpacked(images), list) else [images]
    pictures = [to_picture(name, folder, where) for name in names if not is_blank(name)]
    if not turns:
        return None
    messages, placed = place_media(turns, [*pictures, *sounds], folder, where)
    keys = "tool_calls", *REASONING_KEYS
    is_only_text = not (placed or any(turn.get(key) for turn in messages for key in keys))
    if is_only_text and not any(turn["content"].strip() for turn in messages):
        return None
    # A reply with no request, as in a batch's results, is no conversation for a template.
    if is_only_text and len(messages) == 1 and messages[0]["role"] in ("text", "assistant"):
        return Row(text=messages[0]["content"])
    tools = cells.take_first(columns.TOOLS)
    return Row(
        messages=messages,
        tools=tools and to_tools(tools, where),
        images=tuple(x for x in placed if isinstance(x, Picture)),
        sounds=tuple(x for x in placed if isinstance(x, Sound)),
    )


def _by_choice(
    record: Mapping[str, Any],
    cells: Cells,
    chosen: Sequence[str],
    origin: Origin,
    folder: Path | None,
) -> Row | None:
    where = str(origin)
    found = {path: cell for path in chosen if (cell := at_path(record, path))}
    if not found and cells.values:
        raise QconvertError(
            f"{where} has no column {' or '.join(chosen)}, only {_keys(cells)}", "correct --columns"
        )
    named = [(columns.plain_name(x.rpartition(".")[2]), cell[1]) for x, cell in found.items()]
    # Under any name, so that --columns can point to audio in an unusual column.
    heard = [
        value for name, value in named if name not in columns.IMAGES and is_sound(unpacked(value))
    ]
    sounds = [x for value in heard for x in _sounds(value, cells, folder, where)]
    named = [(name, value) for name, value in named if value not in heard]
    images = next((value for name, value in named if name in (*columns.IMAGES, "file_name")), None)
    texts = [x for x in named if x[0] not in (*columns.IMAGES, "file_name", *columns.TOOLS)]
    turns = turns_by_choice(texts, not is_blank(images), where)
    if sounds and [turn["role"] for turn in turns] in ([], ["text"], ["assistant"]):
        turns = transcription(turns[0]["content"] if turns else "")
    row = _assembled(turns, cells, images, sounds, folder, where)
    taken = {key for key, _ in found.values()} | set(cells.paths(cells.read))
    unread = tuple(str(x) for x in record if x not in taken and not is_blank(record[x]))
    read = tuple(dict.fromkeys((*found, *cells.paths(cells.read))))
    return row and replace(row, origin=replace(origin, columns=read, unread=unread))
