"""llm-compressor's best known recipe for each scheme, called as its own examples call it.

python scripts/bench_accuracy/by_llmcompressor.py MODEL OUTPUT SCHEME DATA.jsonl SAMPLES SEQ_LEN
"""

import json
import sys
from pathlib import Path
from typing import Any

# Our name for the scheme: the peer's, SmoothQuant's strength, and the observer of the weights.
RECIPES = {
    "fp8-dynamic": ("FP8_DYNAMIC", None, None),
    "int8": ("W8A8", 0.8, None),
    "nvfp4": ("NVFP4", 0.5, "nvfp4_expanded_imatrix"),
}


def recipe(scheme: str) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    preset, strength, observer = RECIPES[scheme]
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    if observer:
        group["weights"]["observer"] = observer
    solve = GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"])
    return [SmoothQuantModifier(smoothing_strength=strength), solve] if strength else [solve]


def main(model: str, output: str, scheme: str, data: str, samples: str, seq_len: str) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    lines = Path(data).read_text(encoding="utf-8").splitlines()[: int(samples)]
    texts = [json.loads(line)["text"] for line in lines]
    rows = [dict(tokenizer(text, truncation=True, max_length=int(seq_len))) for text in texts]
    oneshot(
        model=network,
        processor=tokenizer,
        dataset=Dataset.from_list(rows),
        recipe=recipe(scheme),
        num_calibration_samples=len(rows),
        max_seq_length=int(seq_len),
        shuffle_calibration_samples=False,
    )
    network.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
