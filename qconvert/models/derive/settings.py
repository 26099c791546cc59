"""The settings of a built config, by section."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from qconvert.models.blueprint import Settings

# Each family has its own names for these, and its config class knows them.
_COMMON_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings", "num_experts_per_tok"),
)


def config_sections(config: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from config_sections(value, f"{prefix}{key}.")


def read_settings(config: Any) -> dict[str, Settings]:
    found = {}
    for prefix, section in config_sections(config, ""):
        inner = {key for key, x in vars(section).items() if isinstance(x, PreTrainedConfig)}
        values = {key: x for key, x in section.to_dict().items() if key not in inner}
        known = {x.name for x in fields(section)} | {*inspect.signature(type(section)).parameters}
        theta = getattr(section, "default_theta", None)
        found[prefix] = Settings(values, sorted(known), dict(section.attribute_map), theta)
    return found


def config_of(network: nn.Module, name: str) -> Any:
    config = getattr(network.get_submodule(name), "config", None)
    is_config = isinstance(config, PreTrainedConfig)
    return config if is_config else config_of(network, name.rpartition(".")[0])


def common_settings(config: Any) -> dict[str, Any]:
    settings = {key: x for key, x in config.to_dict().items() if not key.endswith("_config")}
    for key in _COMMON_KEYS:
        with suppress(Exception):  # it is absent, or differs from layer to layer
            settings[key] = getattr(config, key)
    return settings


def takes_audio(network: Any) -> bool:
    """Some classes have an audio tower only if their config has a section for it."""
    sections = [x for _, x in config_sections(network.config, "") if hasattr(x, "audio_config")]
    return (
        any(x.audio_config for x in sections) if sections else "audio" in network.input_modalities
    )


def encoded_width(config: Any) -> int:
    if not config.is_encoder_decoder:
        return 0
    return (getattr(config, "encoder_config", None) or config).hidden_size
