"""Writes the defaults of transformers' config classes, so that `verify --static` need not load it.

Run it after raising the version of transformers: python scripts/config_defaults.py
"""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from qconvert.checks.static import config_values

FAMILIES = """
    llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next phi phi3 gemma gemma2 gemma3
    granite granitemoe olmo2 olmoe cohere glm4 glm4_moe deepseek_v2 deepseek_v3 starcoder2 nemotron
    qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe idefics3 smolvlm llava llava_next
"""
# Rules that the classes apply in code, when a file does not list `layer_types`.
RULES = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {"sliding_window_pattern": 6},
    **{
        x: {"full_attention_interval": 4}
        for x in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    },
}
DERIVED = ("layer_types", "qk_head_dim", "head_dim")


def row(config: Any) -> dict[str, Any]:
    declared = {field.name: field.default for field in fields(config)}
    content = config.to_dict()
    for key, value in list(content.items()):
        if key in DERIVED and declared.get(key) is None:
            del content[key]
        elif declared.get(key, 0) is None and value is not None and key != "rope_parameters":
            del content[key]  # worked out from other keys
        elif value is None and type(declared.get(key)) is int:  # a window that is switched off
            content[key] = declared[key]
    inner = {x: getattr(config, x).model_type for x in config_values.SECTIONS if hasattr(config, x)}
    return {
        "model_type": config.model_type,
        **inner,
        "tied": getattr(config, "tie_word_embeddings", None),
        "values": config_values.respelled(content) | RULES.get(config.model_type, {}),
    }


def table() -> str:
    rows = {}
    for family in FAMILIES.split():
        config = AutoConfig.for_model(family)
        rows[family] = row(config)
        for key in config_values.SECTIONS:
            if section := getattr(config, key, None):  # a new one: LLaVA changes its tower's
                rows[section.model_type] = row(type(section)())
    return "".join(json.dumps(rows[kind], sort_keys=True) + "\n" for kind in sorted(rows))


if __name__ == "__main__":
    Path(config_values.__file__).with_name("config_defaults.jsonl").write_text(table())
