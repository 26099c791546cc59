"""The messages in what a service has saved: an API's response, or an export of chats."""

from collections.abc import Mapping
from typing import Any

from qconvert.calibration.data.messages import CALL_KEYS, REASONING_KEYS

_WRAPPERS = ("body", "message", "output")


def logged_reply(value: object) -> list[Any] | None:
    """The messages in an API's response: none if the request failed. None if it is no response."""
    if not isinstance(value, Mapping):
        return None
    for key in ("choices", "candidates"):
        if isinstance(found := value.get(key), list) and found and isinstance(found[0], Mapping):
            choice = found[0]
            if isinstance(message := choice.get("message") or choice.get("content"), Mapping):
                return [{"role": "assistant", **message}]
            if "text" in choice and choice.keys() & {"index", "finish_reason"}:
                return [{"role": "assistant", "content": choice["text"]}]
    if value.get("role") == "assistant" and not value.keys().isdisjoint(("content", *CALL_KEYS)):
        kept = ("role", "content", *CALL_KEYS, *REASONING_KEYS)
        return [{key: value[key] for key in kept if key in value}]
    if value.get("object") == "response" and isinstance(value.get("output"), list):
        return value["output"]
    replies = (logged_reply(value.get(key)) for key in _WRAPPERS)
    failed: list[Any] | None = [] if value.get("error") else None
    return next((reply for reply in replies if reply is not None), failed)


def branch_of(nodes: Mapping[str, Any], last: object) -> list[Any]:
    """ChatGPT exports a chat as a tree, in which each edit opens a branch. This one is shown."""
    left, messages = dict(nodes), []
    while isinstance(node := left.pop(str(last), None), Mapping):
        message, last = node.get("message"), node.get("parent")
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, Mapping) and content.get("parts") not in ([], [""]):
            messages.append({"author": node["message"].get("author"), "content": content})
    return messages[::-1]
