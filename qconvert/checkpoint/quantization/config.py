"""Where a model's config holds its `quantization_config`."""

from collections.abc import Mapping
from typing import Any

from qconvert.checkpoint.json_files import loosely

_SECTIONS = ("text_config", "transformer_layer_config")  # the second is a draft model's
_CONFIG_KEYS = ("quantization_config", "compression_config")


def find(config: Mapping[str, Any]) -> Any:
    """The raw quantization config of a model's config, or None."""
    inside = (loosely(config, key, dict).get("quantization_config") for key in _SECTIONS)
    nested = next(filter(None, inside), None)
    return config.get("quantization_config") or nested or config.get("compression_config")


def find_object(config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if there is none, or it is of another type."""
    return raw if isinstance(raw := find(config), dict) else {}


def without(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config with no quantization config, at the top or in its text section."""
    kept = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    return kept | {x: without(kept[x]) for x in _SECTIONS if isinstance(kept.get(x), dict)}


def method_of(raw: Mapping[str, Any]) -> str:
    return str(raw.get("quant_method")).lower().replace("_", "-")
