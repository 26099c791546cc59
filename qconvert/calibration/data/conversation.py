"""The conversation that a record's columns make, by what their names mean or by `--columns`."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from qconvert.calibration.data import columns
from qconvert.calibration.data.cells import Cells
from qconvert.calibration.data.content_parts import MARKER, to_text
from qconvert.calibration.data.messages import Turn, is_conversation, to_turns
from qconvert.calibration.data.rows import DESCRIBE
from qconvert.calibration.data.values import (
    PHRASE,
    SENTENCE,
    as_json,
    has_words,
    holds,
    is_blank,
    strings_in,
    unpacked,
)

_TEXT_KEYS = ("text", "content", "parts")
_LABEL_KEYS = ("answer_start", "label", "type", "role", "finish_reason", "model", "usage")


def turns_by_name(cells: Cells, has_images: bool, where: str) -> list[Turn]:
    """A plain text is one turn with the role `text`."""
    turns = _conversation(cells, where)
    text = "" if turns else _text(cells, has_images, where)
    asking = _request_names(cells, bool(turns or text))
    asking = _without_settings(cells, asking, bool(turns or text))
    answering = _reply_names(cells, turns, bool(asking), bool(text), has_images)
    is_answered = turns[-1]["role"] == "assistant" if turns else bool(text)
    answering = _without_settings(cells, answering, is_answered)
    system = [_words(cells.take(name), where) for name in cells.present(columns.SYSTEM)]

    # Alpaca's `text` is the other columns, laid out as a prompt.
    others = [*system, *strings_in([cells.values[x] for x in (*asking, *answering)])]
    is_all = text and (asking or not answering) and all(holds(text, x) for x in others)
    if is_all and not has_images:
        cells.read += [*asking, *answering]
        return [{"role": "text", "content": text}]

    is_reply = bool(text and asking and not answering and _is_written(cells))
    has_history = any(name in cells.read for name in columns.HISTORY)
    if not has_history:
        asking = [x for x in asking if not _is_repeated(cells, x, turns, text)]
    for at, name in enumerate(asking):
        _add_request(turns, cells.take(name), at == 0 and bool(has_history or answering), where)
    if has_images and not turns and MARKER not in text:
        turns, is_reply = [{"role": "user", "content": DESCRIBE}], True
        text = text or _caption(cells.take_first(["caption"]), where)
    if text:
        _add_turn(turns, "assistant" if is_reply else "user", text)
    for name in answering:
        _add_reply(turns, cells.take(name), where)
    return _with_system(turns, system)


def turns_by_choice(texts: Sequence[tuple[str, Any]], has_images: bool, where: str) -> list[Turn]:
    """`texts` are the names and values of those in `--columns`."""
    turns: list[Turn] = []
    for role, (_, value) in zip(_roles(texts, has_images), texts, strict=True):
        if _is_messages(value) or (isinstance(value, list) and is_conversation(value)):
            turns += to_turns(value, where)
        elif not is_blank(value):
            _add_turn(turns, role, _as_content(value, where))
    return [{"role": "user", "content": DESCRIBE}] if has_images and not turns else turns


def _roles(texts: Sequence[tuple[str, Any]], has_images: bool) -> list[str]:
    """Columns make one text, unless a name or a value shows that they are a conversation."""
    known = {
        **dict.fromkeys(columns.SYSTEM, "system"),
        **dict.fromkeys((*columns.PROMPT, *columns.REQUEST, *columns.SPEAKER), "user"),
        **dict.fromkeys((*columns.REPLY, *columns.EXPECTED), "assistant"),
    }
    roles = [known.get(name, "") for name, _ in texts]
    if not (any(roles) or has_images or any(_is_messages(value) for _, value in texts)):
        return ["text"] * len(roles)
    for at in (at for at, role in enumerate(roles) if not role):
        is_last = at == len(roles) - 1 and "user" in roles[:at]
        roles[at] = "assistant" if is_last or "assistant" in roles[:at] else "user"
    return roles


def _without_settings(cells: Cells, names: list[str], is_given: bool) -> list[str]:
    """One word under such a name is a part only if the row has that part nowhere else."""
    # Beside a `text`, such a query is what it was collected by.
    doubtful = (*columns.ALSO_SETTINGS, *(["query"] if "text" in cells.read else []))
    labels = [x for x in names if x in doubtful and not _is_text(cells.values[x])]
    others = [x for x in names if x not in labels]
    return others if others or is_given else names


def _is_text(value: object) -> bool:
    are_choices = isinstance(value, Mapping) and all(len(str(key)) == 1 for key in value)
    return are_choices or isinstance(value, list) or has_words(value, 2)


def _request_names(cells: Cells, has_other_text: bool) -> list[str]:
    names = cells.present((*columns.PROMPT, *columns.REQUEST))
    if isinstance(ids := cells.values.get("context"), list) and isinstance(ids[0], int):
        names.remove("context")  # Ollama logs token ids there
    if names or has_other_text:
        return names
    speakers = cells.present(columns.SPEAKER) if cells.present(columns.REPLY) else []
    return speakers or cells.present(["instructions"])


def _reply_names(
    cells: Cells, turns: list[Turn], has_request: bool, has_text: bool, has_images: bool
) -> list[str]:
    if (names := cells.present(columns.REPLY)) or (turns and turns[-1]["role"] != "user"):
        return names
    if not (turns or has_request):  # beside a plain text, a short `target` is its class
        expected = cells.present(() if has_images else columns.EXPECTED)
        return [name for name in expected if has_words(cells.values[name], PHRASE)][:1]
    alike = [x for x in cells.present(cells.values) if columns.is_like_a_reply(x)]
    alike = [x for x in alike if has_words(cells.values[x], 1) and not has_text]
    if len(alike) == 1:
        return alike
    # Beside a conversation, a `text` that holds its words is the same one, laid out.
    written = [x for x in cells.present(columns.TEXT[:2]) if not repeats(cells.values[x], turns)]
    return [*(written if turns else ()), *cells.present(columns.EXPECTED)][:1]


def repeats(value: object, turns: list[Turn]) -> bool:
    """Whether it has the words of these turns, as a `text` made by a chat template does."""
    said = [turn["content"] for turn in turns if isinstance(turn["content"], str)]
    return any(said) and all(any(x.strip() in y for y in strings_in(value)) for x in said)


def _with_system(turns: list[Turn], system: list[str]) -> list[Turn]:
    opening = [turn["content"] for turn in turns[:1] if turn["role"] == "system"]
    if not (new := [x for x in system if not holds(opening or turns[:1], x)]):
        return turns
    head: list[Turn] = []
    for content in (*new, *opening):
        _add_turn(head, "system", content)
    return head + turns[len(opening) :]


def _conversation(cells: Cells, where: str) -> list[Turn]:
    turns = []
    for name in cells.present(columns.HISTORY):
        if isinstance(unpacked(cells.values[name]), list):
            turns += to_turns(cells.take(name), where)
    for name in cells.present(columns.ALTERNATING):
        said = unpacked(cells.values[name])
        is_bare = isinstance(said, list) and all(isinstance(unpacked(x), str) for x in said)
        if is_bare and not cells.present(["messages"]):
            cells.take(name)
            roles = cycle(("user", "assistant"))
            return turns + [{"role": next(roles), "content": x} for x in said]
    names = cells.present(columns.CONVERSATION)
    found = [name for name in names if is_conversation(unpacked(cells.values[name]))]
    # Under these names even what is no conversation was meant as one, and gets its error.
    found += [x for x in names if x in columns.CONVERSATION[:3] and _is_structured(cells.values[x])]
    return turns + (to_turns(cells.take(found[0]), where) if found else [])


def _is_structured(value: object) -> bool:
    return value.lstrip().startswith(("[{", "[]", "{")) if isinstance(value, str) else True


def _text(cells: Cells, has_images: bool, where: str) -> str:
    names = cells.present(columns.TEXT)
    names += [x for x in cells.present(columns.CONVERSATION) if isinstance(cells.values[x], str)]
    if cells.present((*columns.PROMPT, *columns.REQUEST)):  # `code` may be a status, say
        names = [x for x in names if x in ("text", "content") or has_words(cells.values[x], PHRASE)]
    elif not names:
        names = _last_resort(cells)
    return (_caption if has_images else _words)(cells.take(names[0]), where) if names else ""


def _last_resort(cells: Cells) -> list[str]:
    """A row whose proper column is empty is empty: its `description` does not stand in."""
    proper = *columns.CONVERSATION, *columns.PROMPT, *columns.TEXT[:2]
    if cells.empty.intersection(proper) or cells.present(("caption", "instructions")):
        return []
    if cells.present(columns.SPEAKER) and cells.present(("assistant", "bot")):
        return []
    if sum(has_words(cells.values[x], SENTENCE) for x in cells.present(columns.LAST_RESORT)) > 1:
        return cells.present(["body"])  # a patent's `abstract` and `description`, say: which?
    first = next((x for x in columns.LAST_RESORT if x in cells.values or x in cells.empty), "")
    return [first] if isinstance(cells.values.get(first), str) else []


def _is_written(cells: Cells) -> bool:
    """Whether the text beside a request is its result, and not a passage that it asks about."""
    return any(name in cells.read for name in columns.TEXT[:3])


def _is_repeated(cells: Cells, name: str, turns: list[Turn], text: str) -> bool:
    """Preference sets, for one, give the first request beside the conversation too."""
    earlier = [] if name in columns.PROMPT else [cells.values.get(x) for x in columns.PROMPT]
    texts = list(strings_in(cells.values[name]))
    return bool(texts) and all(holds([turns, text, earlier], x) for x in texts)


def _caption(value: Any, where: str) -> str:
    """COCO has several for each image."""
    is_many = isinstance(value, list) and isinstance(value[0], str)
    return "" if value is None else _words(value[0] if is_many else value, where)


def _words(value: Any, where: str) -> str:
    """A cell as text: a list's items on lines of their own, and an object as JSON."""
    if isinstance(value, Mapping):
        texts = [value[key] for key in _TEXT_KEYS if key in value]
        inner = texts[0] if texts and value.keys() <= {*_TEXT_KEYS, *_LABEL_KEYS} else None
        return to_text(as_json(value), where) if inner is None else _words(inner, where)
    if not isinstance(value, list):
        return to_text(value, where)
    if all(isinstance(x, Mapping) and x.keys() <= {"type", "text", "cache_control"} for x in value):
        return "".join(to_text(part.get("text"), where) for part in value)
    return "\n".join(dict.fromkeys(_words(x, where) for x in value if x is not None))


