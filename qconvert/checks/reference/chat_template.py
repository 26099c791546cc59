"""A chat template against the reference's, by the prompts that the two make.

Templates are reworded on purpose. So only what a model is told counts: each turn, whose it is, the
tools, the special tokens that mark them, and the opening of the reply.
"""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from qconvert.checks import template_worker
from qconvert.checks.static.side_files import SideFiles
from qconvert.errors import QconvertError
from qconvert.models.sections import has_vision

_Message = dict[str, Any]
_SYSTEM = "Speak as the keeper of Skerry Light would, and keep it under forty words."
_ASKED = [f"Request {x}: which of the Seven Boats came home before the tide turned?" for x in "ABC"]
_REPLIED = [f"Reply {x}: the Curlew did, with her nets torn and her lamp still lit." for x in "AB"]
_RESULT = "High water is at 06:41, and the Sound is calm."
_FUNCTION = {
    "name": "tide_table",
    "description": "Gives the next high water of a harbour",
    "parameters": {
        "type": "object",
        "properties": {"harbour_name": {"type": "string", "description": "Its name"}},
        "required": ["harbour_name"],
    },
}
_CALL = {"name": "tide_table", "arguments": {"harbour_name": "Port Ellery"}}
_CALL_ID = "call12345"  # Mistral's templates want nine characters
_PARTS = {
    **dict.fromkeys(_ASKED, "a user's turn"),
    **dict.fromkeys(_REPLIED, "an assistant's turn"),
    _SYSTEM: "the system turn",
    "tide_table": "the tools",
    "harbour_name": "a tool's parameters",
    "Port Ellery": "a tool call",
    _RESULT: "a tool's result",
}
_WORD = re.compile(r"/?\w+")  # with the slash of [/INST]
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "image_token", "boi_token")


class _Probe(NamedTuple):
    what: str
    messages: list[_Message]
    tools: list[_Message] | None = None


class _Prompt(NamedTuple):
    """A conversation as rendered with the generation prompt, and without it."""

    opened: str | None
    closed: str | None


def find_fault(ours: SideFiles, theirs: SideFiles, file: str) -> str | None:
    """What the template in `file` gets wrong, as the end of a sentence. None if it is reworded."""
    probes = list(_probes(has_vision(theirs.checkpoint.config)))
    template = theirs.templates.get(file) or next(iter(theirs.templates.values()))
    expected = _render(template, theirs, probes)
    if expected is None:
        message = f"the chat template of the reference {theirs.checkpoint.name} cannot be rendered"
        raise QconvertError(message, "download it again")
    found = _render(ours.templates[file], ours, probes)
    if found is None:
        return "never finishes"
    marks = [text for text, x in theirs.added_tokens.items() if x.get("special") and text.strip()]
    start, end = theirs.special_token("bos_token"), theirs.special_token("eos_token")
    for probe, mine, original in zip(probes, found, expected, strict=True):
        if fault := next(_faults(probe, mine, original, marks, start, end), None):
            return fault
    return None


def _probes(takes_images: bool) -> Iterator[_Probe]:
    texts = [_ASKED[0], _REPLIED[0], _ASKED[1], _REPLIED[1], _ASKED[2]]
    chat = [{"role": "user" if x in _ASKED else "assistant", "content": x} for x in texts]
    call = {"id": _CALL_ID, "type": "function", "function": _CALL}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "name": "tide_table", "tool_call_id": _CALL_ID, "content": _RESULT}
    tools = [{"type": "function", "function": _FUNCTION}]
    system = {"role": "system", "content": _SYSTEM}
    plain = [
        _Probe("a plain conversation", chat),
        _Probe("a system turn", [system, *chat]),
        _Probe("tools", chat[:1], tools),
        _Probe("tools with a system turn", [system, chat[0]], tools),
        _Probe("a tool call", [chat[0], calling, result], tools),
    ]
    yield from plain
    # Some templates for images read nothing but lists of parts.
    for what, messages, _ in plain[:2] if takes_images else ():
        turns = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        turns[-1]["content"].insert(0, {"type": "image"})
        yield _Probe(f"{what} with an image", turns)


