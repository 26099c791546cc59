"""Calibration text for the other tools: qconvert's bundled set, and never its probes."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

TEXT = Path(__file__).parents[2] / "qconvert/calibration/text/calibration"
SEQ_LEN = 256


def token_rows(tokenizer: Any, count: int) -> list[list[int]]:
    """Of each kind of text in turn."""
    kinds = [path.read_text(encoding="utf-8").splitlines() for path in sorted(TEXT.glob("*.jsonl"))]
    texts = []
    for line in list(chain(*zip(*kinds, strict=False)))[:count]:
        row = json.loads(line)
        texts.append(
            row.get("text") or tokenizer.apply_chat_template(row["messages"], tokenize=False)
        )
    return [tokenizer(text, add_special_tokens=False).input_ids[:SEQ_LEN] for text in texts]
