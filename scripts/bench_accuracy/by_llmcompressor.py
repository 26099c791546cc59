"""llm-compressor's best known recipes for each scheme, called as its own examples call them.

python scripts/bench_accuracy/by_llmcompressor.py MODEL OUTPUT SCHEME RECIPE DATA.jsonl ROWS LENGTH
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """`strength` is SmoothQuant's, `observer` that of the weights, and `batch` AutoRound's."""

    rounding: str
    strength: float | None = None
    observer: str | None = None
    has_awq: bool = False
    batch: int = 8


# Our name for a scheme: the peer's preset, and what is changed in its weights.
PRESETS: dict[str, tuple[str, dict[str, int]]] = {
    "fp8-dynamic": ("FP8_DYNAMIC", {}),
    "int8": ("W8A8", {}),
    "nvfp4": ("NVFP4", {}),
    "w4a16-g64": ("W4A16", {"group_size": 64}),
}
RECIPES = {
    "fp8-dynamic": {"gptq": Recipe("gptq")},
    "int8": {"smoothquant": Recipe("gptq", 0.8)},
    "nvfp4": {"smoothquant": Recipe("gptq", 0.5, "nvfp4_expanded_imatrix")},
    "w4a16-g64": {
        "gptq": Recipe("gptq", observer="mse"),
        "smoothquant": Recipe("gptq", 0.5, "mse"),
        "awq": Recipe("nearest", has_awq=True),
        "awq-gptq": Recipe("gptq", observer="mse", has_awq=True),
        "autoround": Recipe("autoround"),
        "autoround-batch-1": Recipe("autoround", batch=1),
    },
}
# Each norm and its reader, for the model types that the peer has no mappings for.
MAPPINGS = {
    "gpt_neox": {
        "re:.*input_layernorm$": "re:.*query_key_value$",
        "re:.*post_attention_layernorm$": "re:.*dense_h_to_4h$",
    }
}


def modifiers(scheme: str, recipe: Recipe, model_type: str) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
    from llmcompressor.modifiers.transform.awq.mappings import AWQMapping

    preset, changes = PRESETS[scheme]
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    group["weights"] |= changes | ({"observer": recipe.observer} if recipe.observer else {})
    targets = {"config_groups": {"group_0": group}, "ignore": ["lm_head", "embed_out"]}
    pairs, steps = MAPPINGS.get(model_type, {}).items(), []
    if recipe.strength:
        mappings = [[[reader], norm] for norm, reader in pairs] or None
        steps.append(SmoothQuantModifier(smoothing_strength=recipe.strength, mappings=mappings))
    if recipe.has_awq:
        steps.append(AWQModifier(mappings=[AWQMapping(x, [y]) for x, y in pairs] or None))
    if recipe.rounding == "autoround":  # on a CPU, torch.compile needs a C++ compiler
        return [AutoRoundModifier(**targets, batch_size=recipe.batch, enable_torch_compile=False)]
    return [
        *steps,
        (GPTQModifier if recipe.rounding == "gptq" else QuantizationModifier)(**targets),
    ]


def main(
    model: str, output: str, scheme: str, name: str, data: str, samples: str, seq_len: str
) -> None:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not torch.cuda.is_available():  # AWQ pins its cache, which needs a GPU's driver
        torch.Tensor.pin_memory = lambda self, *_: self  # type: ignore[method-assign]
    recipe, tokenizer = RECIPES[scheme][name], AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    lines = Path(data).read_text(encoding="utf-8").splitlines()[: int(samples)]
    texts = [json.loads(line)["text"] for line in lines]
    rows = [dict(tokenizer(text, truncation=True, max_length=int(seq_len))) for text in texts]
    oneshot(
        model=network,
        processor=tokenizer,
        dataset=Dataset.from_list(rows),
        recipe=modifiers(scheme, recipe, network.config.model_type),
        num_calibration_samples=len(rows),
        max_seq_length=int(seq_len),
        shuffle_calibration_samples=False,
    )
    network.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
