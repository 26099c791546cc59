"""Whether a verification caught a fault, and said where."""

import re

from .cases import Row

LAYER = re.compile(r"model\.layers\.\d+")
# Other names for the same place: the server's fused matrices, and the head with its norm.
ALIASES = {
    r"[qkv]_proj$": "qkv_proj",
    r"(gate|up)_proj$": "gate_up_proj",
    r"^model\.norm$": "lm_head",
}


def lies_in(where: str, place: str) -> bool:
    """By whole words, so that layers.1 does not take in layers.12."""
    spellings = {place, *(re.sub(old, new, place) for old, new in ALIASES.items())}
    return any(re.search(rf"(?<!\w){re.escape(x)}(?!\w)", where) for x in spellings)


def blamed(row: Row) -> list[str]:
    """A long list of errors gets no credit for having the right place somewhere in it."""
    if row["verdict"] == "refused":
        return [row["message"]]
    places = [error["where"] for error in row["errors"]]
    return places if len(places) <= 2 else places[:1]


def caught(row: Row) -> bool:
    """A file that cannot be read at all gives status 2, which counts only if it names that file."""
    return row["verdict"] == "fail" or (row["verdict"] == "refused" and pinpointed(row))


def pinpointed(row: Row) -> bool:
    """It names the very module, file or key."""
    return any(lies_in(where, place) for where in blamed(row) for place in row["places"])


def named(row: Row) -> bool:
    """It names that, or its layer."""
    layers = [match[0] for place in row["places"] if (match := LAYER.match(place))]
    return pinpointed(row) or any(lies_in(where, x) for where in blamed(row) for x in layers)
