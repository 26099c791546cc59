"""A row as the text of a prompt, through whichever kind of chat template the model has."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial, reduce
from heapq import heappop, heappush
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from qconvert.calibration.chat_fallbacks import (
    REWRITES,
    Chat,
    Part,
    Rewrite,
    calls_as_text,
    reasoning_as_text,
    text_part,
    tools_as_text,
    with_functions,
)
from qconvert.calibration.data.messages import REASONING_KEYS
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.values import as_json
from qconvert.checkpoint.json_files import read_json
from qconvert.checkpoint.loader_files import PROCESSOR
from qconvert.errors import QconvertError, first_line

Tokenizer = Any

_REFUSALS = (TemplateError, TypeError, ValueError, LookupError)
_PROBE_TEXT = "Is this shown"
_IMAGE, _AUDIO = {"type": "image"}, {"type": "audio"}
_FIXED_DAY = datetime(2025, 6, 2)


def processor_template(folder: Path) -> str | None:
    """A chat template in a place where the processor looks and the tokenizer does not."""
    files = (folder / "chat_template.json", folder / PROCESSOR)
    found = (read_json(file).get("chat_template") for file in files if file.exists())
    return next((template for template in found if isinstance(template, str)), None)


class Rendered(NamedTuple):
    """`as_text` names the parts that the template has no place for, and that were spelled out."""

    text: str
    needs_special_tokens: bool
    as_text: tuple[str, ...] = ()


def render(row: Row, owner: Tokenizer, open_reply: bool, placeholder: str = "") -> Rendered:
    """The row's text, with the fewest rewrites under which the template shows all of it.

    `owner` holds the template: a tokenizer or a processor. `placeholder` stands for each image
    or recording where the template does not write its own.
    """
    if not row.messages:
        return Rendered(row.text, True)
    chat = Chat([{**x, "content": _parts(row, at)} for at, x in enumerate(row.messages)], row.tools)
    if not owner.chat_template:
        spelled = calls_as_text(tools_as_text(reasoning_as_text(chat))).turns
        turns = [f"{x['role'].capitalize()}: {_joined(x['content'], placeholder)}" for x in spelled]
        return Rendered("\n\n".join([*turns, *(["Assistant:"] if open_reply else [])]), True)
    # Some templates of vision models render a plain string as an empty turn, without a word.
    needs_parts = not _shown(owner, _PROBE_TEXT) and _shown(owner, [text_part(_PROBE_TEXT)])
    medium = _AUDIO if row.sounds else _IMAGE
    writes_media = row.has_media and _writes(owner, medium)

    def as_understood(parts: list[Part]) -> str | list[Part]:
        if writes_media and medium in parts:
            return parts
        text = _joined(parts, placeholder)
        return [text_part(text)] if needs_parts else text

    def apply(some: Chat) -> str:
        given = [{**turn, "content": as_understood(turn["content"])} for turn in some.turns]
        options = {"tools": some.tools, "tokenize": False, "add_generation_prompt": open_reply}
        return owner.apply_chat_template(given, **options, **_on_a_fixed_day(owner))

    marked, marks = _marked(chat)
    problem = ""
    for steps, attempt in _attempts(marked):
        try:
            shown = apply(attempt)
            # The bundled rows are the same for every template, so that checkpoints compare.
            lost = [] if row.is_bundled else _lost(marks, shown)
            if not lost:
                text = apply(reduce(lambda some, step: step(some), steps, chat))
                return Rendered(text, False, tuple(filter(None, map(REWRITES.get, steps))))
            problem = f"leaves out {lost[0]} of {row.origin}"
        except _REFUSALS as error:
            problem = problem or f"refuses the conversation in {row.origin}: {first_line(error)}"
    raise QconvertError(
        f"the model's chat template {problem}",
        "correct that row or the template, or give plain `text` rows",
    )


def _on_a_fixed_day(owner: Tokenizer) -> dict[str, Any]:
    """With today's date in the prompt, as Llama 3.2 has it, no two nights would share a sample.

    The function is renamed, since a processor warns of an argument that its template does not need.
    """
    if not isinstance(owner.chat_template, str) or "strftime_now" not in owner.chat_template:
        return {}
    template = owner.chat_template.replace("strftime_now", "strftime_fixed")
    return {"chat_template": template, "strftime_fixed": _FIXED_DAY.strftime}


def _attempts(chat: Chat) -> Iterator[tuple[tuple[Rewrite, ...], Chat]]:
    """Each choice of rewrites that all change something: first those that spell out least."""
    rewrites = list(REWRITES)
    waiting: list[tuple[int, int, tuple[int, ...], Chat]] = [(0, 0, (), chat)]
    while waiting:
        spelled, count, chosen, attempt = heappop(waiting)
        yield tuple(rewrites[at] for at in chosen), attempt
        for at in range(max(chosen, default=-1) + 1, len(rewrites)):
            if (changed := rewrites[at](attempt)) != attempt:
                cost = spelled + bool(REWRITES[rewrites[at]])
                heappush(waiting, (cost, count + 1, (*chosen, at), changed))


def _marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """A chat of the same shape with a mark for each part, and what each mark stands for.

    Templates trim and escape text, so it could not be searched for itself.
    """
    marks: dict[str, str] = {}

    def mark(what: str) -> str:
        marks[made := f"qconvert{len(marks)}mark"] = what
        return made

    def marked_function(number: int, function: dict[str, Any]) -> dict[str, Any]:
        what = f"the tool call in message {number}"
        arguments = {"key": mark(what)}
        is_string = isinstance(function.get("arguments"), str)
        return function | {
            "name": mark(what),
            "arguments": as_json(arguments) if is_string else arguments,
        }

    turns = []
    for number, turn in enumerate(chat.turns, 1):
        what = f"message {number} ({turn['role']})"
        content = [x if x in (_IMAGE, _AUDIO) else text_part(mark(what)) for x in turn["content"]]
        turns.append(with_functions(turn | {"content": content}, partial(marked_function, number)))
    if thoughts := [key for key in REASONING_KEYS if turns[-1].get(key)]:
        turns[-1] |= dict.fromkeys(thoughts, mark("the reasoning"))
    tools = chat.tools and [*chat.tools, _tool(mark("the tools"))]
    return Chat(turns, tools), marks


def _lost(marks: dict[str, str], shown: str) -> list[str]:
    """A backslash after a mark shows that arguments were encoded twice."""
    return [what for mark, what in marks.items() if mark not in shown or f'{mark}\\"' in shown]


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "", "parameters": parameters}
    return {"type": "function", "function": function}


def _writes(owner: Tokenizer, medium: Part) -> bool:
    with_it = _shown(owner, [medium, text_part(_PROBE_TEXT)])
    return with_it is not None and with_it != _shown(owner, [text_part(_PROBE_TEXT)])


def _shown(owner: Tokenizer, content: object) -> str | None:
    """A request with this content as rendered, or None if the template does not understand it."""
    try:
        text = owner.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except _REFUSALS:
        return None
    # A template that expects a string prints a list as Python does, quotes and all.
    return text if _PROBE_TEXT in text and repr(_PROBE_TEXT) not in text else None


def _parts(row: Row, turn: int) -> list[Part]:
    content, start = row.messages[turn]["content"], 0
    parts = []
    for offset in (x.offset for x in row.sounds or row.images if x.turn == turn):
        parts += [text_part(content[start:offset]), _AUDIO if row.sounds else _IMAGE]
        start = offset
    parts.append(text_part(content[start:]))
    return [part for part in parts if part != text_part("")]


def _joined(parts: list[Part], placeholder: str) -> str:
    return "".join(part.get("text", placeholder) for part in parts)
