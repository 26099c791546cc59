"""Looks through a file of any size for access tokens, keys and private paths."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from qconvert.checkpoint.output.redaction import IN_HOME, TOKEN

_PIECE_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 13  # more than the longest path
_LENGTH_BYTES = 8


def find_secret(file: str, content: Path | bytes, known: Sequence[str]) -> str | None:
    """Says what the first one is. `known` are paths that must not be in it."""
    for text in _pieces(file, content):
        if TOKEN.search(text):
            return f"{file} holds an access token or a private key"
        for local in (*(x for x in known if x in text), *IN_HOME.findall(text)):
            return f"{file} holds {local}"
    return None


def _pieces(file: str, content: Path | bytes) -> Iterator[str]:
    """Of a safetensors file only the header is text."""
    with BytesIO(content) if isinstance(content, bytes) else content.open("rb") as opened:
        left = 1 << 62
        if file.endswith(".safetensors"):
            left = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
        before = b""
        while piece := opened.read(min(_PIECE_BYTES, left)):
            yield (before + piece).decode(errors="replace")
            before, left = piece[-_OVERLAP_BYTES:], left - len(piece)
