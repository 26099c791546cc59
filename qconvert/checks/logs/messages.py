"""Lines put together as messages: an exception with its traceback, a warning, a paragraph."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Literal

from qconvert.checks.logs.lines import Line

# `plain` is the output of a program that states no level, and `prose` what a person wrote.
Kind = Literal["exception", "error", "plain", "prose", "warning", "info", "request"]

_FRAME = re.compile(r'File "?[^"\s][^"]{0,400}?(?:", line \d+|:\d+, in )')
_TRACEBACK = "Traceback (most recent call"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_NAME = r"(?:[a-z_]\w{0,60}\.){0,8}"
_EXCEPTION = re.compile(
    rf"{_NAME}(?:\w{{1,60}}(?:Error|Exception|Interrupt)|Exception|SystemExit)"
    r"(?:\(\w+\))?(?:: |:?$)"
)
_ANY_CLASS = re.compile(rf"{_NAME}[A-Z][a-z]+[A-Z]\w{{1,60}}: |[a-z_]+\.{_NAME}[A-Z]\w{{1,60}}: ")
_SOURCE = re.compile(
    r"raise [\w.]+(?:\(|$| from)|assert \S|except[ :]|(?:-+>|\u2771) +\d|\d+ +\u2502"
)
_RAISE = re.compile(r'raise ([\w.]+)\( ?f?"(.+)')
_BETWEEN_STRINGS = re.compile(r'" f?"|"\)?$')
_NO_CODE = re.compile(r"[\s^~.]*$|\.\.\.<\d")
# A paste without line ends has its frames and its exception in one line.
_IN_TRACEBACK = re.compile(rf" (?=File \"|{_NAME}\w{{1,60}}(?:Error|Exception): )")
_PROSE = re.compile(r"(?:^|[ (])(?:I|I'm|I've|[Mm]y|[Ww]e) [a-z]|^#{1,6} |^- \[[ xX]\]")
_REST_OF_REPORT = re.compile(
    r"(?i)\$ |(?:\w+=\S* )*(?:vllm|sglang|docker|python3?) (?:serve|run|-m) |collecting env"
    r"|(?:gpu[ \d,]*|gpu models.*|os|model|command|environment|(?:vllm|sglang|python|pytorch)"
    r"(?: version)?) *:"
)
_MOST_LINES = 80
_MOST_FRAMES = 120
_INNERMOST = 5
_INSTALLED_IN = re.compile(r'[^"\s]{0,300}-packages(?=/)')


@dataclass
class Message:
    """`frames` holds the traceback's places and source lines, the innermost last.

    `is_chained` says that it was raised while the exception before it was handled.
    """

    kind: Kind
    lines: list[Line]
    frames: tuple[str, ...] = ()
    is_chained: bool = False

    @property
    def number(self) -> int:
        return self.lines[0].number

    @property
    def worker(self) -> str:
        return self.lines[0].worker

    @cached_property
    def text(self) -> str:
        return "\n".join(x.text.strip() for x in self.lines)

    @cached_property
    def files(self) -> list[str]:
        """The frames outside torch, which only passes on what its caller got wrong.

        The environment's folder is left out, since people name it after a server or a model.
        """
        files = (x for x in self.frames if x.startswith("File") and "/torch/" not in x)
        return [_INSTALLED_IN.sub("", x) for x in files]

    @property
    def innermost(self) -> str:
        """The error and its last frames. Those before them are the same for most errors."""
        return "\n".join([*self.files[-_INNERMOST:], *(x.text for x in self.lines[:2])])


@dataclass
class _Worker:
    """Where one process is in its output, which is interleaved with that of the others."""

    frames: deque[str] = field(default_factory=lambda: deque(maxlen=_MOST_FRAMES))
    in_traceback: bool = False
    awaits_source: bool = False
    is_chained: bool = False
    is_ignored: bool = False
    open: Message | None = None
    last: Line | None = None  # of the traceback


def messages_of(lines: Iterable[Line]) -> list[Message]:
    lines = [part for line in lines for part in _frames_apart(line)]
    has_fences, is_fenced = any("```" in x.text[:20] for x in lines), False
    workers: defaultdict[str, _Worker] = defaultdict(_Worker)
    messages: list[Message] = []
    last, is_after_prefix = "", False
    for line in lines:
        if not line.has_prefix and "```" in line.text:
            is_fenced ^= line.text.count("```") % 2 == 1
            line = replace(line, text=re.sub(r"```(?:\w{1,12}$)?", "", line.text))
            for worker in workers.values():
                worker.open = None
        text = line.text.strip()
        # The rest of a wrapped line has no prefix, and belongs to the worker of the last one.
        is_new = text.startswith((_TRACEBACK, "File ")) or _EXCEPTION.match(text)
        last = line.worker if line.has_prefix or (is_new and not is_after_prefix) else last
        is_after_prefix = line.has_prefix and not text
        is_prose = not (line.has_prefix or is_fenced) and bool(has_fences or _PROSE.search(text))
        if message := _take(workers[last], line, is_prose):
            messages.append(message)
    if not any(x.kind == "exception" for x in messages):
        messages += filter(None, map(_cut_off, workers.values()))
    return messages


def _cut_off(worker: _Worker) -> Message | None:
    """A paste may end within a traceback. If its last frame raises, that is the error."""
    source = takewhile(lambda x: not _FRAME.match(x), reversed(worker.frames))
    code = " ".join(reversed(list(source)))
    if raised := _RAISE.match(code):
        text = f"{raised[1]}: {_BETWEEN_STRINGS.sub('', raised[2])}"
    else:
        text = "AssertionError" if code.startswith("assert ") else ""
    is_in_frame = any(map(_FRAME.match, worker.frames))
    if not (text and is_in_frame and worker.last):
        return None
    return _exception(worker, replace(worker.last, text=text))


def _frames_apart(line: Line) -> Iterator[Line]:
    has_frames = line.level != "request" and _FRAME.search(line.text[:600])
    for text in _IN_TRACEBACK.split(line.text) if has_frames else [line.text]:
        if text.strip() or not has_frames:
            yield line if text is line.text else replace(line, text=text)


def _take(worker: _Worker, line: Line, is_prose: bool) -> Message | None:
    """Gives the message that the line starts, if it starts one."""
    text = line.text.strip().lstrip("|+ ").strip("`*")
    if line.level == "info" or line.level == "warning" or line.level == "request":
        worker.open = None
        return Message(line.level, [line])
    if not text:
        if worker.open and worker.open.kind != "exception":
            worker.open = None
        return None
    if _EXCEPTION.match(text) or (worker.in_traceback and _ANY_CLASS.match(text)):
        return _exception(worker, replace(line, text=text))
    if _is_traceback(worker, line, text):
        worker.open, worker.last = None, line
        before = text.partition(_TRACEBACK)[0]  # such as "Exception in worker: its reason"
        is_said = _TRACEBACK in text and before and not worker.is_ignored
        return Message("error", [replace(line, text=before)]) if is_said else None
    worker.in_traceback = False
    kind: Kind = "prose" if is_prose else "error" if line.level else "plain"
    if worker.open and len(worker.open.lines) < _MOST_LINES and _continues(worker.open, line, kind):
        worker.open.lines.append(line)
        return None
    worker.open = Message(kind, [line])
    return worker.open


def _continues(message: Message, line: Line, kind: Kind) -> bool:
    start = line.text[:200].strip()
    if message.kind != "exception" and message.kind == kind:
        return True
    if _PROSE.search(start) or _REST_OF_REPORT.match(start):
        return False
    if message.kind == "exception":
        return message.lines[0].has_prefix or not line.has_prefix
    return kind == "plain" and not line.has_prefix


def _is_traceback(worker: _Worker, line: Line, text: str) -> bool:
    """Notes a frame or its source, whose strings are of errors that need not have been raised."""
    if text.startswith("Exception ignored"):
        worker.is_ignored = True
    elif text.startswith(_CHAINED):
        worker.is_chained = True
    elif _TRACEBACK in text:
        worker.frames.clear()
        worker.in_traceback, worker.awaits_source = True, False
    elif _FRAME.match(text):
        worker.frames.append(text[:400])
        worker.in_traceback = worker.awaits_source = True
    elif _NO_CODE.match(text):
        return worker.in_traceback
    elif _SOURCE.match(text) or (
        worker.in_traceback and (worker.awaits_source or line.text[0] == " " or '"' in text[:2])
    ):
        worker.frames.append(text[:400])
        worker.awaits_source = False
    else:
        return False
    return True


def _exception(worker: _Worker, line: Line) -> Message:
    frames = tuple(worker.frames)
    if " " not in line.text and frames and frames[-1].startswith("assert "):
        line = replace(line, text=f"{line.text.rstrip(':')}: {frames[-1]}")  # all that it says
    kind: Kind = "warning" if worker.is_ignored else "exception"
    message = Message(kind, [line], frames, worker.is_chained)
    worker.frames.clear()
    worker.in_traceback = worker.awaits_source = worker.is_chained = worker.is_ignored = False
    worker.open = message if kind == "exception" else None
    return message
