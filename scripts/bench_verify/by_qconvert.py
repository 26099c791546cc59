"""Our own checkpoints."""

import json
from pathlib import Path
from random import Random

import qconvert

from .samples import SEQ_LEN, texts
from .sound import Recipe


def make(recipe: Recipe, source: Path, output: Path) -> None:
    data = output.with_name("calibration.jsonl")
    rows = texts(Random(recipe.seed), recipe.samples)
    data.write_text("".join(json.dumps({"text": x}) + "\n" for x in rows), encoding="utf-8")
    report = qconvert.quantize(
        source,
        output=output,
        target=recipe.target,
        scheme=recipe.scheme,
        method=recipe.method,
        kv_cache="fp8" if recipe.has_kv_scales else "none",
        calibration=str(data),
        samples=recipe.samples,
        seq_len=SEQ_LEN,
        no_verify=True,
    )
    if report.verdict == "fail":
        raise RuntimeError(report.findings)
