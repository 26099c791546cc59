"""Checkpoints made by llm-compressor."""

from pathlib import Path
from random import Random
from typing import Any

import torch

from .families import family_of, type_of
from .samples import SEQ_LEN, token_rows
from .sound import Recipe

KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
PRESETS = {
    "int8": "W8A8",
    "fp8-dynamic": "FP8_DYNAMIC",
    "fp8-tensor-static": "FP8",
    "nvfp4": "NVFP4",
    "nvfp4a16": "NVFP4A16",
}


def _group(scheme: str) -> dict[str, Any]:
    from compressed_tensors.quantization import preset_name_to_scheme

    preset, _, rest = scheme.partition("-g")
    group = preset_name_to_scheme(PRESETS.get(scheme, preset.upper()), ["Linear"]).model_dump()
    if rest:
        size, _, asym = rest.partition("-")
        group["weights"] |= {"strategy": "group", "group_size": int(size), "symmetric": not asym}
    return group


def _modifiers(recipe: Recipe, source: Path) -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
    from llmcompressor.modifiers.transform.awq.mappings import AWQMapping

    rng, steps = Random(recipe.seed), []
    # It has mappings of its own for Llama, with v and up.
    known = {} if type_of(source) == "llama" else family_of(source).readers
    pairs = [(f"re:.*{norm}$", [f"re:.*{x}$" for x in readers]) for norm, readers in known.items()]
    if "smoothquant" in recipe.method:
        mappings = [[readers, norm] for norm, readers in pairs] or None
        strength = round(rng.uniform(0.3, 0.8), 2)
        steps.append(SmoothQuantModifier(smoothing_strength=strength, mappings=mappings))
    if "awq" in recipe.method:
        steps.append(AWQModifier(mappings=[AWQMapping(*x) for x in pairs] or None, n_grid=8))
    targets: dict[str, Any] = {"config_groups": {"group_0": _group(recipe.scheme)}}
    targets |= {"ignore": ["lm_head", "embed_out"]}
    targets |= {"kv_cache_scheme": KV_CACHE} if recipe.has_kv_scales else {}
    if "gptq" in recipe.method or "autoround" in recipe.method:
        # Ten times the usual damping, for a Hessian from so few tokens.
        return [*steps, GPTQModifier(**targets, dampening_frac=0.1)]
    return [*steps, QuantizationModifier(**targets)]


def make(recipe: Recipe, source: Path, output: Path) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not torch.cuda.is_available():  # AWQ pins its cache, which needs a GPU's driver
        torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign]
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    rows = token_rows(tokenizer, Random(recipe.seed), recipe.samples)
    data = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in rows]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list(data),
        recipe=_modifiers(recipe, source),
        num_calibration_samples=len(rows),
        max_seq_length=SEQ_LEN,
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)
