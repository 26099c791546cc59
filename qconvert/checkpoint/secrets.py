"""Looks through a file of any size for access tokens, keys and private paths."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from qconvert.checkpoint.public import IN_HOME, TOKEN
from qconvert.errors import QconvertError

_PIECE_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 13  # more than the longest path
_LENGTH_BYTES = 8
_TAKE_IT_OUT = "take that out, or remove the file"


def refuse_secrets(file: str, content: Path | bytes, known: Sequence[str]) -> None:
    """`known` are paths that must not be in it."""
    for text in _pieces(file, content):
        if TOKEN.search(text):
            raise QconvertError(f"{file} holds an access token or a private key", _TAKE_IT_OUT)
        for local in (*(x for x in known if x in text), *IN_HOME.findall(text)):
            raise QconvertError(f"{file} holds {local}", _TAKE_IT_OUT)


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
