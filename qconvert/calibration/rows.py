"""One row of a data set, whatever its columns are called, as text or as a conversation."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.calibration.parts import MARKER, place_images, to_text
from qconvert.calibration.pictures import IMAGE_SUFFIXES, Picture, to_picture
from qconvert.checkpoint.digests import digest
from qconvert.errors import QconvertError

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "context")
_RESPONSE_COLUMNS = ("response", "completion", "answer", "output")
_IMAGE_COLUMNS = ("images", "image", "image_path", "image_url")
_KIND_COLUMNS = ("kind", "category", "domain")
_KIND_CHARACTERS = 40
_DESCRIBE = "Describe this image."
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}

COLUMNS_HINT = "give each row `text`, `messages`, `image`, or `prompt` and `response`"


@dataclass(frozen=True)
class Row:
    """Either `text` or `messages`. A `continuous` text is cut into many samples, not just one.

    A row with `images` is always a conversation, whose contents are still plain text.
    """

    text: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    tools: list[Any] | None = None
    continuous: bool = False
    images: tuple[Picture, ...] = ()
    kind: str = ""  # a report gives its figures for each
    seq_len: int | None = None  # in place of the run's own limit


def rows_digest(rows: Iterable[Row]) -> str:
    """Of what they hold, wherever it came from."""
    return digest([vars(row) | {"images": list(map(_pixels, row.images))} for row in rows])


def _pixels(picture: Picture) -> tuple[object, ...]:
    image = picture.open()
    return picture.turn, picture.offset, image.size, hashlib.sha256(image.tobytes()).hexdigest()


def _column(name: object) -> str:
    return str(name).strip().lower()


def count_known_columns(names: Iterable[object]) -> int:
    """0 unless one of them can make a row by itself."""
    columns = set(map(_column, names))
    leading = columns & {"text", *_CONVERSATION_COLUMNS, *_PROMPT_COLUMNS, *_IMAGE_COLUMNS}
    return len(leading) + len(columns & set(_RESPONSE_COLUMNS)) if leading else 0


def to_row(record: object, where: str, folder: Path | None = None) -> Row | None:
    """None for an empty row. `where` names the row in errors; its images are under `folder`."""
    if record is None or isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        raise QconvertError(f"{where} is neither an object nor a string", COLUMNS_HINT)
    cells = {_column(key): value for key, value in record.items() if not _is_blank(value)}
    column = [to_picture(image, folder, where) for image in _images(cells, where)]
    kind = str(_first(cells, _KIND_COLUMNS) or "")[:_KIND_CHARACTERS]
    tools = None
    if conversation := _first(cells, _CONVERSATION_COLUMNS):
        tools = _as_list(cells["tools"], where) if "tools" in cells else None
    elif "text" in cells and not column:
        return Row(text=to_text(cells["text"], where), kind=kind)
    elif any(name in cells for name in _PROMPT_COLUMNS):
        conversation = _exchange(cells, where)
    elif column:
        conversation = _about_images(cells, where)
    elif cells and not count_known_columns(record):
        raise QconvertError(f"{where} has only the columns {', '.join(cells)}", COLUMNS_HINT)
    else:
        return None
    if not (turns := _messages(conversation, where)):
        return None
    messages, images = place_images(turns, column, folder, where)
    return Row(messages=messages, tools=tools, images=images, kind=kind)


def image_row(picture: Picture, question: str = _DESCRIBE, answer: str = "") -> Row:
    turns = ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
    return Row(messages=turns if answer else turns[:1], images=(picture,))


def _images(cells: Mapping[str, Any], where: str) -> list[Any]:
    value = _first(cells, _IMAGE_COLUMNS)
    # The column of datasets' image folders. In other data it names any kind of file.
    if value is None and str(cells.get("file_name")).lower().endswith(IMAGE_SUFFIXES):
        value = cells["file_name"]
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = _as_list(value, where)
    return [x for x in (value if isinstance(value, list) else [value]) if not _is_blank(x)]


def _about_images(cells: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
    """A conversation for images that come with a caption, or with nothing."""
    caption = _first(cells, ("text", "caption")) or ""
    if isinstance(caption, list) and isinstance(caption[0], str):  # several, as in COCO
        caption = caption[0]
    text = to_text(caption, where)
    if MARKER in text:
        return [{"role": "user", "content": text}]
    reply = [{"role": "assistant", "content": text}] if text else []
    return [{"role": "user", "content": _DESCRIBE}, *reply]


def _is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _first(cells: Mapping[str, Any], columns: Iterable[str]) -> Any:
    return next((cells[column] for column in columns if column in cells), None)


def _exchange(cells: Mapping[str, Any], where: str) -> list[Any]:
    # Alpaca-style rows split the request into `instruction`, and `input` or `context`.
    prompts = [cells[column] for column in _PROMPT_COLUMNS if column in cells]
    is_conversation = isinstance(prompts[0], list)
    request = prompts[0] if is_conversation else "\n\n".join(to_text(p, where) for p in prompts)
    turns = {"system": _first(cells, ("system", "system_prompt")), "user": request}
    turns["assistant"] = _first(cells, _RESPONSE_COLUMNS)
    messages: list[Any] = []
    for role, content in turns.items():
        if isinstance(content, list):
            messages += content
        elif content is not None:
            messages.append({"role": role, "content": content})
    return messages


def _as_list(value: object, where: str) -> list[Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value  # in a CSV cell
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list):
        raise QconvertError(f"{where}: messages, tools and images must be JSON lists", COLUMNS_HINT)
    return parsed


def _messages(value: object, where: str) -> list[dict[str, Any]]:
    messages = []
    for turn in _as_list(value, where):
        items = turn.items() if isinstance(turn, Mapping) else ()
        fields = {_column(key): value for key, value in items if value is not None}
        role = _column(fields.pop("role", None) or fields.pop("from", ""))
        if not role:
            raise QconvertError(
                f"{where} has a message with no role", "give each message `role` and `content`"
            )
        content = fields.pop("content", None) or fields.pop("value", "")
        messages.append({**fields, "role": _ROLES.get(role, role), "content": content})
    return messages
