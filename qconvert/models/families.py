"""What differs by model family, as data. A family that is not listed gets the defaults."""

from collections.abc import Mapping
from typing import Any

_GEMMA_3 = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262208,
}
_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_VIT = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
_IDEFICS_VIT = _VIT | {"hidden_size": 1152, "num_attention_heads": 16}
_QWEN_3_TOWER = {"depth": 27, "num_heads": 16, "hidden_size": 1152, "intermediate_size": 4304}
QWEN_3_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

# Published configs of vision models leave out what equals the default of transformers' class.
SECTION_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma3_text": _GEMMA_3,
    "llama": _LLAMA,
    "mistral": _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "siglip_vision_model": _VIT,
    "clip_vision_model": _VIT,
    "idefics3_vision": _IDEFICS_VIT,
    "smolvlm_vision": _IDEFICS_VIT,
    "qwen2_vl_vision": {"depth": 32, "num_heads": 16, "embed_dim": 1280},
    "qwen2_5_vl_vision": {"depth": 32, "num_heads": 16, "intermediate_size": 3420},
    **{f"{family}_vision": _QWEN_3_TOWER for family in QWEN_3_FAMILIES},
}
# By family, the types of its text and vision sections where the family decides them.
_SECTION_TYPES: dict[str, tuple[str | None, str]] = {
    "gemma3": ("gemma3_text", "siglip_vision_model"),
    **{
        family: (None, f"{family}_vision")
        for family in ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", *QWEN_3_FAMILIES)
    },
}
_USUAL_HEAD_SIZES = {
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "qwen3_next"], 256),
    **dict.fromkeys(["qwen3", "qwen3_vl_text", "glm4"], 128),
}


def has_vision(config: Mapping[str, Any]) -> bool:
    return bool(config.get("vision_config"))


def text_section(config: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's settings. Text models and the first Qwen-VL ones keep them at the top."""
    return _section(config, "text_config", 0) or dict(config)


def attention_head_size(text: Mapping[str, Any]) -> int | None:
    """From the decoder's settings. None for latent attention, or if they do not say."""
    size, hidden, heads = map(text.get, ("head_dim", "hidden_size", "num_attention_heads"))
    if text.get("kv_lora_rank"):
        return None
    if size is None:
        size = _USUAL_HEAD_SIZES.get(str(text.get("model_type")))
    if size is None and type(hidden) is int and type(heads) is int and heads > 0:
        size = hidden // heads
    return size if type(size) is int else None


def vision_section(config: Mapping[str, Any]) -> dict[str, Any]:
    return _section(config, "vision_config", 1)


def _section(config: Mapping[str, Any], key: str, index: int) -> dict[str, Any]:
    given = config.get(key)
    if not isinstance(given, dict):
        return {}
    decided = _SECTION_TYPES.get(str(config.get("model_type")), (None, None))[index]
    model_type = str(decided or given.get("model_type"))
    return {**SECTION_DEFAULTS.get(model_type, {}), **given, "model_type": model_type}
