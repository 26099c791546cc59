"""Messages and tools of any API or data set, in the form that chat templates take: OpenAI's."""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert.calibration.data import columns
from qconvert.calibration.data.values import SENTENCE, as_json, has_words, holds, is_blank, unpacked
from qconvert.errors import QconvertError

Turn = dict[str, Any]

_ROLE_KEYS = ("role", "from", "speaker", "sender", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance", "refusal")
CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "ai", "bot", "chatbot", "chatgpt"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
# The items of OpenAI's Responses API and the messages of LangChain have a type, and no role.
_TYPES = (
    *("function_call", "function_call_output", "reasoning"),
    *("human", "ai", "system", "tool", "user", "assistant"),
)
_ASKING = (*columns.SPEAKER, *columns.PROMPT, "query")
_GIVE_ROLES = "give each message `role` and `content`"


def is_conversation(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(key in value for key in _ROLE_KEYS[:2])
    return isinstance(value, list) and bool(value) and _is_turn(unpacked(value[0]))


def _is_turn(item: object) -> bool:
    if not isinstance(item, Mapping):
        return False
    keys = set(map(columns.plain_name, item))
    is_exchange = not keys.isdisjoint(_ASKING) and not keys.isdisjoint(columns.REPLY)
    return is_exchange or not keys.isdisjoint(_ROLE_KEYS) or item.get("type") in _TYPES


def to_turns(value: Any, where: str) -> list[Turn]:
    """Each has a `role`, and a `content` of text or of parts."""
    value = unpacked(value)
    if isinstance(value, Mapping):
        if all(isinstance(x, list) for x in value.values()):  # as Arrow stores a sequence
            value = [dict(zip(value, x, strict=True)) for x in zip(*value.values(), strict=False)]
        else:
            value = [value]
    if not isinstance(value, list):
        raise QconvertError(f"{where}: its messages are not a valid JSON list", _GIVE_ROLES)
    turns: list[Turn] = []
    for item in filter(None, value):
        item = unpacked(item)
        for turn in _turns(item, where):
            is_item = isinstance(item, Mapping) and "role" not in item and "type" in item
            if turns and _goes_on(turns[-1], turn, is_item):
                calls = [*turns[-1].get("tool_calls", ()), *turn.get("tool_calls", ())]
                content = turns[-1]["content"] or turn["content"]
                turns[-1] |= {"content": content} | ({"tool_calls": calls} if calls else {})
            else:
                turns.append(turn)
    return turns


def _goes_on(last: Turn, turn: Turn, is_item: bool) -> bool:
    """The Responses API lists one reply's reasoning, text and calls as items of their own."""
    if (last["role"], turn["role"]) != ("assistant", "assistant") or "reasoning_content" in turn:
        return False
    only_thought = last.keys() == {"role", "content", "reasoning_content"} and not last["content"]
    return only_thought or (is_item and not turn["content"])


def _turns(item: Any, where: str) -> Iterator[Turn]:
    if isinstance(item, list) and len(item) == 2 and all(isinstance(x, str) for x in item):
        if (role := _ROLES.get(item[0], item[0])) in ("system", "user", "assistant"):
            yield {"role": role, "content": item[1]}
        else:  # a request and its reply, as in LLaMA-Factory's `history`
            yield {"role": "user", "content": item[0]}
            yield {"role": "assistant", "content": item[1]}
        return
    given = item.items() if isinstance(item, Mapping) else ()
    fields = {str(key).strip().lower(): value for key, value in given if value is not None}
    keys = ", ".join(fields)
    if role := _take(fields, _ROLE_KEYS):
        yield from _message(role, fields, f"{where} has a message with the keys {keys}")
    elif fields.get("type") in _TYPES:
        yield from _typed_item(fields, f"{where} has a message with the keys {keys}")
    elif _is_turn(fields):
        roles = {"system": columns.SYSTEM, "user": _ASKING, "assistant": columns.REPLY}
        for role, names in roles.items():
            if texts := [str(fields[name]) for name in names if not is_blank(fields.get(name))]:
                yield {"role": role, "content": "\n\n".join(texts)}
    else:
        found = f"only the keys {keys}" if keys else "only a text"
        raise QconvertError(f"{where} has a message with no role: {found}", _GIVE_ROLES)


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes the first that holds something, and the empty ones before it."""
    for key in keys:
        if (value := fields.pop(key, "")) not in ("", []):
            return value
    return ""


def _typed_item(fields: dict[str, Any], what: str) -> Iterator[Turn]:
    kind = fields.pop("type")
    if kind == "function_call":
        yield {"role": "assistant", "content": "", "tool_calls": [_call(fields, what)]}
    elif kind == "function_call_output":
        yield _result(fields.get("call_id"), fields.get("output"))
    elif kind == "reasoning":
        parts = fields.get("content") or fields.get("summary") or ()
        if thought := "\n\n".join(str(x.get("text", "")) for x in parts if isinstance(x, Mapping)):
            yield {"role": "assistant", "content": "", "reasoning_content": thought}
    else:
        inner = fields.get("data")
        yield from _message(kind, dict(inner) if isinstance(inner, Mapping) else fields, what)


def _message(speaker: Any, fields: dict[str, Any], what: str) -> Iterator[Turn]:
    role = str(speaker.get("role") if isinstance(speaker, Mapping) else speaker).strip().lower()
    has_content = not fields.keys().isdisjoint((*_CONTENT_KEYS, *CALL_KEYS))
    content = _take(fields, _CONTENT_KEYS)
    calls = _as_list(fields.pop("function_call", None))
    if fields.get("tool_calls"):
        calls += _as_list(fields.pop("tool_calls"))
    if role in _CALLING_ROLES:
        role = "assistant"
        if not isinstance(unpacked(content), str):
            content, calls = "", _as_list(content)
    role = _ROLES.get(role, role)
    turn = {**fields, "role": role, "content": content}
    if calls:
        turn["tool_calls"] = [_call(call, what) for call in calls]
    if has_words([*_beside(content, fields)], SENTENCE if has_content else 1):
        raise QconvertError(f"{what}, and its text is not all in `content`", _GIVE_ROLES)
    if isinstance(content, Mapping):
        is_part = content.keys() & {"type", "text"} and role != "tool"
        turn["content"] = content.get("parts") or ([content] if is_part else as_json(content))
    elif role == "tool":
        turn["content"] = _result(None, content)["content"]
    if attached := _attached(fields.get("attachments")):
        own = turn["content"]
        turn["content"] = [*attached, *(own if isinstance(own, list) else [own])]
    yield from _without_blocks(turn, what) if isinstance(turn["content"], list) else [turn]


def _beside(content: object, fields: Mapping[str, Any]) -> Iterator[Any]:
    """What a message's other keys hold that may be a part of it."""
    for key, value in fields.items():
        # Claude's exports give a message's parts once more, joined.
        is_repeat = key == "text" and isinstance(content, list)
        is_repeat |= isinstance(value, str) and holds(content, value)
        may_be_part = columns.is_like_a_part(key) if content else not columns.is_metadata(key)
        if may_be_part and not is_repeat and key not in (*CALL_KEYS, *REASONING_KEYS):
            yield value


def _attached(attachments: object) -> list[str]:
    """The text of the files that a user gave Claude."""
    files = (x for x in _as_list(attachments) if isinstance(x, Mapping))
    return [f"{x['extracted_content']}\n\n" for x in files if x.get("extracted_content")]


def _without_blocks(turn: Turn, what: str) -> Iterator[Turn]:
    """Anthropic, Bedrock and Gemini put calls, results and reasoning among a message's parts."""
    parts, has_results = [], False
    for part in turn["content"]:
        kind, block = _block(part)
        if kind in ("tool_use", "server_tool_use", "function_call", "tool_call"):
            turn["tool_calls"] = [*turn.get("tool_calls", ()), _call(block, what)]
        elif kind.endswith("tool_result") or kind == "function_response":
            has_results = True
            call = block.get("tool_use_id") or block.get("toolUseId") or block.get("id")
            yield _result(call, block.get("content", block.get("response")))
        elif kind in ("thinking", "reasoning"):
            thought = block.get("thinking") or block.get("text") or ""
            turn["reasoning_content"] = f"{turn.get('reasoning_content', '')}{thought}"
        elif kind != "redacted_thinking":  # which is encrypted
            parts.append(_part(part))
    if parts or not has_results:
        yield turn | {"content": parts}


def _block(part: object) -> tuple[str, Mapping[str, Any]]:
    """Its kind is its `type`, or the key under which it stands."""
    if not isinstance(part, Mapping):
        return "", {}
    inner = next(((k, x) for k, x in part.items() if isinstance(x, Mapping)), None)
    if inner and not part.get("type"):
        return columns.plain_name(inner[0]), inner[1]
    return str(part.get("type")), part


def _part(part: Any) -> Any:
    kind, block = _block(part)
    source = block if kind == "inline_data" else block.get("source")
    if kind == "refusal":
        return block.get("refusal", "")
    if not isinstance(source, Mapping):
        return part
    if source.get("type") == "text":  # a document
        return f"{source.get('data', '')}\n\n"
    if kind == "image" or str(source.get("mimeType", source.get("mime_type"))).startswith("image"):
        return {"type": "image", "url": source.get("url") or f"data:;base64,{source.get('data')}"}
    return part


def _call(call: Any, what: str) -> Mapping[str, Any]:
    call = unpacked(call)
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        return call
    if not isinstance(call, Mapping) or "name" not in call:
        raise QconvertError(
            f"{what}, whose tool call has no name", "give each call `name` and `arguments`"
        )
    arguments: Any = next(
        (call[x] for x in ("arguments", "input", "args", "parameters") if x in call), {}
    )
    name = call.get("call_id") or call.get("id") or call.get("toolUseId")
    function = {"name": call["name"], "arguments": arguments}
    return ({"id": name} if name else {}) | {"type": "function", "function": function}


def _result(call: object, content: Any) -> Turn:
    if isinstance(content, list) and all(_is_shown(part) for part in content):
        content = list(map(_part, content))
    elif not isinstance(content, str):
        content = "" if content is None else as_json(content)
    return {"role": "tool", "content": content} | ({"tool_call_id": call} if call else {})


def _is_shown(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.keys() == {"text"} or str(part.get("type")).endswith(("text", "image", "image_url"))


def _as_list(value: object) -> list[Any]:
    value = unpacked(value)
    return [] if is_blank(value) else list(value) if isinstance(value, list) else [value]


def to_tools(value: object, where: str) -> list[Any]:
    if not isinstance(unpacked(value), list | Mapping):
        raise QconvertError(f"{where}: its tools are not a valid JSON list", "correct that row")
    return [tool for item in _as_list(value) for tool in _tools(unpacked(item))]


def _tools(tool: Any) -> Iterator[Any]:
    if not isinstance(tool, Mapping) or "function" in tool:
        yield tool
    elif declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
        yield from ({"type": "function", "function": x} for x in declared)
    elif "input_schema" in tool or tool.get("type") == "function":
        names = {"input_schema": "parameters"}
        fields = {names.get(k, k): x for k, x in tool.items() if k not in ("type", "cache_control")}
        yield {"type": "function", "function": fields}
    else:
        yield tool
