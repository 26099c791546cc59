"""A log's lines as the server wrote them, whatever was done to them on the way."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

Level = Literal["", "request", "info", "warning", "error"]
Row = tuple[int, str]


@dataclass(frozen=True)
class Line:
    """`text` is without its prefixes. A `request` line quotes what a client sent, or was sent."""

    number: int
    text: str
    worker: str = ""
    level: Level = ""
    has_prefix: bool = False


# A paste often loses the escape character, or spells it out.
_COLOUR = re.compile(
    r"(?:\x1b|\^\[|#033|\\(?:033|x1b|u001[bB]|e)|[\u241b\ufffd])\[[\d;?]{0,20}[A-Za-z]"
    r"|\[\d{1,2}(?:;\d{1,3}){0,5}m|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)"
)
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069"
    "\ud800-\udfff\ufeff\ufffd]"
)
_TYPOGRAPHY = {"\xa0": " ", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
_TYPOGRAPHIC = re.compile(f"[{''.join(_TYPOGRAPHY)}]")
_MARKUP = re.compile(
    r"</?(?:details|summary|pre|code|span|p|div|b)(?: [^<>]{0,200})?>|\\(?=[_\[\]*<>#])"
)
_BREAK = re.compile(r"\r|<br ?/?>")
_QUOTED = re.compile(r"^(?: {0,3}> ?){1,8}|^\u2502 ?")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|([nrt\"'/\\]))|#012")
_ESCAPED = {"n": "\r", "r": "\r", "t": " "}
_JSON_TEXTS = ("log", "message", "msg", "MESSAGE", "textPayload", "line", "title", "body")
_JSON_TRACES = ("exc_info", "exception", "stack_trace", "traceback")

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_LEVEL = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_PID = r"\([\w:. -]{0,60}pid=\d{1,10}[^()]{0,60}\)"
_VLLM_STAMP = rf"(?:{_LEVEL}) \d\d-\d\d {_TIME}"
_SGLANG_STAMP = rf"\[\d{{4}}-\d\d-\d\d {_TIME}(?: [A-Z_]{{2,8}}\d{{1,3}}){{0,6}}\]"
_PREFIX = re.compile(
    rf"""(?:
        (?P<worker>{_PID}|\[(?:rank|default)\d{{1,4}}\]:|\d{{1,3}}:(?=\ ))
      | (?P<vllm>{_LEVEL})\ \d\d-\d\d\ {_TIME}(?:\ \[?[\w./-]{{1,200}}:\d{{1,6}}\[?\])?
      | (?P<sglang>{_SGLANG_STAMP.replace(" ", "[ ]")})
      | \[?(?P<glog>[IWEF])\d{{3,4}}\ {_TIME}[^\]]{{0,200}}\]
      | (?:[-|]\ )?\[?(?P<level>{_LEVEL})\b\ {{0,4}}\]?(?::[\w.]{{1,80}}:|:|\ [-|])?
      | (?P<outer>\d{{4}}-\d\d-\d\dT{_TIME}(?:Z|[+-]\d\d:?\d\d)?)(?:\ std(?:out|err)\ [FP])?
      | \[?\d{{4}}[-/]\d\d[-/]\d\d\ {_TIME}(?:\ ?[+-]\d\d:?\d\d|\ UTC)?\]?
        (?:\ -\ (?!{_LEVEL})[\w.]{{1,80}}(?=\ -))?          # Python's logging, with a name
      | [A-Z][a-z]{{2}}\ [ \d]?\d\ {_TIME}                  # the journal's time,
      | (?:[\w.-]{{1,64}}\ )?[\w.@-]{{1,64}}\[\d{{1,8}}\]:  # and its host and unit
      | [A-Za-z][\w.-]{{0,64}}\ {{1,40}}\|(?=\ |$)          # docker compose
      | \[[\w /.:@-]{{1,160}}\]:?(?=\ |$)                   # a pod, or any other tag
    )\ ?""",
    re.X,
)
_MOST_PREFIXES = 10
_LEVELS: dict[str, Level] = {"D": "info", "I": "info", "W": "warning"}
# Where a record starts within a line: after a progress bar, or in a paste without line ends.
_RECORD = re.compile(rf"{_PID}|\[rank\d{{1,4}}\]:|{_VLLM_STAMP}|{_SGLANG_STAMP}")
_REQUEST = re.compile(
    r"Received request|Request \S{1,100} details|Generated response|\b(?:Receive|Finish): obj="
    r"|\b[Pp]rompt: ['\"]|Dumping (?:input data|scheduler output)"
)
_ALARM = re.compile(r"Traceback|[Ee]xception|[Ee]rror|[Ff]ailed|out of memory|timeout")
_HARMLESS = re.compile(
    r"(?:\S{1,300}:\d{1,6}: )?\w{0,40}Warning: |[Ww]arning:|warnings\.warn|Ignore import error"
    r"|Setup Custom allreduce failed"
    r"|Error retrieving safetensors|Cannot use FA version"  # logged like errors, but survived
)

_NEW_LINE = re.compile(
    r"Traceback \(|File \"|During handling|The above exc|```|[\w.]{1,100}(?:Error|Exception)(?::|$)"
)
_LIKELY_NEW_LINE = re.compile(r"\s|[\w./-]{1,100}(?: \w{1,20})? {0,3}: |Killed|Bus error|[#$|+=]")
_WRAP_WIDTHS = range(40, 301)
_NEIGHBOURS = 8


def lines_of(passages: Iterable[tuple[int, str]]) -> Iterator[Line]:
    rows = [
        (number, _QUOTED.sub("", text).rstrip())
        for first, passage in passages
        for number, raw in enumerate(passage.replace("\0", "").split("\n"), first)
        for text in _decoded(raw.rstrip("\r"))
    ]
    for number, text in _unwrapped(rows):
        yield from _records(number, text)


def _decoded(raw: str) -> list[str]:
    text = _COLOUR.sub("", _from_json(raw) or _unescaped(raw))
    text = _MARKUP.sub("", _BREAK.sub("\r", text))
    text = _INVISIBLE.sub("", _COLOUR.sub("", html.unescape(text)))
    text = _TYPOGRAPHIC.sub(lambda found: _TYPOGRAPHY[found[0]], text)
    return text.replace("\t", " ").replace("\n", "\r").rstrip("\r").split("\r")


def _from_json(raw: str) -> str | None:
    """The text in a line of docker's, the journal's or a structured logger's."""
    start = raw.find('{"', 0, 100)
    if start < 0 or _split_prefix(0, raw[:start]).text.strip():
        return None
    with suppress(ValueError, RecursionError):
        fields = json.loads(raw[start:].rstrip(", "))
        keys = (*_JSON_TEXTS, *_JSON_TRACES)
        text = "\n".join(x.rstrip("\n") for key in keys if isinstance(x := fields.get(key), str))
        level = str(fields.get("levelname") or fields.get("level")).upper()
        if text and re.fullmatch(_LEVEL, level) and not _RECORD.search(text):
            return "\n".join(f"{level}: {x}" for x in text.split("\n"))
        return text
    return None


