"""Text for calibration, and for the generator's own runs: never that which `verify` uses."""

import json
from pathlib import Path
from random import Random
from typing import Any

TEXT = Path(__file__).parents[2] / "qconvert/calibration/text/calibration"
SEQ_LEN = 128


def texts(rng: Random, count: int) -> list[str]:
    files = (path.read_text(encoding="utf-8") for path in sorted(TEXT.glob("*.jsonl")))
    rows = [json.loads(line) for content in files for line in content.splitlines()]
    whole = [
        x.get("text") or "\n\n".join(str(y.get("content")) for y in x["messages"]) for x in rows
    ]
    return rng.sample(whole, count)


def token_rows(tokenizer: Any, rng: Random, count: int) -> list[list[int]]:
    return [tokenizer(text).input_ids[:SEQ_LEN] for text in texts(rng, count)]
