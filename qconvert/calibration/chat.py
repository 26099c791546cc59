"""A row as the text of a prompt, through whichever kind of chat template the model has."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from qconvert.calibration.rows import Row
from qconvert.checkpoint.json_files import read_json
from qconvert.errors import QconvertError, first_line

Tokenizer = Any
_Message = dict[str, Any]
_Part = dict[str, str]

_REFUSALS = (TemplateError, TypeError, ValueError)
_TRIAL = "Is this shown"
_IMAGE = {"type": "image"}


def processor_template(folder: Path) -> str | None:
    """A chat template in a place where the processor looks and the tokenizer does not."""
    files = (folder / "chat_template.json", folder / "processor_config.json")
    found = (read_json(file).get("chat_template") for file in files if file.exists())
    return next((template for template in found if isinstance(template, str)), None)


def render(row: Row, owner: Tokenizer, open_reply: bool, placeholder: str = "") -> tuple[str, bool]:
    """The row's text, and whether the tokenizer must still add its special tokens.

    `owner` holds the template: a tokenizer or a processor. `placeholder` stands for each image
    where the template does not write its own.
    """
    if not row.messages:
        return row.text, True
    messages = [{**turn, "content": _parts(row, at)} for at, turn in enumerate(row.messages)]
    if not owner.chat_template:
        turns = [
            f"{m['role'].capitalize()}: {_joined(m['content'], placeholder)}" for m in messages
        ]
        return "\n\n".join([*turns, *(["Assistant:"] if open_reply else [])]), True
    # Some templates of vision models render a plain string as an empty turn, without a word.
    needs_parts = not _shown(owner, _TRIAL) and _shown(owner, [_text(_TRIAL)])
    writes_images = bool(row.images) and _writes_images(owner)

    def as_understood(parts: list[_Part]) -> str | list[_Part]:
        if writes_images and _IMAGE in parts:
            return parts
        text = _joined(parts, placeholder)
        return [_text(text)] if needs_parts else text

    options = {"tools": row.tools, "tokenize": False, "add_generation_prompt": open_reply}
    for attempt in (messages, _without_system_role(messages)):
        given = [{**turn, "content": as_understood(turn["content"])} for turn in attempt]
        try:
            return owner.apply_chat_template(given, **options), False
        except _REFUSALS as error:
            problem = first_line(error)
    raise QconvertError(
        f"the model's chat template refuses the conversation that starts "
        f"{row.messages[0]['content'][:40]!r}: {problem}",
        "correct that row or the template, or give plain `text` rows",
    )


def _writes_images(owner: Tokenizer) -> bool:
    with_image = _shown(owner, [_IMAGE, _text(_TRIAL)])
    return with_image is not None and with_image != _shown(owner, [_text(_TRIAL)])


def _shown(owner: Tokenizer, content: object) -> str | None:
    """A request with this content as rendered, or None if the template does not understand it."""
    try:
        text = owner.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except _REFUSALS:
        return None
    # A template that expects a string prints a list as Python does, quotes and all.
    return text if _TRIAL in text and repr(_TRIAL) not in text else None


def _text(text: str) -> _Part:
    return {"type": "text", "text": text}


def _parts(row: Row, turn: int) -> list[_Part]:
    content, start = row.messages[turn]["content"], 0
    parts = []
    for offset in (picture.offset for picture in row.images if picture.turn == turn):
        parts += [_text(content[start:offset]), _IMAGE]
        start = offset
    parts.append(_text(content[start:]))
    return [part for part in parts if part != _text("")]


def _joined(parts: list[_Part], placeholder: str) -> str:
    return "".join(part.get("text", placeholder) for part in parts)


def _without_system_role(messages: list[_Message]) -> list[_Message]:
    """Some templates, such as Gemma 2's, have no system role: it joins the first request."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [{**first, "content": [*system["content"], _text("\n\n"), *first["content"]]}, *rest]
