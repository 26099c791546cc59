"""Finds an error text of the table in a message, however that is wrapped, quoted or spaced."""

import re
from functools import cache

from qconvert.checks.logs.condense import letters

_HOLE = re.compile(r"(\.\.\.|\{\w+(?::d)?\})")
_NOISE = r"""[\s'"`*\\]"""
_SPACING = f"{_NOISE}{{0,40}}+"
_NUMBER, _WORD = r"\d{1,12}", r"\w(?:[\w./-]{0,200}\w)?"
_MOST_SKIPPED = 300
_SHORT = 12  # a text of fewer letters could be the end of another word


@cache
def longest_part(text: str) -> str:
    return max((x.strip() for x in _HOLE.split(text)[::2]), key=len)


@cache
def key_of(text: str) -> bytes:
    """A message that lacks these letters cannot match, which spares most patterns the compiling."""
    return letters(longest_part(text))


def shown(text: str) -> str:
    """For a reader, to whom the names of its values mean nothing."""
    return re.sub(r"\{\w+\}", "...", re.sub(r"\{\w+:d\}", "N", text))


@cache
def pattern(text: str) -> re.Pattern[str]:
    """`...` skips some text, `{name}` takes a word, and `{name:d}` a number.

    Nothing is tried twice, so the time is linear. A value can hold no space, no quote and no
    other character that a shell would act on, and it cannot start as an option does.
    """
    pieces, before = [r"(?<![a-z])"] * (len(text) < _SHORT), ""
    for part in filter(str.strip, _HOLE.split(text)):
        if part == "...":
            before = f".{{0,{_MOST_SKIPPED}}}?"
            continue
        if _HOLE.fullmatch(part):
            name, _, kind = part[1:-1].partition(":")
            piece = f"(?P<{name}>{_NUMBER if kind else _WORD})"
        else:
            piece = _SPACING.join(map(re.escape, re.sub(_NOISE, "", part)))
        pieces.append(f"(?>{before}{piece})" if before else piece)
        before = _SPACING
    return re.compile("".join(pieces), re.I | re.S | re.A)
