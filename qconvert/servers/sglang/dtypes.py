"""The type in which a model computes, chosen as SGLang chooses it (configs/model_config.py)."""

from collections.abc import Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.quantization.config import find_object, method_of
from qconvert.findings import Finding
from qconvert.models.sections import text_section
from qconvert.targets.gpus import Target


def serving_dtype(config: Mapping[str, Any], target: Target | None) -> str:
    """What `--dtype auto` gives. A config that states no type is taken for fp32."""
    if target and not target.has_bf16:
        return "float16"
    if method_of(find_object(config)) == "mxfp4":  # gpt-oss states no type
        return "bfloat16"
    sections = text_section(config), config
    stated = next((x[key] for x in sections for key in ("dtype", "torch_dtype") if x.get(key)), "")
    if stated in ("bfloat16", "float16"):
        return str(stated)
    model_type = sections[0].get("model_type") or config.get("model_type")
    return "bfloat16" if str(model_type).startswith("gemma") else "float16"


def check_dtype(target: Target | None, dtype: str) -> Iterator[Finding]:
    """It refuses no 16-bit type for any family."""
    if dtype == "bfloat16" and target and not target.has_bf16:
        message = f"on {target.name}, SGLang computes in float16 whatever --dtype says"
        yield rules.finding(
            "dtype-unsupported", "dtype", message, "use --dtype auto", subject="server"
        )
