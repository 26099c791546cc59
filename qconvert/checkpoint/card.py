"""What a model card tells: the original model's name, its licence, and who wrote the card."""

import hashlib
import re
from pathlib import Path
from typing import Any

from qconvert.checkpoint.json_files import read_text
from qconvert.checkpoint.location import Location, is_spelled_as_hub_id
from qconvert.errors import QconvertError

CARD_FILE = "README.md"
ORIGINAL_CARD_FILE = "ORIGINAL_README.md"

_LARGEST_CARD = 1 << 20
_MARK = b"<!-- Written by qconvert."
_SEAL = re.compile(rb"<!-- sha256 of this card: ([0-9a-f]{64}) -->\n?")


def sealed(card: bytes) -> bytes:
    """With its own checksum, so that an edit shows wherever the card is copied to."""
    return card + f"<!-- sha256 of this card: {hashlib.sha256(card).hexdigest()} -->\n".encode()


def seal_of(card: bytes) -> bytes | None:
    """The checksum of the text as it was written, whatever has become of that."""
    return seal[1] if (seal := _SEAL.search(card)) else None


def is_marked(card: bytes) -> bool:
    """It began as ours, and nobody has claimed it by removing the line that says so."""
    return _MARK in card


def is_unedited(card: bytes) -> bool:
    """False for the first release's cards too, which have no checksum."""
    seal = _SEAL.search(card)
    return seal is not None and sealed(card[: seal.start()]) == card


def read_metadata(path: Path) -> dict[str, Any]:
    """Empty if it cannot be read: no server reads the card."""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK
    from yaml import YAMLError, safe_load

    try:
        header = REGEX_YAML_BLOCK.search(read_text(path, _LARGEST_CARD).removeprefix("\ufeff"))
        metadata = safe_load(header[2]) if header else None
    except (QconvertError, YAMLError, ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def base_model(location: Location) -> str | None:
    """The Hub id of the one model that the card says this is a quantized copy of."""
    name, relation = parent_model(location)
    return name if relation in (None, "quantized") else None


def parent_model(location: Location) -> tuple[str | None, object]:
    """The Hub id of the one model that the card says this was made from, and how."""
    try:
        card = read_metadata(location.path(CARD_FILE)) if CARD_FILE in location.files else {}
    except QconvertError:
        card = {}
    named = card.get("base_model")
    name = named[0] if isinstance(named, list) and len(named) == 1 else named  # several: a merge
    is_named = isinstance(name, str) and is_spelled_as_hub_id(name)
    return name if is_named else None, card.get("base_model_relation")
