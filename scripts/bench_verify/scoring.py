"""Whether a verification caught a fault, and said where. Only the first error counts."""

from typing import Any

Row = dict[str, Any]


def is_caught(verdict: str, message: str, places: list[str]) -> bool:
    """A file that cannot be read at all gives status 2, which counts only if it names that file."""
    return verdict == "fail" or (verdict == "refused" and any(x in message for x in places))


def is_traced(where: str, places: list[str], blocks: list[str]) -> bool:
    """It is the module, a tensor of it, the file or the key. Never the block around it.

    A location may also be a file and its key, as in `config.json: rope_theta`.
    """
    owner = where.rpartition(".")[0]
    return not {*where.split(": "), *[owner] * (owner not in blocks)}.isdisjoint(places)
