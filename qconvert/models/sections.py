"""The sections of a config.json, as the file spells them."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from qconvert.checkpoint.json_files import loosely

DRAFT_LAYERS = "transformer_layer_config"  # in the format of the speculators library


def has_vision(config: Mapping[str, Any]) -> bool:
    return bool(_served_part(config).get("vision_config"))


def text_section(config: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's settings. Text models and the first Qwen-VL ones keep them at the top."""
    part = _served_part(config)
    inside = (loosely(part, key, dict) for key in ("text_config", "decoder_config", DRAFT_LAYERS))
    return dict(next(filter(None, inside), part))


def _served_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a model that also speaks, a server runs only the half that writes text."""
    return loosely(config, "thinker_config", dict) or config


def with_values(config: Mapping[str, Any], values: Mapping[str, int]) -> dict[str, Any]:
    """A key is a path with dots, or else one of the decoder's, which some configs hold twice."""
    changed = deepcopy(dict(config))
    for key, value in values.items():
        *path, leaf = key.split(".")
        nested: Any = changed
        for section in path or ["text_config"]:
            nested = nested.get(section) if isinstance(nested, dict) else None
        if isinstance(nested, dict):
            nested[leaf] = value
        if not path and (leaf in changed or not isinstance(nested, dict)):
            changed[leaf] = value
    return changed


def architectures_in(config: Mapping[str, Any], default: str = "") -> tuple[str, ...]:
    return tuple(map(str, loosely(config, "architectures", list))) or (default,)
