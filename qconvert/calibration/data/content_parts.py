"""A message's content as text, images and audio, and where in the text each of those stands."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from qconvert.calibration.data.images import Picture, to_picture
from qconvert.calibration.data.sounds import (
    Sound,
    to_sound,
)
from qconvert.errors import QconvertError

MARKER = "<image>"  # LLaVA's, which most data sets follow
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url")
_AUDIO_TYPES = ("audio", "audio_url", "input_audio")
_AUDIO_KEYS = (*_AUDIO_TYPES, "path", "url")

# A class stands for the next of its kind in the row's columns.
_Part = str | Picture | Sound | type
_NOUNS = {Picture: "image", Sound: "audio"}


def to_text(value: object, where: str) -> str:
    if not isinstance(value, str | int | float | Decimal | date | time):
        raise _not_text(value, where)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return str(value).encode(errors="replace").decode()


def place_media(
    messages: list[dict[str, Any]], columns: list[Picture | Sound], folder: Path | None, where: str
) -> tuple[tuple[dict[str, Any], ...], list[Picture | Sound]]:
    """The messages with only text as their content, and their images and audio in order."""
    contents = [list(_parts(turn["content"], folder, where)) for turn in messages]
    for kind in _NOUNS:
        _fill(contents, messages, kind, [x for x in columns if isinstance(x, kind)], where)
    plain, placed = [], []
    for number, (turn, parts) in enumerate(zip(messages, contents, strict=True)):
        text = ""
        for part in parts:
            if isinstance(part, Picture | Sound):
                placed.append(replace(part, turn=number, offset=len(text)))
            else:
                text += str(part)
        plain.append({**turn, "content": text})
    return tuple(plain), placed


def _fill(
    contents: list[list[_Part]],
    messages: list[dict[str, Any]],
    kind: type,
    column: list[Any],
    where: str,
) -> None:
    """Puts what a column holds in the places for it, or else before the first request."""
    noun = _NOUNS[kind]
    if column and not any(kind in parts for parts in contents):
        contents[:] = [[x for part in parts for x in _at_markers(part, kind)] for parts in contents]
    places = sum(parts.count(kind) for parts in contents)
    if not places and not any(isinstance(part, kind) for parts in contents for part in parts):
        request = next((at for at, turn in enumerate(messages) if turn["role"] == "user"), 0)
        contents[request][:0] = column
    elif places and places != len(column):
        raise QconvertError(
            f"{where} has places for {places} {noun}(s), but {len(column)} in "
            f"`{noun}` or `{noun}s`",
            f"give one {noun} for each <{noun}> or {noun} part, in that column or as its `path`",
        )
    waiting = iter(column)
    contents[:] = [[next(waiting) if x is kind else x for x in parts] for parts in contents]


def _parts(content: object, folder: Path | None, where: str) -> Iterator[_Part]:
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, Mapping):
            yield to_text(part, where)
        elif image := _held(part, _IMAGE_KEYS, _IMAGE_TYPES):
            yield to_picture(image, folder, where)
        elif audio := _held(part, _AUDIO_KEYS, _AUDIO_TYPES):
            yield to_sound(audio, folder, where)
        elif part.get("type") in (*_IMAGE_TYPES, *_AUDIO_TYPES):
            yield Picture if part["type"] in _IMAGE_TYPES else Sound
        elif part.get("text") is not None:
            yield to_text(part["text"], where)
        else:
            raise _not_text(part, where)


def _not_text(value: object, where: str) -> QconvertError:
    found = type(value).__name__
    if isinstance(value, Mapping):
        found = f"a part with the keys {', '.join(map(str, value))}"
    return QconvertError(
        f"{where} holds something other than text, images and audio: {found[:200]}",
        "keep only those in it",
    )


def _held(part: Mapping[str, Any], keys: tuple[str, ...], types: tuple[str, ...]) -> Any:
    # A part of any type may have a `path` or a `url`.
    return next((part[x] for x in keys if part.get(x) and (part.get("type") or x) in types), None)


def _at_markers(part: _Part, kind: type) -> Iterator[_Part]:
    if not isinstance(part, str):
        yield part
        return
    # The line break beside a marker is LLaVA's layout. The model's template has its own.
    marker = f"<{_NOUNS[kind]}>"
    first, *rest = part.replace(f"{marker}\n", marker).split(marker)
    yield first
    for text in rest:
        yield from (kind, text)
