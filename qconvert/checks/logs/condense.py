"""The parts of a log that are worth a close reading, found in one pass and in bounded memory."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from string import ascii_letters, digits
from typing import IO

_BLOCK_BYTES = 1 << 16
# Reading a line closely costs about as much as this many of its bytes do.
_LINE_COST = 100
_HEAD_COST = 1 << 20  # a log of up to some 4,000 lines is read whole
_MOST_COST = 8 << 20
_TAIL_BLOCKS = 4
_BLOCKS_FOR_A_PHRASE = 8  # after that it is no news
_MOST_SHAPES = 1 << 18

_PROMPT = re.compile(rb"prompt: |Receive: obj=")  # it may have any words, and tells nothing
_DIGITS = b"\0" + digits.encode()  # and the NULs of UTF-16, as PowerShell saves a log
_LETTERS = bytes(x if chr(x) in f"{ascii_letters}!" else 32 for x in range(256)).lower()


@dataclass
class Condensed:
    """Each passage has its first line's number. `is_cut` says that some had to be left out."""

    passages: list[tuple[int, str]] = field(default_factory=list)
    is_cut: bool = False


def letters(text: str) -> bytes:
    """What is left of a text however it is wrapped, quoted or escaped."""
    return b"".join(_words(text.encode(errors="replace")))


def condense(stream: IO[bytes], phrases: Iterable[str]) -> Condensed:
    """The start, the end, and each block in which a new kind of line has one of `phrases`."""
    wanted = dict(map(_wanted, phrases))
    found: Counter[bytes] = Counter()
    seen: set[int] = set()
    kept: list[tuple[int, bytes]] = []
    passed: deque[tuple[int, bytes]] = deque(maxlen=_TAIL_BLOCKS)
    number, cost, is_cut = 1, 0, False
    for block in _blocks(stream):
        shapes = set(block.translate(None, _DIGITS).splitlines())
        new = [x for x in shapes if hash(x) not in seen and not _PROMPT.search(x, 0, 300)]
        if len(seen) < _MOST_SHAPES:
            seen.update(map(hash, new))
        telling = _phrases_in(b" ".join(new), wanted) if cost >= _HEAD_COST else []
        for phrase in telling:
            found[phrase] += 1
            if found[phrase] == _BLOCKS_FOR_A_PHRASE:
                del wanted[phrase]
        is_cut |= bool(telling) and cost >= _MOST_COST
        if cost < _HEAD_COST or (telling and cost < _MOST_COST):
            taken = [*list(passed)[-1:], (number, block)]  # a traceback may start in the last one
            cost += sum(len(x) + _LINE_COST * x.count(b"\n") for _, x in taken)
            kept += taken
            passed.clear()
        else:
            passed.append((number, block))
        number += block.count(b"\n")
    return Condensed([(at, x.decode(errors="replace")) for at, x in (*kept, *passed)], is_cut)


def _words(text: bytes) -> list[bytes]:
    return text.translate(_LETTERS, _DIGITS).split()


@cache
def _wanted(phrase: str) -> tuple[bytes, set[bytes]]:
    """In a log, the first word may be joined to a colour code or an escaped line end."""
    return letters(phrase), set(_words(phrase.encode())[1:])


def _phrases_in(text: bytes, wanted: dict[bytes, set[bytes]]) -> list[bytes]:
    """Looking up words rules out most phrases, at a fraction of the cost of searching for each."""
    words = _words(text)
    present, joined = set(words), b"".join(words)
    return [phrase for phrase, needs in wanted.items() if needs <= present and phrase in joined]


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """They end where a line does. A longer line is cut at a sentence, or failing that anywhere."""
    rest = b""
    while piece := stream.read(_BLOCK_BYTES):
        block = rest + piece
        if len(block) >= _BLOCK_BYTES:
            ends = (block.rfind(x, -_BLOCK_BYTES) + len(x) for x in (b"\n", b"\r", b"\\n", b". "))
            end = next((x for x in ends if x > 1), len(block))
            block, rest = block[:end], block[end:]
            yield block
        else:
            rest = block
    if rest:
        yield rest
