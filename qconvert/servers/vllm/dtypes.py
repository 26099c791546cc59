"""The type in which a model computes, chosen as vLLM chooses it (config/model.py)."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.findings import Finding
from qconvert.formats.schemes import TensorSpec
from qconvert.models.layout import Layout
from qconvert.targets.gpus import Target

_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
_NEVER = re.compile(r"\.(A_log|\w*inv_freq|\w*_scale|\w*correction_bias)$")
ROUTER = re.compile(r"\.(gate|router)\.(\w+\.)?(weight|bias)$")
# vLLM holds the routers of many other families in fp32, such as GLM-4.5's and MiniMax-M2's.
_16_BIT_ROUTERS = ("mixtral", "qwen", "deepseek_v2", "deepseek_v3", "granitemoe")


def _allowed(config: Mapping[str, Any], target: Target | None) -> list[str]:
    """The 16-bit types that vLLM accepts, the preferred one first."""
    allowed = ["bfloat16"] if target is None or target.has_bf16 else []
    return allowed if config.get("model_type") in _OVERFLOW_IN_FLOAT16 else [*allowed, "float16"]


def serving_dtype(config: Mapping[str, Any], target: Target | None = None) -> str:
    """What `--dtype auto` gives. An fp32 model is served in 16 bits where it can be."""
    declared, allowed = config.get("dtype") or config.get("torch_dtype"), _allowed(config, target)
    return declared if declared in allowed else next(iter(allowed), "float32")


def check_dtype(
    config: Mapping[str, Any], target: Target | None, dtype: str, is_quantized: bool
) -> Iterator[Finding]:
    allowed = _allowed(config, target)
    place = f"{config.get('model_type')} models{f' on {target.name}' if target else ''}"
    if is_quantized and not allowed:
        message = f"vLLM serves {place} only in float32, which its quantized kernels do not take"
        yield rules.finding("dtype-unsupported", "dtype", message, "use a GPU with bfloat16")
    elif dtype in ("bfloat16", "float16") and dtype not in allowed:
        message = f"vLLM refuses --dtype {dtype} for {place}"
        yield rules.finding(
            "dtype-unsupported", "dtype", message, "use --dtype auto", subject="server"
        )


def is_served_in_16_bits(layout: Layout, name: str, spec: TensorSpec) -> bool:
    """A vector with a name of its own, such as `D` or `sinks`, is small and may be served whole."""
    if _NEVER.search(name):
        return False
    if ROUTER.search(name) and not layout.is_multimodal(name):
        return layout.model_type.startswith(_16_BIT_ROUTERS)
    return name.endswith((".weight", ".bias")) or len(spec.shape) > 1 or layout.is_multimodal(name)
