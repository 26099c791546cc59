"""What vLLM knows of each model family: whether it has a class, and how that renames tensors."""

from collections.abc import Mapping
from typing import Any

from qconvert.models.sections import has_vision

Renames = tuple[tuple[str, str], ...]  # a prefix, and what a server puts in its place
QWEN_3_FAMILIES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

# The families that were looked up in the registry of each release of vLLM.
IN_REGISTRY = (
    *("llama", "mistral", "mixtral", "phi", "phi3", "gemma", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next"),
    *(*QWEN_3_FAMILIES, "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3"),
    *("cohere", "glm4", "glm4_moe", "granite", "granitemoe", "nemotron", "olmo2", "olmoe"),
    *("starcoder2", "idefics3", "smolvlm", "llava", "llava_next"),
)

_HEAD = ("lm_head.", "language_model.lm_head.")
_DECODER = ("model.language_model.", "language_model.model.")
_QWEN_3_VL: Renames = (("model.visual.", "visual."), _HEAD, _DECODER)
_LLAVA: Renames = (
    _DECODER,
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    _HEAD,
)
LIKELY_RENAMES: Renames = tuple(dict.fromkeys([*_QWEN_3_VL, *_LLAVA]))

# From each model's hf_to_vllm_mapper in vLLM 0.35. The first prefix that fits is replaced.
_SERVER_RENAMES: dict[str, Renames] = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl"], (*_QWEN_3_VL, ("model.", "language_model.model."))),
    **dict.fromkeys(QWEN_3_FAMILIES, _QWEN_3_VL),
    **dict.fromkeys(["gemma3", "llava", "llava_next"], _LLAVA),
    **dict.fromkeys(["idefics3", "smolvlm"], ()),
}


def server_renames(config: Mapping[str, Any]) -> Renames | None:
    """How vLLM renames tensors, and entries of `ignore` and `targets`. None where not known."""
    if not has_vision(config):
        return ()
    return _SERVER_RENAMES.get(str(config.get("model_type")))
