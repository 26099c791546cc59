"""What `--method refine` would gain over the checkpoint that `auto` has made."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qconvert.commands import options
from qconvert.planning.adapters import fused_widths
from qconvert.planning.method import BALANCED
from qconvert.planning.plan import Plan

_DEFAULTS = {
    "tp": 1,
    "kv_cache": "auto",
    "device": "auto",
    "samples": options.CALIBRATION_SAMPLES,
    "seq_len": options.DEFAULT_SEQ_LEN,
}


def refine_advice(
    plan: Plan,
    made: Mapping[str, Any],
    model: str | Path,
    output: str | Path,
    given: Mapping[str, Any],
) -> dict[str, str]:
    """`made` is the plan as carried out, and `given` holds the other options by keyword."""
    is_mixed = not plan.budget and (plan.prices_int8 or plan.unpadded) and len(made["shares"]) > 1
    gain = f"keeps all in {plan.scheme.name}, and so runs faster" if is_mixed else "loses less"
    if plan.scheme.storage in BALANCED or fused_widths(plan.layout, plan.deployment):
        advice = f"If you serve no LoRA adapters of the original, this {gain}:"
    else:
        advice = f"This takes longer to make, and {gain}:"
    words = ["qconvert", "quantize", str(model), "--method", "refine"]
    for key, value in given.items():
        flag = f"--{key.replace('_', '-')}"
        for one in value if isinstance(value, list) else [value]:
            if one and one != _DEFAULTS.get(key):
                words += [flag] if one is True else [flag, str(one)]
    return {"gain": advice, "command": shlex.join([*words, "-o", f"{Path(output)}-refine"])}
