"""A record of a data file as a row: read whole, or refused by its line and its keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qconvert.calibration import columns
from qconvert.calibration.cells import Cells, at_path
from qconvert.calibration.parts import MARKER, place_images, to_text
from qconvert.calibration.pictures import IMAGE_SUFFIXES, to_picture
from qconvert.calibration.rows import DESCRIBE, Origin, Row
from qconvert.calibration.turns import REASONING_KEYS, Turn, is_conversation, to_tools, to_turns
from qconvert.calibration.values import (
    PHRASE,
    SENTENCE,
    as_json,
    has_words,
    is_blank,
    strings_in,
    unpacked,
)
from qconvert.errors import QconvertError

_KIND_CHARACTERS = 40
_KEYS_CHARACTERS = 300


def to_row(
    record: object, origin: Origin, folder: Path | None, chosen: Sequence[str] | None
) -> Row | None:
    """None for an empty row. Its images are under `folder`. `chosen` is `--columns`."""
    if record is None or isinstance(record, str):
        record = {"text": record}
    elif isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise QconvertError(f"{origin} is neither an object nor a string", columns.HINT)
    cells = Cells(record)
    kind = str(cells.take_first(columns.KIND) or "")[:_KIND_CHARACTERS]
    if chosen:
        row = _by_choice(record, cells, chosen, origin, folder)
    else:
        row = _by_names(cells, origin, folder)
    return row and replace(row, kind=kind)


def _by_names(cells: Cells, origin: Origin, folder: Path | None) -> Row | None:
    where = str(origin)
    images = cells.take_first(columns.IMAGES)
    # The column of datasets' image folders. In other data it names any kind of file.
    if images is None and str(cells.values.get("file_name")).lower().endswith(IMAGE_SUFFIXES):
        images = cells.take("file_name")
    turns = _turns(cells, images is not None, where)
    row = _assembled(turns, cells, images, folder, where)
    if not turns and cells.values and not cells.has_empty_text:
        raise QconvertError(f"{where} has only the columns {_keys(cells)}", columns.HINT)
    unread = cells.present(cells.values)
    lacks_reply = not turns or turns[-1]["role"] not in ("assistant", "text")
    for name in (x for x in unread if not columns.is_metadata(x)):
        new = [x for x in strings_in(unpacked(cells.values[name])) if not _holds(turns, x)]
        if has_words(new, PHRASE if lacks_reply else SENTENCE):
            raise QconvertError(
                f"{where} has text in `{cells.path[name]}`, which would be left out; its columns "
                f"are {_keys(cells)}",
                "pass --columns with those to read, in order",
            )
    origin = replace(origin, columns=cells.paths(cells.read), unread=cells.paths(unread))
    return row and replace(row, origin=origin)


def _keys(cells: Cells) -> str:
    return ", ".join(cells.path.values())[:_KEYS_CHARACTERS]


def _turns(cells: Cells, has_images: bool, where: str) -> list[Turn]:
    """A plain text is one turn with the role `text`."""
    turns = _conversation(cells, where)
    text = "" if turns else _text(cells, has_images, where)
    asking = cells.present((*columns.PROMPT, *columns.REQUEST))
    if not (asking or turns or text):
        asking = cells.present(columns.SPEAKER) if cells.present(columns.REPLY) else []
        asking = asking or cells.present(["instructions"])
    answering = cells.present(columns.REPLY)
    if not answering and not turns:
        expected = cells.present(columns.EXPECTED)
        answering = [x for x in expected if asking or has_words(cells.values[x], PHRASE)][:1]
        answering = [] if has_images and not asking else answering
    system = [_words(cells.take(name), where) for name in cells.present(columns.SYSTEM)]

    # Alpaca's `text` is the other columns, laid out as a prompt.
    others = [*system, *strings_in([cells.values[x] for x in (*asking, *answering)])]
    is_all = text and (asking or not answering) and all(x.strip() in text for x in others)
    if is_all and not has_images:
        cells.read += [*asking, *answering]
        return [{"role": "text", "content": text}]
    is_reply = bool(text and asking and not answering and _is_written(cells))
    asking = [x for x in asking if not _is_repeated(cells, x, turns, text)]
    has_exchange = bool(answering) or any(x in cells.read for x in columns.HISTORY)
    for name in asking:
        _add_request(turns, cells.take(name), has_exchange, where)
        has_exchange = False
    if has_images and not turns and MARKER not in text:
        turns, is_reply = [{"role": "user", "content": DESCRIBE}], True
        text = text or _caption(cells.take_first(["caption"]), where)
    if text:
        _add(turns, "assistant" if is_reply else "user", text)
    for name in answering:
        _add_reply(turns, cells.take(name), where)
    opening = [turn["content"] for turn in turns[:1] if turn["role"] == "system"]
    if new := [x for x in system if not _holds(opening or turns[:1], x)]:
        head: list[Turn] = []
        for content in (*new, *opening):
            _add(head, "system", content)
        turns[: len(opening)] = head
    return turns


def _conversation(cells: Cells, where: str) -> list[Turn]:
    turns = []
    for name in cells.present(columns.HISTORY):
        if isinstance(unpacked(cells.values[name]), list):
            turns += to_turns(cells.take(name), where)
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
    return (_caption if has_images else _words)(cells.take(names[0]), where) if names else ""


def _is_written(cells: Cells) -> bool:
    """Whether the text beside a request is its result, and not a passage that it asks about."""
    return any(name in cells.read for name in columns.TEXT[:3])


def _is_repeated(cells: Cells, name: str, turns: list[Turn], text: str) -> bool:
    """Preference sets, for one, give the first request beside the conversation too."""
    earlier = [] if name in columns.PROMPT else [cells.values.get(x) for x in columns.PROMPT]
    texts = list(strings_in(cells.values[name]))
    return bool(texts) and all(_holds([turns, text, earlier], x) for x in texts)


def _holds(value: object, text: str) -> bool:
    return any(text.strip() in x for x in strings_in(value))


def _caption(value: Any, where: str) -> str:
    """COCO has several for each image."""
    is_many = isinstance(value, list) and isinstance(value[0], str)
    return "" if value is None else _words(value[0] if is_many else value, where)


def _words(value: Any, where: str) -> str:
    """A cell as text: a list's items on lines of their own, and an object as JSON."""
    if isinstance(value, Mapping):
        is_labelled = value.keys() <= {"text", "answer_start", "label", "type", "parts", "role"}
        inner = value.get("text", value.get("parts")) if is_labelled else None
        return to_text(as_json(value), where) if inner is None else _words(inner, where)
    if not isinstance(value, list):
        return to_text(value, where)
    if all(isinstance(x, Mapping) and x.keys() <= {"type", "text", "cache_control"} for x in value):
        return "".join(to_text(part.get("text"), where) for part in value)
    return "\n".join(dict.fromkeys(_words(x, where) for x in value if x is not None))


