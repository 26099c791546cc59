"""Markdown in which names and messages stay text."""

import re
from collections.abc import Sequence

from qconvert.reports.text import printable

# An underscore between letters starts no emphasis. `@`, `#`, `:` and `www.` would become links.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~!$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)(?!\d\d[:Z])|(?<=www)\.")


def text(value: str) -> str:
    return _ACTIVE.sub(r"\\\g<0>", " ".join(printable(value).split()))


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    rule = ["---" if at < text_columns else "---:" for at in range(len(titles))]
    lines = [list(map(text, titles)), rule, *(list(map(text, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(language: str, content: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", content)), default=0))
    return f"{fence}{language}\n{printable(content).rstrip()}\n{fence}"
