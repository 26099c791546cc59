"""What calibration and `verify` are measured against: transformers alone, with the model loaded.

Prints the type, and each part's seconds on the clock and of CPU, as JSON. It computes in the type
that is faster on this CPU: without bf16 instructions, that type would flatter qconvert tenfold.
"""

import json
import sys
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qconvert.calibration.data.sources import (
    calibration_rows,
    default_evaluation_rows,
    generation_prompts,
)
from qconvert.calibration.tokens import prompt_tokens, tokenize
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.forward.cases import BLAME_TOKENS, TRACED_TOKENS
from qconvert.checks.replies import REPLY_TOKENS
from qconvert.options import DEFAULT_SEQ_LEN, EVALUATION_SAMPLES


def _seconds(work: Callable[[], object]) -> tuple[float, float]:
    started, used = time.monotonic(), time.process_time()
    with torch.no_grad():
        work()
    return time.monotonic() - started, time.process_time() - used


def main(folder: str, samples: int, names: list[str]) -> None:
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer, source = AutoTokenizer.from_pretrained(folder), open_checkpoint(folder)
    rows = calibration_rows(None, samples)
    calibration = tokenize(rows, tokenizer, source, samples, DEFAULT_SEQ_LEN)
    rows = default_evaluation_rows()
    evaluation = tokenize(rows, tokenizer, source, EVALUATION_SAMPLES, DEFAULT_SEQ_LEN)
    starts = accumulate(map(len, evaluation), initial=0)
    blamed = [x for x, start in zip(evaluation, starts, strict=False) if start < BLAME_TOKENS]
    prompts = [prompt_tokens(row, tokenizer) for row in generation_prompts()]
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(x)) + x for x in prompts])
    lengths = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}

    def passes(network: torch.nn.Module, texts: list[list[int]]) -> None:
        for text in texts:
            network(torch.tensor([text]), use_cache=False)

    passes(model, [[1, 2, 3]])
    parts: dict[str, Callable[[], object]] = {
        "calibration": lambda: passes(model.model, calibration),
        "evaluation": lambda: passes(model, evaluation),
        "blame": lambda: passes(model.model, blamed),
        "tracing": lambda: passes(model, [x[: TRACED_TOKENS // len(blamed)] for x in blamed]),
        "generation": lambda: model.generate(
            ids, attention_mask=ids > 0, pad_token_id=0, **lengths
        ),
    }
    print(json.dumps({"dtype": str(dtype), "parts": {x: _seconds(parts[x]) for x in names}}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
