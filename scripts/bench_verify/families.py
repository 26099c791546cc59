"""What the generator knows of each family's tensors. It does not ask qconvert."""

from pathlib import Path
from typing import NamedTuple

from .files import read_json


class Family(NamedTuple):
    """Paths lie in a block. `widening` are the matrices whose rows meet the columns of `down`."""

    blocks: str
    readers: dict[str, tuple[str, ...]]  # of each norm
    widening: tuple[str, ...]
    down: str
    width_key: str
    is_transposed: bool = False  # its `weight` is `[in, out]`


FAMILIES = {
    "llama": Family(
        "model.layers",
        {
            "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
        },
        ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down_proj",
        "intermediate_size",
    ),
    "gpt_neox": Family(
        "gpt_neox.layers",
        {
            "input_layernorm": ("attention.query_key_value",),
            "post_attention_layernorm": ("mlp.dense_h_to_4h",),
        },
        ("mlp.dense_h_to_4h",),
        "mlp.dense_4h_to_h",
        "intermediate_size",
    ),
    "gpt2": Family(
        "transformer.h",
        {"ln_1": ("attn.c_attn",), "ln_2": ("mlp.c_fc",)},
        ("mlp.c_fc",),
        "mlp.c_proj",
        "n_inner",
        is_transposed=True,
    ),
}


def type_of(folder: Path) -> str:
    return read_json(folder / "config.json")["model_type"]


def family_of(folder: Path) -> Family:
    return FAMILIES[type_of(folder)]


def blocks_of(folder: Path) -> list[str]:
    config = read_json(folder / "config.json")
    layers = config.get("num_hidden_layers") or config["n_layer"]
    return [f"{family_of(folder).blocks}.{layer}" for layer in range(layers)]


def folder_of(model: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
    return Path(snapshot_download(model, allow_patterns=[*wanted, "merges.txt", "vocab.json"]))
