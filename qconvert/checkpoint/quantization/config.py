"""Where a model's config holds its `quantization_config`."""

from collections.abc import Mapping
from typing import Any

_CONFIG_KEYS = ("quantization_config", "compression_config")


def find(config: Mapping[str, Any]) -> Any:
    """The raw quantization config of a model's config, or None."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def without(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's config with no quantization config, at the top or in its text section."""
    kept = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = without(kept["text_config"])
    return kept


def method_of(raw: Mapping[str, Any]) -> str:
    return str(raw.get("quant_method")).lower().replace("_", "-")
