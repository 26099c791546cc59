"""One row of a data set, whatever its columns are called, as text or as a conversation."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from qconvert.errors import QconvertError

_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "context")
_RESPONSE_COLUMNS = ("response", "completion", "answer", "output")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}

COLUMNS_HINT = "give each row `text`, `messages`, or `prompt` and `response`"


@dataclass(frozen=True)
class Row:
    """Either `text` or `messages`. A `continuous` text is cut into many samples, not just one."""

    text: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    tools: list[Any] | None = None
    continuous: bool = False


def _column(name: object) -> str:
    return str(name).strip().lower()


def count_known_columns(names: Iterable[object]) -> int:
    """0 unless one of them can make a row by itself."""
    columns = set(map(_column, names))
    leading = columns & {"text", *_CONVERSATION_COLUMNS, *_PROMPT_COLUMNS}
    return len(leading) + len(columns & set(_RESPONSE_COLUMNS)) if leading else 0


def to_row(record: object, where: str) -> Row | None:
    """None for an empty row. `where` names the row in errors."""
    if record is None or isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        raise QconvertError(f"{where} is neither an object nor a string", COLUMNS_HINT)
    cells = {_column(key): value for key, value in record.items() if not _is_blank(value)}
    if conversation := _first(cells, _CONVERSATION_COLUMNS):
        tools = _as_list(cells["tools"], where) if "tools" in cells else None
        return Row(messages=_messages(conversation, where), tools=tools)
    if "text" in cells:
        return Row(text=_text(cells["text"], where))
    if any(column in cells for column in _PROMPT_COLUMNS):
        return Row(messages=_exchange(cells, where))
    if cells and not count_known_columns(record):
        raise QconvertError(f"{where} has only the columns {', '.join(cells)}", COLUMNS_HINT)
    return None


def _is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _first(cells: Mapping[str, Any], columns: Iterable[str]) -> Any:
    return next((cells[column] for column in columns if column in cells), None)


def _exchange(cells: Mapping[str, Any], where: str) -> tuple[dict[str, Any], ...]:
    # Alpaca-style rows split the request into `instruction`, and `input` or `context`.
    prompts = [cells[column] for column in _PROMPT_COLUMNS if column in cells]
    is_conversation = isinstance(prompts[0], list)
    request = prompts[0] if is_conversation else "\n\n".join(_text(p, where) for p in prompts)
    turns = {"system": _first(cells, ("system", "system_prompt")), "user": request}
    turns["assistant"] = _first(cells, _RESPONSE_COLUMNS)
    messages: list[Any] = []
    for role, content in turns.items():
        if isinstance(content, list):
            messages += content
        elif content is not None:
            messages.append({"role": role, "content": content})
    return _messages(messages, where)


def _as_list(value: object, where: str) -> list[Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value  # in a CSV cell
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, list):
        raise QconvertError(f"{where}: messages and tools must be JSON lists", COLUMNS_HINT)
    return parsed


def _messages(value: object, where: str) -> tuple[dict[str, Any], ...]:
    messages = []
    for turn in _as_list(value, where):
        items = turn.items() if isinstance(turn, Mapping) else ()
        fields = {_column(key): value for key, value in items if value is not None}
        role = _column(fields.pop("role", None) or fields.pop("from", ""))
        if not role:
            raise QconvertError(
                f"{where} has a message with no role", "give each message `role` and `content`"
            )
        content = _text(fields.pop("content", None) or fields.pop("value", ""), where)
        messages.append({**fields, "role": _ROLES.get(role, role), "content": content})
    return tuple(messages)


def _text(value: object, where: str) -> str:
    if isinstance(value, list) and all(isinstance(p, Mapping) and p.get("text") for p in value):
        value = "".join(str(part["text"]) for part in value)
    if not isinstance(value, str | int | float):
        raise QconvertError(f"{where} holds something other than text", "keep only text in it")
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return str(value).encode(errors="replace").decode()
