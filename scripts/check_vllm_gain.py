"""Check in real vLLM that a better method loses less: the log-likelihoods of one text.

.venv/bin/python scripts/check_vllm_gain.py PYTHON_WITH_VLLM TEXT.jsonl ORIGINAL CHECKPOINT...

Give the checkpoints from worst to best. It fails if vLLM ranks them otherwise, or cannot load one.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer
from vllm_client import Job, ask_vllm

TOKENS = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the path of a Python that has vLLM")
    parser.add_argument("text", type=Path, help="JSON Lines with a `text` column")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--samples", type=int, default=8)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.folders[0])
    lines = args.text.read_text(encoding="utf-8").splitlines()[: args.samples]
    rows = [tokenizer.encode(json.loads(line)["text"])[:TOKENS] for line in lines]
    requests = [{"prompt": {"prompt_token_ids": ids}, "prompt_logprobs": 0} for ids in rows]
    with tempfile.TemporaryDirectory() as work:
        served = ask_vllm(args.python, [Job(x, requests) for x in args.folders], Path(work))
    scores, distances = [], []
    for folder, result in zip(args.folders, served, strict=True):
        if "error" in result:
            sys.exit(f"vLLM failed on {folder}: {result['error']}")
        scores.append(np.array([row[0] for x in result["answers"] for row in x["logprobs"]]))
        change = scores[0] - scores[-1]
        distances.append(np.square(change).mean())
        print(
            f"{folder.name}: loss {-scores[-1].mean():.4f}, {change.mean():+.4f} +- "
            f"{change.std() / len(change) ** 0.5:.4f} over the original's; mean squared change "
            f"{distances[-1]:.4f}; {dict(Counter(result['quantized'].values()))}"
        )
    sys.exit(0 if all(worse > better for worse, better in pairwise(distances[1:])) else 1)


if __name__ == "__main__":
    main()
