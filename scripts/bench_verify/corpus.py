"""The sound checkpoints: who made each, how, and a target that serves it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLMC, MODELOPT, OURS, BY_HAND = "llm-compressor", "ModelOpt", "qconvert", "this script"
# Tiny random models, which `make` writes inside the corpus.
QWEN, MIXTRAL, DEEPSEEK = (f"references/{x}" for x in ("qwen3_moe", "mixtral", "deepseek_v3"))
VISION = "references/qwen2_5_vl"
UNROUTED = 11  # no token reaches this expert of DEEPSEEK


@dataclass(frozen=True)
class Sound:
    name: str
    maker: str
    method: str
    scheme: str
    target: str
    reference: str = SMOL
    tp: int = 1


# In the order of making: a quick one of each format first, then those that the faults go into.
_ALL = (
    Sound("hand-fp8-tensor", BY_HAND, "nearest", "quant_method fp8, per tensor", "sm90"),
    Sound("moe-hand-fp8-block", BY_HAND, "nearest", "quant_method fp8, blocks", "sm90", QWEN),
    Sound("lc-w4a16", LLMC, "nearest", "W4A16", "sm80"),
    Sound("lc-fp8-static-kv", LLMC, "nearest", "FP8, fp8 cache", "sm90"),
    Sound("lc-int8-asym", LLMC, "nearest", "W8A8, asymmetric inputs", "sm80"),
    Sound("mo-fp8-kv", MODELOPT, "nearest", "FP8, fp8 cache", "sm90"),
    Sound("mo-nvfp4", MODELOPT, "nearest", "NVFP4", "sm120"),
    Sound("mo-fp8", MODELOPT, "nearest", "FP8", "sm90"),
    Sound("lc-sq-gptq-int8", LLMC, "SmoothQuant, GPTQ", "W8A8", "sm80"),
    Sound("lc-gptq-fp8", LLMC, "GPTQ", "FP8_DYNAMIC", "sm90"),
    Sound("lc-sq-gptq-nvfp4", LLMC, "SmoothQuant, GPTQ", "NVFP4", "sm120"),
    Sound("moe-int8", OURS, "nearest", "int8", "sm80", MIXTRAL),
    Sound("moe-fp8", OURS, "nearest", "fp8-dynamic", "sm90", DEEPSEEK),
    Sound("moe-nvfp4", OURS, "nearest", "nvfp4", "sm120", QWEN),
    Sound("moe-lc-fp8", LLMC, "nearest", "FP8_DYNAMIC", "sm90", QWEN),
    Sound("vision-fp8", OURS, "nearest", "fp8-dynamic", "sm90", VISION),
    Sound("q-int8", OURS, "nearest", "int8", "sm120"),
    Sound("q-fp8", OURS, "nearest", "fp8-dynamic", "sm120"),
    Sound("q-nvfp4", OURS, "nearest", "nvfp4", "sm120"),
    Sound("q-nvfp4a16", OURS, "nearest", "nvfp4a16", "sm120"),
    Sound("q-fp8-block", OURS, "nearest", "fp8-block", "sm90"),
    Sound("q-nvfp4-padded-tp3", OURS, "padded, nearest", "nvfp4", "sm120", tp=3),
    Sound("q-int8-permuted", OURS, "permuted, smoothed, nearest", "int8", "sm80"),
    Sound("lc-fp8-dynamic", LLMC, "nearest", "FP8_DYNAMIC", "sm90"),
    Sound("lc-int8", LLMC, "nearest", "W8A8", "sm80"),
    Sound("lc-w8a16", LLMC, "nearest", "W8A16", "sm80"),
    Sound("lc-nvfp4a16", LLMC, "nearest", "NVFP4A16", "sm120"),
    Sound("lc-nvfp4", LLMC, "nearest", "NVFP4", "sm120"),
    Sound("lc-mixed", LLMC, "nearest", "NVFP4 and FP8_DYNAMIC", "sm120"),
    Sound("lc-sq-int8-static", LLMC, "SmoothQuant", "W8A8, static inputs", "sm80"),
)
SOUND = {sound.name: sound for sound in _ALL}


def reference_of(sound: Sound, corpus: Path) -> Path:
    if sound.reference != SMOL:
        return corpus / sound.reference
    from huggingface_hub import hf_hub_download

    names = ["config.json", "generation_config.json", "model.safetensors", "merges.txt"]
    names += ["special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
    for name in names:
        try:
            path = hf_hub_download(SMOL, name, local_files_only=True)
        except FileNotFoundError:
            path = hf_hub_download(SMOL, name)
    return Path(path).parent


def write_manifest(corpus: Path) -> None:
    made = [asdict(sound) for sound in _ALL if (corpus / sound.name).exists()]
    (corpus / "manifest.json").write_text(json.dumps(made, indent=2) + "\n")
