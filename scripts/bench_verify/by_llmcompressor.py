"""Checkpoints made by llm-compressor."""

from pathlib import Path
from typing import Any

from .corpus import Sound
from .files import narrow_to_bf16
from .samples import SEQ_LEN, token_rows

KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
WITHOUT_DATA = ("lc-fp8-dynamic", "lc-int8", "lc-nvfp4a16", "moe-lc-fp8")
ROUTERS = r"re:.*mlp\.gate$"


def group(preset: str, targets: str = "Linear", **changes: dict[str, Any]) -> dict[str, Any]:
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, [targets]).model_dump()
    return scheme | {part: scheme[part] | change for part, change in changes.items()}


def recipe(name: str) -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    def nearest(*groups: dict[str, Any], **options: Any) -> Any:
        named = {f"group_{index}": scheme for index, scheme in enumerate(groups)}
        return QuantizationModifier(config_groups=named, ignore=["lm_head"], **options)

    def gptq(preset: str) -> Any:
        # Ten times the usual damping, for a Hessian from so few tokens.
        return GPTQModifier(targets="Linear", scheme=preset, ignore=["lm_head"], dampening_frac=0.1)

    def smooth(strength: float) -> Any:
        return SmoothQuantModifier(smoothing_strength=strength)

    by_64 = {"group_size": 64}  # 128 does not divide the hidden size
    static = {"dynamic": False, "strategy": "tensor", "observer": "static_minmax"}
    recipes = {
        "lc-w4a16": lambda: [nearest(group("W4A16", weights=by_64))],
        "lc-w8a16": lambda: [nearest(group("W8A16", weights=by_64 | {"strategy": "group"}))],
        "lc-fp8-static-kv": lambda: [nearest(group("FP8"), kv_cache_scheme=KV_CACHE)],
        "lc-int8-asym": lambda: [nearest(group("W8A8", input_activations={"symmetric": False}))],
        "lc-nvfp4": lambda: [nearest(group("NVFP4"))],
        "lc-mixed": lambda: [
            nearest(
                group("NVFP4", "re:.*(gate|up)_proj$"),
                group("FP8_DYNAMIC", "re:.*(q|k|v|o|down)_proj$"),
            )
        ],
        # One int8 scale cannot span the outliers in inputs that SmoothQuant does not reach.
        "lc-sq-int8-static": lambda: [
            smooth(0.8),
            nearest(
                group("W8A8", "re:.*(q|k|v|gate|up)_proj$", input_activations=static),
                group("W8A8", "re:.*(o|down)_proj$"),
            ),
        ],
        "lc-gptq-fp8": lambda: [gptq("FP8_DYNAMIC")],
        "lc-sq-gptq-int8": lambda: [smooth(0.8), gptq("W8A8")],
        "lc-sq-gptq-nvfp4": lambda: [smooth(0.5), gptq("NVFP4")],
    }
    return recipes[name]()


def make(sound: Sound, source: Path, output: Path) -> None:
    from datasets import Dataset
    from llmcompressor import model_free_ptq, oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if sound.name in WITHOUT_DATA:
        ignore = ["lm_head", "model.embed_tokens", *[ROUTERS] * sound.name.startswith("moe")]
        model_free_ptq(source, output, scheme=sound.scheme, ignore=ignore, device="cpu")
        return
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    rows = token_rows(tokenizer, 8)
    data = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in rows]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list(data),
        recipe=recipe(sound.name),
        num_calibration_samples=len(rows),
        max_seq_length=SEQ_LEN,
        shuffle_calibration_samples=False,
    )
    # Some in shards, for the faults of an index.
    shard_size = "40MB" if "GPTQ" in sound.method else "5GB"
    model.save_pretrained(output, save_compressed=True, max_shard_size=shard_size)
    tokenizer.save_pretrained(output)
    narrow_to_bf16(output, keep=("global_scale",))
