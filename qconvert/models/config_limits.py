"""Values of a config that no model can have, found before anything is sized by them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.json_files import loosely
from qconvert.findings import Finding
from qconvert.models.sections import text_section

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "num_mtp_layers",
)

# The least and the most. Each limit is far beyond the largest published model.
_COUNTS = {
    **dict.fromkeys(["num_hidden_layers", "depth", "n_layer", "num_layers"], (1, 1 << 10)),
    **dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads"], (1, 1 << 12)),
    **dict.fromkeys(
        ["head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], (0, 1 << 14)
    ),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], (1, 1 << 12)),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], (1, 1 << 14)),
    **dict.fromkeys(["hidden_size", "embed_dim"], (1, 1 << 18)),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], (0, 1 << 18)),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], (0, 1 << 22)),
    "shared_expert_intermediate_size": (0, 1 << 22),
    **dict.fromkeys([*EXPERT_COUNTS, "n_shared_experts", "num_experts_per_tok"], (0, 1 << 16)),
    "vocab_size": (1, 1 << 24),
    "max_position_embeddings": (1, 1 << 30),
}
_NUMBERS = {
    **dict.fromkeys(["rms_norm_eps", "layer_norm_eps"], (0, 1)),
    **dict.fromkeys(["rope_theta", "rope_local_base_freq"], (1, 1e15)),
    "partial_rotary_factor": (0, 1),
    "factor": (1e-3, 1e6),
}
# For any other key, in any section: what building the model would count to, or allocate.
_MOST_BY_NAME = {
    r"(^|_)(n|num)_(\w+_)?(layers?|blocks?)$|^((en|de)coder_)?(layers|depths?)$": 1 << 10,
    r"(^|_)(n|num)_\w*(experts?|heads?|groups?|codebooks|streams)$|_heads$|_mult$": 1 << 16,
    r"^num_(labels|classes)$": 1 << 20,
    r"^d_|_(dim|rank|width|(hidden|vocab|intermediate|ffn)_size|positions)$|^n_(embd|inner)$": 1
    << 32,
}
_MOST_EXPERTS = 1 << 18
_NEVER_NULL = ("num_hidden_layers", "hidden_size", "vocab_size")
_NEVER_NONE = (*_NEVER_NULL, "n_layer", "rope_theta", "factor", "rms_norm_eps", "layer_norm_eps")
_OBJECTS = ("text_config", "vision_config", "rope_parameters", "rope_scaling")


def check_limits(config: Mapping[str, Any], allows_none: bool = False) -> Iterator[Finding]:
    """Some families write 0 or -1 for "none", and only building the model tells which."""
    text = text_section(config)
    inside = "text_config." if config.get("text_config") else ""
    faults = [
        *_wrong_kinds(config),
        *_out_of_range(text, inside, allows_none),
        *_out_of_range(loosely(config, "vision_config", dict), "vision_config.", allows_none),
    ] or list(_too_large(config, ""))
    for key, value, wanted in faults or _contradictions(text, inside):
        message = f"{key} in config.json is {value!r:.60}, not {wanted}"
        yield rules.finding("config-invalid", key, message)


_Fault = tuple[str, object, str]


def _wrong_kinds(config: Mapping[str, Any]) -> Iterator[_Fault]:
    if not isinstance(config.get("model_type", ""), str):
        yield "model_type", config.get("model_type"), "the name of a family"
    classes = config.get("architectures") or []
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        yield "architectures", classes, "a list of class names"
    for key in ("dtype", "torch_dtype"):
        if not isinstance(config.get(key), str | None):
            yield key, config[key], "the name of a type"
    for key in _OBJECTS:
        if not isinstance(config.get(key) or {}, dict):
            yield key, config[key], "an object"


def _out_of_range(section: Mapping[str, Any], prefix: str, allows_none: bool) -> Iterator[_Fault]:
    for key, value in section.items():
        if isinstance(value, dict) and ("rope" in key or "rope" in prefix):
            yield from _out_of_range(value, f"{prefix}{key}.", allows_none)
        limits = _COUNTS.get(key) or _NUMBERS.get(key)
        if limits is None or (value is None and key not in _NEVER_NULL):
            continue
        kinds, noun = ((int,), "whole number") if key in _COUNTS else ((int, float), "number")
        values = value if isinstance(value, list) and value else [value]  # one for each layer
        if allows_none and (values is value or key not in _NEVER_NONE or "vision" in prefix):
            values = [x for x in values if x not in (None, 0, -1)]
        if not all(type(x) in kinds and limits[0] <= x <= limits[1] for x in values):
            yield prefix + key, value, f"a {noun} from {limits[0]:,} to {limits[1]:,.0f}"


def _too_large(section: Mapping[str, Any], prefix: str) -> Iterator[_Fault]:
    for key, value in section.items():
        if isinstance(value, dict) and key.endswith(("_config", "_configs", "_cfg")):
            yield from _too_large(value, f"{prefix}{key}.")
        numbers = [x for x in (value if isinstance(value, list) else [value]) if type(x) is int]
        limits = (most for pattern, most in _MOST_BY_NAME.items() if re.search(pattern, key))
        if numbers and (most := next(limits, None)) and max(numbers) > most:
            yield prefix + key, value, f"within the limit of {most:,}"


def _contradictions(text: Mapping[str, Any], prefix: str) -> Iterator[_Fault]:
    counts = {key: value for key, value in text.items() if type(value) is int and value >= 0}
    heads, kv_heads = counts.get("num_attention_heads"), counts.get("num_key_value_heads")
    if heads and kv_heads and heads % kv_heads and not text.get("kv_lora_rank"):
        yield f"{prefix}num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads"
    if text.get("kv_lora_rank") and "qk_rope_head_dim" in text.keys() - counts.keys():
        yield f"{prefix}qk_rope_head_dim", text["qk_rope_head_dim"], "a whole number"
    experts = next(filter(None, map(counts.get, EXPERT_COUNTS)), 0)
    if experts * counts.get("num_hidden_layers", 1) > _MOST_EXPERTS:
        key = next(filter(counts.get, EXPERT_COUNTS))
        yield prefix + key, experts, f"within the limit of {_MOST_EXPERTS:,} in all layers"
    if experts > 1 and not 1 <= (chosen := counts.get("num_experts_per_tok", 1)) <= experts:
        yield f"{prefix}num_experts_per_tok", chosen, f"from 1 to the {experts} experts"
