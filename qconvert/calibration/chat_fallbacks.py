"""Plainer ways to say a conversation, for chat templates that know only some of its parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from qconvert.calibration.data.messages import REASONING_KEYS, Turn
from qconvert.calibration.data.values import as_json, unpacked

Part = dict[str, str]


@dataclass(frozen=True)
class Chat:
    """Each turn's `content` is a list of parts."""

    turns: list[Turn]
    tools: list[Any] | None


Rewrite = Callable[[Chat], Chat]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def _each_turn(chat: Chat, change: Callable[[Turn], Turn]) -> Chat:
    return replace(chat, turns=list(map(change, chat.turns)))


def with_functions(turn: Turn, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Turn:
    if not (calls := turn.get("tool_calls")):
        return turn
    return turn | {"tool_calls": [x | {"function": change(x["function"])} for x in calls]}


def _joined(before: list[Part], after: list[Part]) -> list[Part]:
    return [*before, text_part("\n\n"), *after] if before and after else before or after


def _without(turn: Turn, *keys: str) -> Turn:
    return {key: value for key, value in turn.items() if key not in keys}


def parsed_arguments(chat: Chat) -> Chat:
    """OpenAI's API gives them as a string, which most templates would encode again."""

    def parse(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": unpacked(function.get("arguments") or {})}

    return _each_turn(chat, lambda turn: with_functions(turn, parse))


def encoded_arguments(chat: Chat) -> Chat:
    def encode(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("arguments", {})
        return function | {"arguments": given if isinstance(given, str) else as_json(given)}

    return _each_turn(chat, lambda turn: with_functions(turn, encode))


def developer_as_system(chat: Chat) -> Chat:
    return _each_turn(chat, lambda x: x | {"role": "system"} if x["role"] == "developer" else x)


def calls_apart(chat: Chat) -> Chat:
    """Llama 3's template takes one call in a turn, and drops the words beside it."""
    turns = []
    for turn in chat.turns:
        calls = turn.get("tool_calls") or []
        turns += [_without(turn, "tool_calls")] if turn["content"] and calls else []
        turns += [turn | {"content": [], "tool_calls": [call]} for call in calls] or [turn]
    return replace(chat, turns=turns)


def reasoning_as_text(chat: Chat) -> Chat:
    """Of the last reply only: a server drops that of earlier ones too."""
    *earlier, last = chat.turns
    thoughts = [text_part(str(last[key])) for key in REASONING_KEYS if last.get(key)]
    if not thoughts:
        return chat
    last = _without(last, *REASONING_KEYS) | {"content": _joined(thoughts[:1], last["content"])}
    return replace(chat, turns=[*earlier, last])


def tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    listed = [text_part("\n".join(["You can call these tools:", *map(as_json, chat.tools)]))]
    first, *rest = chat.turns
    if first["role"] == "system":
        return Chat([first | {"content": _joined(first["content"], listed)}, *rest], None)
    return Chat([{"role": "system", "content": listed}, *chat.turns], None)


def calls_as_text(chat: Chat) -> Chat:
    def spell(turn: Turn) -> Turn:
        functions = [call["function"] for call in turn.get("tool_calls") or ()]
        calls = [
            {"name": x.get("name"), "arguments": unpacked(x.get("arguments"))} for x in functions
        ]
        content = _joined(turn["content"], [text_part("\n".join(map(as_json, calls)))])
        return _without(turn, "tool_calls") | {"content": content} if calls else turn

    return _each_turn(chat, spell)


def others_as_user(chat: Chat) -> Chat:
    """A tool's result, for one."""
    known = "system", "developer", "user", "assistant"
    return _each_turn(chat, lambda x: x if x["role"] in known else x | {"role": "user"})


def system_in_request(chat: Chat) -> Chat:
    """Gemma 2's template has no system role: it joins the request that follows."""
    turns: list[Turn] = []
    for turn in reversed(chat.turns):
        if turn["role"] != "system":
            turns.insert(0, turn)
        elif turns and turns[0]["role"] == "user":
            turns[0] = turns[0] | {"content": _joined(turn["content"], turns[0]["content"])}
        else:
            turns.insert(0, turn | {"role": "user"})
    return replace(chat, turns=turns)


def alternating(chat: Chat) -> Chat:
    turns = chat.turns[:1]
    for turn in chat.turns[1:]:
        if turn["role"] == turns[-1]["role"] and not turns[-1].get("tool_calls"):
            turns[-1] = turn | {"content": _joined(turns[-1]["content"], turn["content"])}
        else:
            turns.append(turn)
    return replace(chat, turns=turns)


# In the order in which they are applied, and with what the user is told of each.
REWRITES: dict[Rewrite, str] = {
    parsed_arguments: "",
    encoded_arguments: "",
    developer_as_system: "",
    calls_apart: "",
    reasoning_as_text: "reasoning",
    tools_as_text: "tools",
    calls_as_text: "tool calls",
    others_as_user: "tool results or other roles",
    system_in_request: "system turns",
    alternating: "",
}
