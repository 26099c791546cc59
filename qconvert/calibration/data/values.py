"""What a cell holds: nothing, words, or a list or an object that was saved as a string."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

# Chinese, Japanese and Thai put no spaces between words.
_WORD = re.compile(r"[\u0e00-\u0e7f]{1,4}|[\u3040-\u9fff]{1,2}|\S+")
_WITHIN_A_WORD = re.compile(r"[A-Za-z]{2}|\d{2}")
# A field of an unknown name is a label, and may stay unread, if it has fewer words than this.
SENTENCE = 6
PHRASE = 3  # the same, where it could be a part that the row lacks
# NumPy prints no commas between an array's items, and an inner one as `array([...], dtype=object)`.
_PRINTED = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[]})])(?P<gap>\s++(?=['"{[]|array\())?"""
    r"|array(?=\()|,\s*+dtype=\w++"
)
_LONGEST_LITERAL = 1 << 22  # Python's parser needs hundreds of times its input's size


def is_blank(value: object) -> bool:
    if isinstance(value, float):  # pandas has NaN for a missing cell, and `json.dumps` writes it so
        return math.isnan(value)
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def unpacked(value: Any) -> Any:
    """A list or an object from a CSV's cell: in JSON, or as pandas prints it. Else `value`."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(value) < _LONGEST_LITERAL:
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(_with_commas(value.strip()))))
    return value


def _with_commas(printed: str) -> str:
    return _PRINTED.sub(lambda x: (x["item"] or "") + "," * bool(x["gap"]), printed)


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from strings_in(inner)


def holds(value: object, text: str) -> bool:
    """Whether one string in it has `text`, as whole words: 14 does not hold 4."""
    text = text.strip()
    return not text or any(_has_as_words(x, text) for x in strings_in(value))


def _has_as_words(whole: str, text: str) -> bool:
    at = whole.find(text)
    while at >= 0:
        end = at + len(text)
        edges = whole[max(0, at - 1) : at] + text[0], text[-1] + whole[end : end + 1]
        if not any(map(_WITHIN_A_WORD.fullmatch, edges)):
            return True
        at = whole.find(text, end)
    return False


def has_words(value: object, count: int) -> bool:
    """Whether one string in it has so many: a sentence, as against a label or an id."""
    return any(len(_WORD.findall(text[:1000])) >= count for text in strings_in(value))


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
