"""A row as the text of a prompt, through whichever kind of chat template the model has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from qconvert.calibration.rows import Row
from qconvert.checkpoint.json_files import read_json
from qconvert.errors import QconvertError, first_line

Tokenizer = Any
_Message = dict[str, Any]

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
        plain = _as_strings(messages, placeholder)
        turns = [f"{turn['role'].capitalize()}: {turn['content']}" for turn in plain]
        return "\n\n".join([*turns, *(["Assistant:"] if open_reply else [])]), True
    knows_images = bool(row.images) and _shows(owner, [_IMAGE, _text(_TRIAL)]) not in (
        None,
        _shows(owner, [_text(_TRIAL)]),
    )
    # Some templates of vision models render a plain string as an empty turn, without a word.
    needs_parts = not _shows(owner, _TRIAL) and _shows(owner, [_text(_TRIAL)])
    options = {"tools": row.tools, "tokenize": False, "add_generation_prompt": open_reply}
    for turns_given in (messages, _without_system_role(messages)):
        if not knows_images:
            turns_given = _as_strings(turns_given, placeholder)
            if needs_parts:
                turns_given = [{**t, "content": [_text(t["content"])]} for t in turns_given]
        try:
            return owner.apply_chat_template(turns_given, **options), False
        except _REFUSALS as error:
            problem = first_line(error)
    raise QconvertError(
        f"the model's chat template refuses the conversation that starts "
        f"{row.messages[0]['content'][:40]!r}: {problem}",
        "correct that row or the template, or give plain `text` rows",
    )


def _shows(owner: Tokenizer, content: object) -> str | None:
    """A request with this content as rendered, or None if the template does not understand it."""
    try:
        text = owner.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except _REFUSALS:
        return None
    # A template that expects a string prints a list as Python does, quotes and all.
    return text if _TRIAL in text and repr(_TRIAL) not in text else None


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _parts(row: Row, turn: int) -> list[dict[str, str]]:
    content, start = row.messages[turn]["content"], 0
    parts = []
    for offset in (picture.offset for picture in row.images if picture.turn == turn):
        parts += [_text(content[start:offset]), _IMAGE]
        start = offset
    parts.append(_text(content[start:]))
    return [part for part in parts if part != _text("")] or parts


def _as_strings(messages: Sequence[_Message], placeholder: str) -> list[_Message]:
    return [
        {**turn, "content": "".join(part.get("text", placeholder) for part in turn["content"])}
        for turn in messages
    ]


def _without_system_role(messages: list[_Message]) -> list[_Message]:
    """Some templates, such as Gemma 2's, have no system role: it joins the first request."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [{**first, "content": [*system["content"], _text("\n\n"), *first["content"]]}, *rest]