def _unescaped(raw: str) -> str:
    """What a harmless line quotes stays in that line, or it would look like an error."""
    if "\\" not in raw and "#012" not in raw:
        return raw
    first = _split_prefix(0, _COLOUR.sub("", re.split(r"\\n|#012", raw, maxsplit=1)[0]))
    if first.level == "request" or (first.level in ("info", "warning") and _is_one_record(raw)):
        return raw
    return _ESCAPE.sub(
        lambda x: chr(int(x[1], 16)) if x[1] else _ESCAPED.get(x[2] or "n", x[2]), raw
    )


def _is_one_record(raw: str) -> bool:
    return len(re.findall(f"{_VLLM_STAMP}|{_SGLANG_STAMP}", raw)) < 2


def _unwrapped(rows: list[Row]) -> Iterator[Row]:
    """Joins what a terminal or an editor has wrapped. The longest line nearby gives the width."""
    lengths = [len(text) for _, text in rows]

    def near(at: int) -> slice:
        return slice(max(0, at - _NEIGHBOURS), at + _NEIGHBOURS + 1)

    def is_full(at: int) -> bool:
        width, after = max(lengths[near(at)]), rows[at + 1][1]
        has_no_room = lengths[at] + 1 + len(after.lstrip().partition(" ")[0]) > width
        if not (after and lengths[at] and width in _WRAP_WIDTHS and has_no_room):
            return False
        return not (_NEW_LINE.match(after) or _starts_with_prefix(after) or "```" in rows[at][1])

    full = [at + 1 < len(rows) and is_full(at) for at in range(len(rows))]
    parts: list[str] = []
    for at, (number, text) in enumerate(rows):
        if not parts:
            first = number
        parts.append(text)
        if full[at]:
            wrapped = [
                x for x, is_so in zip(lengths[near(at)], full[near(at)], strict=True) if is_so
            ]
            width, after = max(lengths[near(at)]), rows[at + 1][1]
            # A terminal cuts every line at the same column, even within a word.
            if lengths[at] == width and wrapped.count(width) >= max(2, 0.7 * len(wrapped)):
                continue
            if not _LIKELY_NEW_LINE.match(after) and (len(wrapped) > 1 or not after[0].isupper()):
                parts.append(" ")
                continue
        yield first, "".join(parts)
        parts = []


def _starts_with_prefix(text: str) -> bool:
    """`[core.py:12]` alone is the end of one."""
    return bool(_PREFIX.match(text)) and not re.match(r"\[[\w./-]{1,200}:\d|\d{1,3}: ", text)


def _records(number: int, text: str) -> Iterator[Line]:
    if _split_prefix(number, text[:400]).level == "request" and not _RECORD.search(
        text[-200:], 100
    ):
        yield _split_prefix(number, text)
        return
    start = 0
    for found in _RECORD.finditer(text):
        before = _split_prefix(number, text[start : found.start()])
        if before.text.strip() and not before.text.endswith("()"):  # as Ray names an actor
            yield before
            start = found.start()
    yield _split_prefix(number, text[start:])


def _split_prefix(number: int, text: str) -> Line:
    at, worker, level, is_sglangs = 0, "", "", False
    for _ in range(_MOST_PREFIXES):
        indent = len(text[at : at + 8]) - len(text[at : at + 8].lstrip())
        if not (found := _PREFIX.match(text, at + indent)):
            break
        at, is_sglangs = found.end(), is_sglangs or bool(found["sglang"])
        worker += found["worker"] or ""
        # A level in front of a time or a worker is a collector's, which only knows the stream.
        is_collected = found["outer"] or found["worker"] or found["sglang"]
        level = found["vllm"] or found["glog"] or found["level"] or ("" if is_collected else level)
    rest = text[at:]
    return Line(number, rest, worker, _level(level, rest, is_sglangs), at > 0)


def _level(stated: str, text: str, is_sglangs: bool) -> Level:
    """SGLang states none."""
    start = text[:200]
    if _REQUEST.search(start):
        return "request"
    if _HARMLESS.match(start.lstrip()):
        return "warning"
    if stated:
        return _LEVELS.get(stated[0], "error")
    is_news = is_sglangs and ("server_args=" in start or not _ALARM.search(start))
    return "info" if is_news or " NCCL INFO " in start else ""
