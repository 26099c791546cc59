"""Time `qconvert plan`, as a whole process, on the headers of full-size models.

.venv/bin/python scripts/bench_plan.py

The files are sparse and hold no data. The peer is a process that only lists the same headers with
the safetensors library.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qconvert.checkpoint.header import build_header
from qconvert.formats.schemes import TensorSpec

QWEN_72B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "vocab_size": 129280,
}
# By name: the config, and the options of `plan`. The last pads every expert.
CASES = {
    "Qwen2.5-72B": (QWEN_72B, ["--target", "h200"]),
    "DeepSeek-V3": (DEEPSEEK_V3, ["--target", "b200", "--scheme", "nvfp4", "--tp", "8"]),
    "the same with 576 experts of width 2000": (
        DEEPSEEK_V3 | {"n_routed_experts": 576, "moe_intermediate_size": 2000},
        ["--target", "b200", "--scheme", "nvfp4", "--tp", "8"],
    ),
}
_BIASES = {"gate": "e_score_correction_bias", **{f"{x}_proj": "bias" for x in "qkv"}}
LIST_HEADERS = """import sys, pathlib, safetensors
for shard in pathlib.Path(sys.argv[1]).glob('*.safetensors'):
    with safetensors.safe_open(shard, 'numpy') as file:
        [file.get_slice(name).get_shape() for name in file.keys()]"""

Shapes = Iterator[tuple[str, tuple[int, ...]]]


def _mlp(owner: str, hidden: int, width: int) -> Shapes:
    yield from ((f"{owner}.{name}_proj", (width, hidden)) for name in ("gate", "up"))
    yield f"{owner}.down_proj", (hidden, width)


def _block(config: dict[str, Any], layer: int) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    yield from ((f"{name}_layernorm", (hidden,)) for name in ("input", "post_attention"))
    if latent := config.get("kv_lora_rank"):
        yield "self_attn.q_a_layernorm", (config["q_lora_rank"],)
        yield "self_attn.kv_a_layernorm", (latent,)
        yield "self_attn.q_a_proj", (config["q_lora_rank"], hidden)
        yield "self_attn.q_b_proj", (heads * 192, config["q_lora_rank"])
        yield "self_attn.kv_a_proj_with_mqa", (latent + 64, hidden)
        yield "self_attn.kv_b_proj", (heads * 256, latent)
        yield "self_attn.o_proj", (hidden, heads * 128)
    else:
        keys = hidden // heads * config["num_key_value_heads"]
        yield from (
            (f"self_attn.{x}_proj", (hidden if x in "qo" else keys, hidden)) for x in "qkvo"
        )
    if layer < config.get("first_k_dense_replace", layer + 1):
        yield from _mlp("mlp", hidden, config["intermediate_size"])
        return
    yield "mlp.gate", (config["n_routed_experts"], hidden)
    for owner in ("shared_experts", *(f"experts.{e}" for e in range(config["n_routed_experts"]))):
        yield from _mlp(f"mlp.{owner}", hidden, config["moe_intermediate_size"])


def write_headers(folder: Path, config: dict[str, Any]) -> Path:
    """A shard for each block."""
    table = (config["vocab_size"], config["hidden_size"])
    shards: list[dict[str, tuple[int, ...]]] = [
        {"model.embed_tokens": table, "lm_head": table, "model.norm": table[1:]}
    ]
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        shards.append({f"model.layers.{layer}.{x}": shape for x, shape in _block(config, layer)})
    folder.mkdir()
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        specs = {f"{name}.weight": TensorSpec("BF16", shape) for name, shape in shapes.items()}
        for name, (rows, *_) in shapes.items():
            if bias := _BIASES.get(name.rpartition(".")[2]):
                specs[f"{name}.{bias}"] = TensorSpec("BF16", (rows,))
        header, _ = build_header(specs)
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(header)
            file.truncate(len(header) + sum(spec.nbytes for spec in specs.values()))
        weight_map |= dict.fromkeys(specs, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def best_seconds(*words: str) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    for name, (config, options) in CASES.items():
        with tempfile.TemporaryDirectory() as work:
            folder = write_headers(Path(work) / "model", config)
            index = json.loads((folder / "model.safetensors.index.json").read_text())
            ours = best_seconds("-m", "qconvert", "plan", str(folder), *options)
            listing = best_seconds("-c", LIST_HEADERS, str(folder))
        count = len(index["weight_map"])
        print(f"{name}: {count:,} tensors, {ours:.2f} s, {ours / listing:.1f} times listing them")


if __name__ == "__main__":
    main()