def _content(value: Any, where: str) -> Any:
    """As `_words`, but the parts of a message stay parts: some may be images."""
    is_parts = isinstance(value, list) and all(isinstance(x, Mapping) for x in value)
    return (
        value
        if is_parts and any("image" in str(x.get("type")) for x in value)
        else _words(value, where)
    )


def _add(turns: list[Turn], role: str, content: Any) -> None:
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
        _extend(requests[-1], _content(value, where))
    else:
        _add(turns, "user", _content(value, where))


def _add_reply(turns: list[Turn], value: Any, where: str) -> None:
    last = turns[-1:] if turns and turns[-1]["role"] == "assistant" else []
    if _is_messages(value):
        more = to_turns(value, where)
        if all(_holds(turns, x) for turn in more for x in strings_in(turn)):
            return
        # A preference set's `chosen` often begins with the request again.
        has_request = any(turn["role"] == "user" for turn in more)
        is_whole = has_request and all(_holds(more, x) for t in turns for x in strings_in(t))
        turns[0 if is_whole else len(turns) :] = more
    elif (text := _words(value, where)) and not _holds([x["content"] for x in last], text):
        _add(turns, "assistant", text)


def _is_messages(value: object) -> bool:
    """A string counts only if it spells a list with roles: other JSON is a prompt's own text."""
    found = unpacked(value)
    if not isinstance(value, str):
        return is_conversation(found) and (isinstance(found, list) or "content" in found)
    if not (isinstance(found, list) and found):
        return False
    pairs = {"role", "content"}, {"from", "value"}
    return all(isinstance(x, Mapping) and any(x.keys() >= pair for pair in pairs) for x in found)


def _assembled(
    turns: list[Turn], cells: Cells, images: Any, folder: Path | None, where: str
) -> Row | None:
    names = images if isinstance(images := unpacked(images), list) else [images]
    pictures = [to_picture(name, folder, where) for name in names if not is_blank(name)]
    if not turns:
        return None
    messages, placed = place_images(turns, pictures, folder, where)
    extras = any(turn.get(key) for turn in messages for key in ("tool_calls", *REASONING_KEYS))
    if not (placed or extras or any(turn["content"].strip() for turn in messages)):
        return None
    # A reply with no request, as in a batch's results, is no conversation for a template.
    if (
        len(messages) == 1
        and messages[0]["role"] in ("text", "assistant")
        and not (placed or extras)
    ):
        return Row(text=messages[0]["content"])
    tools = cells.take_first(columns.TOOLS)
    return Row(messages=messages, tools=tools and to_tools(tools, where), images=placed)


def _by_choice(
    record: Mapping[str, Any],
    cells: Cells,
    chosen: Sequence[str],
    origin: Origin,
    folder: Path | None,
) -> Row | None:
    where = str(origin)
    found = {path: cell for path in chosen if (cell := at_path(record, path))}
    if not found and cells.values:
        raise QconvertError(
            f"{where} has no column {' or '.join(chosen)}, only {_keys(cells)}", "correct --columns"
        )
    named = [(columns.plain_name(x.rpartition(".")[2]), cell[1]) for x, cell in found.items()]
    images = next((value for name, value in named if name in (*columns.IMAGES, "file_name")), None)
    texts = [x for x in named if x[0] not in (*columns.IMAGES, "file_name", *columns.TOOLS)]
    turns: list[Turn] = []
    for role, (_, value) in zip(_roles(texts, not is_blank(images)), texts, strict=True):
        if _is_messages(value) or (isinstance(value, list) and is_conversation(value)):
            turns += to_turns(value, where)
        elif not is_blank(value):
            _add(turns, role, _content(value, where))
    if not (turns or is_blank(images)):
        turns = [{"role": "user", "content": DESCRIBE}]
    row = _assembled(turns, cells, images, folder, where)
    taken = {key for key, _ in found.values()} | set(cells.paths(cells.read))
    unread = tuple(str(x) for x in record if x not in taken and not is_blank(record[x]))
    read = tuple(dict.fromkeys((*found, *cells.paths(cells.read))))
    return row and replace(row, origin=replace(origin, columns=read, unread=unread))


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
