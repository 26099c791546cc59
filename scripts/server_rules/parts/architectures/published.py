"""Make a tiny model's config look like a published one.

vLLM's classes are written for the published checkpoints, whose configs have keys that
transformers' defaults lack. Any value that lets the class be built will do.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedConfig


def _first_sparse(config: Any) -> int:
    return int(config.mlp_layer_types.index("sparse"))


def _hidden(config: Any) -> int:
    return int(config.hidden_size)


# For a key that vLLM has asked for. Any other is the decoder's, or None.
_VALUES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(
        ["conv_dim", "block_dim", "embed_dim", "output_dim", "width", "n_embd"], _hidden
    ),
    "layers": lambda x: x.num_hidden_layers,
    "heads": lambda x: x.num_attention_heads,
    "ls_init_value": lambda _: 0.1,
    "gate_activation": lambda _: "sigmoid",
    "pixel_hidden_size": lambda x: x.vision_config.hidden_size,
    **dict.fromkeys(["use_rope2d", "use_temporal_conv", "norm_after_topk"], lambda _: True),
    "moe_layer_start_index": lambda _: [1, 1],
    "moe_layer_end_index": lambda x: [x.text_config.num_hidden_layers - 1] * 2,
    "moe_num_experts": lambda x: [x.text_config.moe_num_experts] * 2,
    "moe_layer_interval": lambda _: 1,
    "vision_feature_layer": lambda _: -1,
    "layer_norm_epsilon": lambda _: 1e-5,
    **dict.fromkeys(["score_func", "scoring_func"], lambda _: "sigmoid"),
    **dict.fromkeys(["n_group", "topk_group"], lambda _: 1),
    **dict.fromkeys(["mhc", "mla_use_nope"], lambda _: True),
    **dict.fromkeys(["num_nextn_predict_layers", "num_shared_experts"], lambda _: 0),
    **dict.fromkeys(["spatial_conv_size", "temporal_conv_size", "mlp_ratio"], lambda _: 2),
    "topk_method": lambda _: "noaux_tc",
    "zero_expert_type": lambda _: "identity",
    "activation_function": lambda _: "swiglu",
    "position_embedding_type": lambda _: "rope",
    "layernorm_epsilon": lambda _: 1e-5,
    "projector_hidden_act": lambda _: "gelu",
    "n_inner": lambda x: x.intermediate_size,
    "n_layer": lambda x: x.num_hidden_layers,
    "image_size": lambda _: 224,
    "head_dim": lambda x: x.hidden_size // x.num_attention_heads,
    "rotary_dim": lambda x: x.head_dim // 2,
    "first_k_dense_replace": _first_sparse,
    "expert_hidden_dim": lambda x: x.moe_intermediate_size,
    "deepstack_visual_indexes": lambda _: [],
    "hybrid_layer_pattern": lambda x: [int("sliding" in kind) for kind in x.layer_types],
    "swa_head_dim": lambda x: x.head_dim,
    "swa_num_attention_heads": lambda x: x.num_attention_heads,
    "swa_num_key_value_heads": lambda x: 2 * x.num_key_value_heads,
    "sliding_window_size": lambda x: x.sliding_window,
}
# By `model_type`, the keys whose absence vLLM does not report as such.
_SET: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "inkling_text": {"local_layer_ids": []},
    "cohere_compass_text": {"tie_word_embeddings": True},
    "cohere_compass": {"tie_word_embeddings": True},
    "step3p5": {"architectures": ["Step3p5ForCausalLM"], "num_attention_groups": 2}
    | {"num_key_value_heads": 2, "moe_num_experts": 4, "moe_top_k": 2, "moe_layers_enum": "1,2,3"}
    | {"per_layer_config": {}, "num_sliding_attention_heads": None}
    | {"moe_router_activation": "sigmoid", "use_moe_router_bias": True, "need_fp32_gate": True},
    "kimi_linear": {"mla_use_nope": True},
    "qwen4_exp_text": {"output_gate_type": "sigmoid"},
}


def as_published(config: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {
        key: as_published(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in copy.deepcopy(config).items()
    }
    if "sparse" in (kinds := result.get("mlp_layer_types") or []):
        result["first_k_dense_replace"] = kinds.index("sparse")
    if result.get("model_type") == "mimo_v2_flash":
        result["moe_layer_freq"] = [int(kind == "sparse") for kind in kinds]
        result["swa_v_head_dim"] = result["v_head_dim"]
    if result.get("model_type") == "kimi_linear":
        result["linear_attn_config"] = _linear_attention(result)
    return result | _SET.get(str(result.get("model_type")), {})


def _linear_attention(config: Mapping[str, Any]) -> dict[str, Any]:
    kinds = list(enumerate(config["layer_types"], 1))
    return {
        "kda_layers": [layer for layer, kind in kinds if kind == "linear_attention"],
        "full_attn_layers": [layer for layer, kind in kinds if kind != "linear_attention"],
        "head_dim": config["linear_head_dim"],
        "num_heads": config["linear_num_heads"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }


def supply_key(error: AttributeError) -> bool:
    """Give the config's class the key that `error` is about. False if it is about no key."""
    owner, key = error.obj, error.name
    if not (key and isinstance(owner, PreTrainedConfig)) or hasattr(type(owner), key):
        return False
    if re.search(r"(^|_)config$", key):  # a whole section cannot be made up
        return False
    flat = getattr(owner.get_text_config(), key, None)  # some published configs have no sections
    setattr(type(owner), key, _VALUES[key](owner) if key in _VALUES else flat)
    return True
