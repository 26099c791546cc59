"""Looks each error text of the table up in the file that it names as its source.

.venv/bin/python scripts/check_error_texts.py FOLDER...

A source `vllm 0.36.0: config/model.py` is looked for as `vllm-0.36.0/vllm/config/model.py` and as
`vllm/config/model.py` in each FOLDER, which may thus be a site-packages. Exits with 1 if a file
lacks its text. Reports, and files that are in no FOLDER, are only counted.
"""

import argparse
import mmap
import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from qconvert import rules
from qconvert.checks.logs.condense import letters
from qconvert.checks.logs.patterns import longest_part

_FILE = re.compile(r"(?P<package>\S+) (?P<version>\S+): (?P<path>\S+)")
_BETWEEN_LITERALS = re.compile(r"""["']\s*\n\s*f?["']|\\n""")


@lru_cache(maxsize=1)
def _content(path: Path) -> bytes:
    return letters(_BETWEEN_LITERALS.sub(" ", path.read_text("utf-8")))


def _holds(path: Path, text: str) -> bool:
    """The code fills some words in, so a run of over half of them is enough."""
    words = longest_part(text).split()
    length = len(words) // 2 + 1
    runs = (" ".join(words[at : at + length]) for at in range(len(words) - length + 1))
    if path.suffix == ".py":
        return any(letters(x) in _content(path) for x in runs)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        return any(library.find(x.encode()) >= 0 for x in runs)


def _outcome(text: str, source: str, folders: Sequence[Path]) -> str:
    if not (named := _FILE.fullmatch(source)):
        return "from a public report" if "#" in source else "without a file"
    inside = f"{named['package']}/{named['path']}"
    release = f"{named['package']}-{named['version']}"
    for path in (x / start / inside for start in (release, "") for x in folders):
        if path.is_file():
            return "found" if _holds(path, text) else "NOT FOUND"
    return "in a file that is not here"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    folders = parser.parse_args().folders
    counts: Counter[str] = Counter()
    sources = {text: x for row in rules.logged_errors() for text, x in row.texts.items()}
    for text, source in sorted(sources.items(), key=lambda x: x[1]):
        counts[outcome := _outcome(text, source, folders)] += 1
        if outcome == "NOT FOUND":
            print(f"{source} lacks {text!r}")
    print(f"{len(sources)} texts:", ", ".join(f"{n} {x}" for x, n in counts.most_common()))
    sys.exit(bool(counts["NOT FOUND"]))


if __name__ == "__main__":
    main()
