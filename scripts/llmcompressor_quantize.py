"""Quantize a model with llm-compressor's nearest rounding: the peer in our comparisons.

python scripts/llmcompressor_quantize.py MODEL OUTPUT --scheme NVFP4 --calibration TEXT.jsonl
"""

import argparse
import json
from pathlib import Path

KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


def quantize_without_data(model: str, output: Path, scheme: str) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(
        model, output, scheme=scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu"
    )


def quantize_with_data(
    model: str, output: Path, scheme: str, texts: list[str], seq_len: int, kv_cache: bool
) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    rows = [dict(tokenizer(text, truncation=True, max_length=seq_len)) for text in texts]
    recipe = QuantizationModifier(
        targets="Linear",
        scheme=scheme,
        ignore=["lm_head"],
        kv_cache_scheme=KV_CACHE if kv_cache else None,
    )
    oneshot(
        model=network,
        processor=tokenizer,
        dataset=Dataset.from_list(rows),
        recipe=recipe,
        num_calibration_samples=len(rows),
        max_seq_length=seq_len,
        shuffle_calibration_samples=False,
    )
    network.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--scheme", required=True, help="W8A8, FP8_DYNAMIC, NVFP4 or NVFP4A16")
    parser.add_argument("--calibration", type=Path, help="JSON Lines with a `text` column")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--kv-cache", action="store_true", help="also calibrate fp8 KV scales")
    args = parser.parse_args()
    if args.scheme != "NVFP4" and not args.kv_cache:
        quantize_without_data(args.model, args.output, args.scheme)
        return
    if args.calibration is None:
        parser.error("NVFP4 and --kv-cache need --calibration")
    lines = args.calibration.read_text(encoding="utf-8").splitlines()[: args.samples]
    texts = [json.loads(line)["text"] for line in lines]
    quantize_with_data(args.model, args.output, args.scheme, texts, args.seq_len, args.kv_cache)


if __name__ == "__main__":
    main()
