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
_QWEN_3_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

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
    **{f"{family}_vision": _QWEN_3_TOWER for family in _QWEN_3_FAMILIES},
}
# By family, the types of its text and vision sections where the family decides them.
_SECTION_TYPES: dict[str, tuple[str | None, str]] = {
    "gemma3": ("gemma3_text", "siglip_vision_model"),
    **{
        family: (None, f"{family}_vision")
        for family in ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", *_QWEN_3_FAMILIES)
    },
}
_USUAL_HEAD_SIZES = {
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "qwen3_next"], 256),
    **dict.fromkeys(["qwen3", "qwen3_vl_text", "glm4"], 128),
}
# The families that were looked up in the registry of each release of vLLM.
_IN_REGISTRY = (
    *("llama", "mistral", "mixtral", "phi", "phi3", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next"),
    *(*_QWEN_3_FAMILIES, "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3"),
    *("cohere", "glm4", "glm4_moe", "granite", "granitemoe", "nemotron", "olmo2", "olmoe"),
    *("starcoder2", "idefics3", "smolvlm", "llava", "llava_next"),
)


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


def is_in_registry(model_type: str) -> bool:
    return model_type in _IN_REGISTRY


def vision_section(config: Mapping[str, Any]) -> dict[str, Any]:
    return _section(config, "vision_config", 1)


def _section(config: Mapping[str, Any], key: str, index: int) -> dict[str, Any]:
    given = config.get(key)
    if not isinstance(given, dict):
        return {}
    decided = _SECTION_TYPES.get(str(config.get("model_type")), (None, None))[index]
    model_type = str(decided or given.get("model_type"))
    return {**SECTION_DEFAULTS.get(model_type, {}), **given, "model_type": model_type}


Renames = tuple[tuple[str, str], ...]

_HEAD = ("lm_head.", "language_model.lm_head.")
_DECODER = ("model.language_model.", "language_model.model.")
_QWEN_3_VL: Renames = (("model.visual.", "visual."), _HEAD, _DECODER)
_LLAVA: Renames = (
    _DECODER,
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    _HEAD,
)

# From each model's hf_to_vllm_mapper in vLLM 0.35. The first prefix that fits is replaced.
_SERVER_RENAMES: dict[str, Renames] = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl"], (*_QWEN_3_VL, ("model.", "language_model.model."))),
    **dict.fromkeys(_QWEN_3_FAMILIES, _QWEN_3_VL),
    **dict.fromkeys(["gemma3", "llava", "llava_next"], _LLAVA),
    **dict.fromkeys(["idefics3", "smolvlm"], ()),
}


def server_renames(config: Mapping[str, Any]) -> Renames | None:
    """How vLLM renames tensors, and entries of `ignore` and `targets`. None where not known."""
    if not has_vision(config):
        return ()
    return _SERVER_RENAMES.get(str(config.get("model_type")))


def likely_renames() -> Renames:
    return tuple(dict.fromkeys([*_QWEN_3_VL, *_LLAVA]))
