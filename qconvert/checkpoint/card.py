"""What qconvert takes from a model card: the original model's name, and its licence."""

from pathlib import Path
from typing import Any

from qconvert.checkpoint.json_files import read_text
from qconvert.checkpoint.location import Location, is_spelled_as_hub_id
from qconvert.errors import QconvertError

CARD_FILE = "README.md"
ORIGINAL_CARD_FILE = "ORIGINAL_README.md"

_LARGEST_CARD = 1 << 20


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
    try:
        card = read_metadata(location.path(CARD_FILE)) if CARD_FILE in location.files else {}
    except QconvertError:
        return None
    named = card.get("base_model")
    name = named[0] if isinstance(named, list) and len(named) == 1 else named  # several: a merge
    is_copy = card.get("base_model_relation") in (None, "quantized")
    return name if is_copy and isinstance(name, str) and is_spelled_as_hub_id(name) else None
