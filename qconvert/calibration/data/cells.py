"""A record's cells by plain name, and which of them have been read."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qconvert.calibration.data import columns
from qconvert.calibration.data.messages import CALL_KEYS, REASONING_KEYS, is_conversation
from qconvert.calibration.data.values import is_blank, unpacked

# Batch files and logs wrap a request's own fields in one of these.
_ENVELOPES = (
    *("body", "request", "request_body", "params", "payload", "data", "input", "inputs"),
    *("model_input", "item"),
)
_RESPONSES = ("response", "response_body", "result", "completion", "output", "outputs")

_WRAPPERS = ("body", "message", "output")


class Cells:
    """Empty cells are only named, in `empty`. A name is known to the user as its `path`."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.path: dict[str, str] = {}
        self.read: list[str] = []
        self.empty: set[str] = set()
        for name, path, value in _flattened(record, ""):
            if is_blank(value):
                self.empty.add(name)
            else:
                while name in self.values:
                    name += "'"
                self.values[name], self.path[name] = value, path

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.values and name not in self.read]

    def take(self, name: str) -> Any:
        self.read.append(name)
        return self.values[name]

    def take_first(self, names: Iterable[str]) -> Any:
        return next(map(self.take, self.present(names)), None)

    def paths(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.path[name] for name in names)


def _flattened(record: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    for key in ("choices", "candidates", "message", "content", "output"):  # it may be a response
        own = {x: record[x] for x in (key, "role", "object", "tool_calls") if x in record}
        if key in own and (reply := _logged_reply(own)):
            yield "response", prefix + key, reply
            record = {x: value for x, value in record.items() if x not in own}
            break
    for key, value in record.items():
        name, path = columns.plain_name(key), f"{prefix}{str(key).strip()}"
        # A string in `input` or `output` is text, even if it spells an object.
        inner = value if name in ("input", "output") else unpacked(value)
        if name in _RESPONSES and (reply := _reply(value)) is not None:
            yield "response", path, reply
        elif name in _ENVELOPES and _is_envelope(inner):
            yield from _flattened(inner, f"{path}.")
        elif name in _RESPONSES and _is_envelope(value) and _all_known(value):
            yield from _flattened(value, f"{path}.")
        elif _is_settings(name, value):
            yield f"{name}_config", path, value
        elif name == "mapping" and "current_node" in record and isinstance(value, Mapping):
            yield "messages", path, _branch_of(value, record["current_node"])
        else:
            # pandas flattens an envelope into columns such as `body.messages`.
            outer, _, leaf = name.rpartition(".")
            yield leaf if outer in _ENVELOPES else name, path, value


def _is_settings(name: str, value: object) -> bool:
    """Of a request to an API. The `options` of a question are all text."""
    if name == "options" and isinstance(value, Mapping):
        return not all(isinstance(x, str) for x in value.values())
    return name in ("text", "reasoning", "thinking") and isinstance(value, Mapping)


def _reply(value: object) -> list[Any] | None:
    reply = _logged_reply(unpacked(value))
    # A model's own reply may be JSON with an `error`.
    return reply if reply or not isinstance(value, str) else None


def _is_envelope(value: object) -> bool:
    if not isinstance(value, Mapping) or is_conversation(value):
        return False
    return any(
        name in columns.KNOWN or name in _ENVELOPES for name in map(columns.plain_name, value)
    )


def _all_known(value: Mapping[str, Any]) -> bool:
    return all(columns.plain_name(key) in (*columns.REPLY, *columns.CONVERSATION) for key in value)


def at_path(record: Mapping[str, Any], path: str) -> tuple[str, Any] | None:
    """The column that `--columns` names, and its value. Dots lead into objects and lists."""
    for spelled in (str, columns.plain_name):
        for key, value in record.items():
            if spelled(key) == spelled(path):
                return str(key), value
    head, dot, rest = path.partition(".")
    if dot and (found := at_path(record, head)):
        inner = unpacked(found[1])
        inner = dict(enumerate(inner)) if isinstance(inner, list) else inner
        if isinstance(inner, Mapping) and (deeper := at_path(inner, rest)):
            return found[0], deeper[1]
    return None


def _logged_reply(value: object) -> list[Any] | None:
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
    replies = (_logged_reply(value.get(key)) for key in _WRAPPERS)
    failed: list[Any] | None = [] if value.get("error") else None
    return next((reply for reply in replies if reply is not None), failed)


def _branch_of(nodes: Mapping[str, Any], last: object) -> list[Any]:
    """ChatGPT exports a chat as a tree, in which each edit opens a branch. This one is shown."""
    left, messages = dict(nodes), []
    while isinstance(node := left.pop(str(last), None), Mapping):
        message, last = node.get("message"), node.get("parent")
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, Mapping) and content.get("parts") not in ([], [""]):
            messages.append({"author": node["message"].get("author"), "content": content})
    return messages[::-1]