def _render(template: str, files: SideFiles, probes: Sequence[_Probe]) -> list[_Prompt] | None:
    tokens = {key: text for key in _SPECIAL_TOKENS if (text := files.special_token(key))}
    requests = [
        [
            (x.tools and files.tool_template) or template,
            tokens | {"messages": x.messages, "tools": x.tools, "add_generation_prompt": opens},
        ]
        for x in probes
        for opens in (True, False)
    ]
    command = [sys.executable, "-P", template_worker.__file__]  # -P: its neighbours shadow nothing
    done = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    if done.returncode:
        return None
    texts = json.loads(done.stdout)
    return list(map(_Prompt, texts[::2], texts[1::2]))


def _faults(
    probe: _Probe,
    ours: _Prompt,
    theirs: _Prompt,
    marks: Collection[str],
    start: str | None,
    end: str | None,
) -> Iterator[str]:
    found, expected = ours.opened, theirs.opened
    # A template that takes no lists of parts prints them as Python does.
    if expected is None or "{'type': 'image'}" in expected:
        return
    if found is None:
        yield f"fails on {probe.what}"
        return
    for text, what in _PARTS.items():
        if text in expected and text not in found:
            yield f"leaves out {what}"
    if start and expected.startswith(start) and not found.lstrip().startswith(start):
        yield f"does not begin with {start!r:.40}"
    if start and found.startswith(2 * start) and not expected.startswith(2 * start):
        yield f"begins with {start!r:.40} twice"
    if probe.tools or not all(text in expected for text in (*_ASKED, *_REPLIED)):
        return
    mine, original = (_headers(x.removeprefix(start or "")) for x in (found, expected))
    if [x for x in mine if x in original and x != _SYSTEM] != [x for x in original if x != _SYSTEM]:
        yield "puts the turns in another order"
    rest = iter(_marked(found, marks))
    if lost := next((part for part in _marked(expected, marks) if part not in rest), None):
        yield f"leaves out {lost!r:.40}"
    yield from _confused_roles(mine, original)
    opening = found.rpartition(_ASKED[-1])[2]
    if expected != theirs.closed:
        header = mine[_REPLIED[0]]
        if found == ours.closed and not (header.strip() and header.strip() in opening):
            yield "leaves out the generation prompt"
        elif _is_taken_for(opening, original[_REPLIED[0]], original[_ASKED[1]]):
            yield "opens a user's turn in place of the reply"
    if end and found.rstrip().endswith(end) and not expected.rstrip().endswith(end):
        yield f"ends the prompt with {end!r:.40}"


def _marked(prompt: str, marks: Collection[str]) -> list[str]:
    text = prompt[prompt.index(_ASKED[0]) :]  # a default system prompt may come before
    parts = sorted((x for x in (*marks, *_ASKED, *_REPLIED) if x in text), key=len, reverse=True)
    return re.findall("|".join(map(re.escape, parts)), text)


def _headers(prompt: str) -> dict[str, str]:
    """For each turn's text, in the prompt's order, what stands between the last one and it."""
    turns = "|".join(map(re.escape, (_SYSTEM, *_ASKED, *_REPLIED)))
    pieces = re.split(f"({turns})", prompt)
    return dict(zip(pieces[1::2], pieces[::2], strict=False))


def _confused_roles(ours: dict[str, str], theirs: dict[str, str]) -> Iterator[str]:
    roles = {"user": _ASKED[1], "assistant": _REPLIED[0], "system": _SYSTEM}
    present = [(role, text) for role, text in roles.items() if text in theirs]
    for (role, text), (other, its_text) in permutations(present, 2):
        if _is_taken_for(ours[text], theirs[text], theirs[its_text]):
            yield f"gives the {role}'s turn as the {other}'s"
    asked, replied = _ASKED[1], _REPLIED[0]
    if ours[asked] == ours[replied] and theirs[asked] != theirs[replied]:
        yield "does not tell the user's turns from the assistant's"
    # A template may treat the first or the last turn apart.
    for text in (*_ASKED, *_REPLIED):
        own, other = (asked, replied) if text in _ASKED else (replied, asked)
        now, before = (_is_taken_for(x[text], x[own], x[other]) for x in (ours, theirs))
        if now and not before:
            yield f"gives {_PARTS[text]} to the other role"


def _is_taken_for(header: str, own: str, other: str) -> bool:
    """Whether it has a word that only the other role's header has, and none of its own role's."""
    words, mine, theirs = (set(_WORD.findall(x.casefold())) for x in (header, own, other))
    return bool(words & (theirs - mine)) and not words & (mine - theirs)
