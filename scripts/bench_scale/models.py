"""Writes a random checkpoint with a large model's shapes, holding none of it in memory.

.venv/bin/python -m scripts.bench_scale.models FOLDER dense-16
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qconvert.checkpoint.header import build_header
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.read import INDEX_FILE
from qconvert.formats.schemes import TensorSpec

_SHARED = {"hidden_size": 4096, "head_dim": 128, "tie_word_embeddings": False, "dtype": "bfloat16"}
_SHARED |= {"max_position_embeddings": 8192, "bos_token_id": 1, "eos_token_id": 2}
# Llama-3-8B's, half of each of its widths, Qwen3-235B-A22B's and Qwen3-30B-A3B's.
SHAPES: dict[str, dict[str, Any]] = {
    "dense": {
        "model_type": "llama",
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "half": {
        "model_type": "llama",
        "hidden_size": 2048,
        "vocab_size": 64128,
        "intermediate_size": 7168,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "moe_intermediate_size": 1536,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
    },
}
SHAPES["a3b"] = SHAPES["moe"] | {"hidden_size": 2048, "moe_intermediate_size": 768}
SHAPES["a3b"] |= {"num_attention_heads": 32}
_CLASSES = {"llama": "LlamaForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
_SHARD_BYTES = 2 * 10**9
_POOL = (1 << 26) + 1  # values. Odd, so that rows do not repeat; drawing them all takes too long


def specs_of(config: Any) -> dict[str, TensorSpec]:
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {name: tuple(x.shape) for name, x in state.items()}
    for name in [x for x in shapes if x.endswith("experts.down_proj")]:
        owner, (count, hidden, width) = name.rpartition(".")[0], shapes.pop(name)
        del shapes[f"{owner}.gate_up_proj"]
        for expert in range(count):
            shapes |= {f"{owner}.{expert}.{x}_proj.weight": (width, hidden) for x in ("gate", "up")}
            shapes[f"{owner}.{expert}.down_proj.weight"] = hidden, width
    return {name: TensorSpec("BF16", shape) for name, shape in shapes.items()}


def _as_bits(values: torch.Tensor) -> np.ndarray:
    return values.bfloat16().view(torch.uint16).numpy()


def write_model(folder: Path, name: str, **changes: int) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    import tiny

    kind, _, layers = name.partition("-")
    config = AutoConfig.for_model(**_SHARED | SHAPES[kind] | changes, num_hidden_layers=int(layers))
    config.architectures = [_CLASSES[config.model_type]]
    shards: list[dict[str, TensorSpec]] = [{}]
    for tensor, spec in specs_of(config).items():
        if sum(x.nbytes for x in shards[-1].values()) + spec.nbytes > _SHARD_BYTES:
            shards.append({})
        shards[-1][tensor] = spec
    torch.manual_seed(0)
    pool, at = _as_bits(0.02 * torch.randn(_POOL)), 0
    weight_map: dict[str, str] = {}
    tiny.make_tokenizer().save_pretrained(folder)
    for number, specs in enumerate(shards, start=1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weight_map |= dict.fromkeys(specs, shard)
        with (folder / shard).open("wb") as file:
            file.write(build_header(specs)[0])
            for spec in specs.values():
                left = spec.size
                if len(spec.shape) == 1:  # a norm
                    left -= file.write(_as_bits(1 + 0.1 * torch.randn(left)).data) // 2
                while left:
                    count = file.write(pool[at : at + left].data) // 2
                    at, left = (at + count) % _POOL, left - count
    write_json(folder / INDEX_FILE, {"metadata": {}, "weight_map": weight_map})
    config.save_pretrained(folder)


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), sys.argv[2])
