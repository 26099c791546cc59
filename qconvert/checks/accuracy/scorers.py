"""The ways of `--score` to tell a right reply from a wrong one."""

import json
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import regex

from qconvert.calibration.data.values import unpacked


class Scorer(NamedTuple):
    """`read` turns one accepted answer into what `matches` takes, or raises ValueError with why."""

    read: Callable[[Any], Any]
    matches: Callable[[str, Any], bool]


# Text.

_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2044", "''\"\"-/")
_WRAPPED = regex.compile(r"(\*\*|[*`\"'])(.+)\1")
# In these scripts, words run together, or take their particles without a space.
_UNSPACED = "".join(
    rf"\p{{scx={x}}}"
    for x in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
)
_IN_A_WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}--[\p{{M}}]]]"


def _text(answer: object) -> str:
    if isinstance(answer, Mapping | list | bytes):
        raise ValueError("is not a text")
    if isinstance(answer, float) and answer.is_integer():  # pandas has made floats of the column
        answer = int(answer)
    return str(answer)


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN_MARKS).split())


def _bare(text: str) -> str:
    """Without a final full stop, and without quotes or emphasis around it all."""
    text, before = _tidy(text), ""
    while text != before:
        before, text = text, text.rstrip(".。।").rstrip() or text
        text = (found[2].strip() if (found := _WRAPPED.fullmatch(text)) else "") or text
    return text


def _as_words(answer: object) -> Callable[[str], object]:
    text = _bare(_text(answer))
    is_choice = len(text) == 1 and "A" <= text <= "Z"  # or the article would be the choice A
    text = text if is_choice else text.casefold()
    before, after = (
        edge * bool(regex.match(_IN_A_WORD, x, regex.V1))
        for edge, x in ((f"(?<!{_IN_A_WORD})", text[0]), (f"(?!{_IN_A_WORD})", text[-1]))
    )
    # 4 is no more in 3.4, 4,000, 1/4 or -4 than it is in 42.
    before += r"(?<!\d[.,/]|(?<![\w.])\.|(?<![\w)-])-)" * text[0].isdigit()
    after += r"(?![.,/]\d)" * text[-1].isdigit()
    pattern = regex.compile(before + regex.escape(text) + after, regex.V1)
    return lambda reply: pattern.search(reply if is_choice else reply.casefold())


# Numbers.

# 0,125 has a decimal comma, and must not be read as 125.
_DIGITS = r"(?:(?!0)\d{1,3}(?:,\d{2,3})*,\d{3}(?!\d)|\d+)"
_NUMBER = regex.compile(
    r"(?<![A-Za-z\d^_])(?P<sign>(?<![)\]%-])-)?(?:\p{Sc} ?(?P<sign>-)?)?"
    rf"(?:(?:(?P<whole>\d+) )?(?P<above>\d+) ?/ ?(?P<below>0*[1-9]\d*)(?![\d/]|\.\d)"
    rf"|(?P<plain>(?:{_DIGITS}(?:\.\d+)?|(?<!\.)\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?))"
    r"(?P<percent> ?%| per ?cent\b)?"
)
_MARKED = regex.compile(
    r"\\boxed\s*(?P<braces>\{(?P<number>(?:[^{}]++|(?&braces))*+)\})"
    r"|####[ \t]*(?P<number>[^\p{L}\n]*\d[^\p{L}\n]*)$",
    regex.MULTILINE,
)
_SPELLINGS = (
    (r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac\s*\{(-?\d+)\}\s*\{(\d+)\}", r"\1/\2"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"\\(?=[$%])|\^\{[^{}]*\}|[²³¹⁰-⁹]", ""),
)
_RELATIVE_ERROR = 1e-9  # a float in the file is not quite the decimal that was typed


class _Number(NamedTuple):
    value: Fraction
    is_percent: bool


def _numbers(text: str) -> list[_Number]:
    """Those of the last part that is marked as the answer, or else all."""
    if marked := list(_MARKED.finditer(text)):
        text = marked[-1]["number"]
    for spelled, plain in _SPELLINGS:
        text = regex.sub(spelled, plain, text)
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN_MARKS).replace("\u2013", "-")
    return list(map(_value, _NUMBER.finditer(text)))


def _value(found: regex.Match[str]) -> _Number:
    if found["plain"]:
        value = Fraction(found["plain"].replace(",", ""))
    else:
        value = int(found["whole"] or 0) + Fraction(int(found["above"]), int(found["below"]))
    return _Number(-value if found["sign"] else value, bool(found["percent"]))


def _one_number(answer: object) -> _Number:
    text = "" if isinstance(answer, bool | Mapping | list) else _text(answer)
    found = _numbers(text)
    if regex.fullmatch(r"\s*(\(.*\)|.*\d-)\s*", text) or len(found) != 1:  # as accountants write -5
        raise ValueError("is not one number, written like -1234.5 or -1,234.5")
    return found[0]


def _is_number(reply: str, answer: _Number) -> bool:
    """50% is both 50 and 0.5."""
    try:
        said = _numbers(reply)[-1]
    except (IndexError, ValueError):  # there is none, or it has thousands of digits
        return False
    shares = [x.value / (100 if x.is_percent else 1) for x in (said, answer)]
    return _is_close(said.value, answer.value) or _is_close(shares[0], shares[1])


def _is_close(said: Fraction, answer: Fraction) -> bool:
    if said.denominator == answer.denominator == 1:
        return said == answer
    return abs(said - answer) <= abs(answer) * Fraction(_RELATIVE_ERROR)


# JSON.

_FENCED = regex.compile(r"```(?:json\w*)?(.*?)(?:```|\Z)", regex.DOTALL | regex.IGNORECASE)


def _json_values(text: str) -> Iterator[Any]:
    """The whole text, and the fenced blocks, last first."""
    for part in (text, *reversed(_FENCED.findall(text))):
        with suppress(ValueError, RecursionError):
            yield json.loads(part)


def _embedded(text: str) -> Iterator[Any]:
    """The objects and lists among other words, but not those inside them."""
    end = 0
    for opening in regex.finditer(r"[{\[]", text):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(text, opening.start())
                yield value


def _json(answer: Any) -> Any:
    if not isinstance(answer, str):
        return json.loads(json.dumps(answer, default=str))
    for value in _json_values(answer):
        return value
    if isinstance(printed := unpacked(answer), str):  # pandas writes an object as Python prints it
        raise ValueError("is not JSON")
    return printed


def _is_json(reply: str, answer: Any) -> bool:
    alike = [x for x in _embedded(reply) if type(x) is type(answer)]
    for said in (*_json_values(reply), *reversed(alike)):
        return _is_same(said, answer)
    return False


def _is_same(said: Any, answer: Any) -> bool:
    """As Python's ==, but true is not 1."""
    if isinstance(said, dict) and isinstance(answer, dict):
        return said.keys() == answer.keys() and all(_is_same(said[x], answer[x]) for x in said)
    if isinstance(said, list) and isinstance(answer, list):
        return len(said) == len(answer) and all(map(_is_same, said, answer))
    return isinstance(said, bool) == isinstance(answer, bool) and said == answer


SCORERS = {
    "exact": Scorer(
        lambda answer: _bare(_text(answer)).casefold(),
        lambda reply, answer: _bare(reply).casefold() == answer,
    ),
    "contains": Scorer(_as_words, lambda reply, find: bool(find(_tidy(reply)))),
    "number": Scorer(_one_number, _is_number),
    "json": Scorer(_json, _is_json),
}