def _as_content(value: Any, where: str) -> Any:
    """As `_words`, but the parts of a message stay parts: some may be images or audio."""
    is_parts = isinstance(value, list) and all(isinstance(x, Mapping) for x in value)
    types = " ".join(str(x.get("type")) for x in value) if is_parts else ""
    return value if "image" in types or "audio" in types else _words(value, where)


def _add_turn(turns: list[Turn], role: str, content: Any) -> None:
    if turns and turns[-1]["role"] == role:
        _extend(turns[-1], content)
    else:
        turns.append({"role": role, "content": content})


def _extend(turn: Turn, content: Any) -> None:
    before, after = (x if isinstance(x, list) else [x] for x in (turn["content"], content))
    turn["content"] = [*before, "\n\n", *after] if turn["content"] else content


def _add_request(turns: list[Turn], value: Any, is_new_turn: bool, where: str) -> None:
    requests = [turn for turn in turns if turn["role"] == "user"]
    if _is_messages(value):
        turns += to_turns(value, where)
    elif requests and not is_new_turn:
        _extend(requests[-1], _as_content(value, where))
    else:
        _add_turn(turns, "user", _as_content(value, where))


def _add_reply(turns: list[Turn], value: Any, where: str) -> None:
    last = turns[-1:] if turns and turns[-1]["role"] == "assistant" else []
    if _is_messages(value):
        more = to_turns(value, where)
        if last and _says_all(turns, more):
            return
        # A preference set's `chosen` often begins with the request again.
        has_request = any(turn["role"] == "user" for turn in more)
        is_whole = has_request and _says_all(more, turns)
        turns[0 if is_whole else len(turns) :] = more
    elif (text := _words(value, where)) and not holds([x["content"] for x in last], text):
        _add_turn(turns, "assistant", text)


def _says_all(turns: list[Turn], others: list[Turn]) -> bool:
    return all(holds(turns, x) for x in set(strings_in(others)) - set(strings_in(turns)))


def _is_messages(value: object) -> bool:
    """A string counts only if it spells a list with roles: other JSON is a prompt's own text."""
    found = unpacked(value)
    if not isinstance(value, str):
        return is_conversation(found) and (
            isinstance(found, list) or bool(found.keys() & {"content", "value"})
        )
    if not (isinstance(found, list) and found):
        return False
    pairs = {"role", "content"}, {"from", "value"}
    return all(isinstance(x, Mapping) and any(x.keys() >= pair for pair in pairs) for x in found)
