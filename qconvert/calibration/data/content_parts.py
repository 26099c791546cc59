"""A message's content as text and images, and where in the text each image stands."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from qconvert.calibration.data.images import Picture, to_picture
from qconvert.errors import QconvertError

MARKER = "<image>"  # LLaVA's, which most data sets follow
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url")

# None stands for the next image of the row's image column.
_Part = str | Picture | None


def to_text(value: object, where: str) -> str:
    if not isinstance(value, str | int | float | Decimal | date | time):
        raise _not_text(value, where)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return str(value).encode(errors="replace").decode()


def place_images(
    messages: list[dict[str, Any]], column: list[Picture], folder: Path | None, where: str
) -> tuple[tuple[dict[str, Any], ...], tuple[Picture, ...]]:
    """The messages with only text as their content, and their images in order."""
    contents = [list(_parts(turn["content"], folder, where)) for turn in messages]
    if column and not any(None in parts for parts in contents):
        contents = [[piece for part in parts for piece in _at_markers(part)] for parts in contents]
    places = sum(parts.count(None) for parts in contents)
    if not places and all(isinstance(part, str) for parts in contents for part in parts):
        request = next((at for at, turn in enumerate(messages) if turn["role"] == "user"), 0)
        contents[request][:0] = column
    elif places and places != len(column):
        raise QconvertError(
            f"{where} has places for {places} image(s), but {len(column)} in `image` or `images`",
            f"give one image for each {MARKER} or image part, in that column or as its `path`",
        )
    waiting = iter(column)
    plain, pictures = [], []
    for number, (turn, parts) in enumerate(zip(messages, contents, strict=True)):
        text = ""
        for part in parts:
            if isinstance(part, str):
                text += part
            else:
                pictures.append(replace(part or next(waiting), turn=number, offset=len(text)))
        plain.append({**turn, "content": text})
    return tuple(plain), tuple(pictures)


def _parts(content: object, folder: Path | None, where: str) -> Iterator[_Part]:
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, Mapping):
            yield to_text(part, where)
        elif image := next((part[key] for key in _IMAGE_KEYS if _is_image(part, key)), None):
            yield to_picture(image, folder, where)
        elif part.get("type") in _IMAGE_TYPES:
            yield None
        elif part.get("text") is not None:
            yield to_text(part["text"], where)
        else:
            raise _not_text(part, where)


def _not_text(value: object, where: str) -> QconvertError:
    found = type(value).__name__
    if isinstance(value, Mapping):
        found = f"a part with the keys {', '.join(map(str, value))}"
    return QconvertError(
        f"{where} holds something other than text and images: {found[:200]}",
        "keep only those in it",
    )


def _is_image(part: Mapping[str, Any], key: str) -> bool:
    # Audio and video parts have a `path` or a `url` too.
    return bool(part.get(key)) and (part.get("type") or key) in _IMAGE_TYPES


def _at_markers(part: _Part) -> Iterator[_Part]:
    if not isinstance(part, str):
        yield part
        return
    # The line break beside a marker is LLaVA's layout. The model's template has its own.
    first, *rest = part.replace(f"{MARKER}\n", MARKER).split(MARKER)
    yield first
    for text in rest:
        yield from (None, text)
