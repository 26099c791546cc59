"""The model card, for the one thing that qconvert takes from it: the original model's name."""

from qconvert.checkpoint.json_files import read_text
from qconvert.checkpoint.location import Location, is_spelled_as_hub_id
from qconvert.errors import QconvertError

_CARD_FILE = "README.md"
_LARGEST_CARD = 1 << 20


def base_model(location: Location) -> str | None:
    """The Hub id of the one model that the card says this is a quantized copy of."""
    if _CARD_FILE not in location.files:
        return None
    from huggingface_hub.repocard import metadata_load
    from yaml import YAMLError

    try:
        path = location.path(_CARD_FILE)
        read_text(path, _LARGEST_CARD)
        card = metadata_load(path) or {}
    except (QconvertError, YAMLError, ValueError, RecursionError):  # no server reads the card
        return None
    named = card.get("base_model")
    name = named[0] if isinstance(named, list) and len(named) == 1 else named  # several: a merge
    is_copy = card.get("base_model_relation") in (None, "quantized")
    return name if is_copy and isinstance(name, str) and is_spelled_as_hub_id(name) else None
