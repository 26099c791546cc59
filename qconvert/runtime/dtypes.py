"""The type in which a model computes, chosen as vLLM chooses it."""

from collections.abc import Mapping
from typing import Any

from qconvert.targets.gpus import Target


def serving_dtype(config: Mapping[str, Any], target: Target | None = None) -> str:
    """What `--dtype auto` gives. An fp32 model is served in 16 bits."""
    declared = config.get("dtype") or config.get("torch_dtype")
    return "float16" if declared == "float16" or (target and not target.has_bf16) else "bfloat16"
