"""The type in which a model computes, chosen as vLLM chooses it (config/model.py)."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qconvert import rules
from qconvert.checkpoint.quantization.modelopt_algorithms import ModelOptScheme
from qconvert.findings import Finding
from qconvert.formats.schemes import Scheme, TensorSpec
from qconvert.formats.w4a8 import W4afp8
from qconvert.models.layout import Layout
from qconvert.servers.generated import part
from qconvert.servers.releases.registry import REFUSES_FLOAT16
from qconvert.servers.vllm.architectures.runner import names_pooling_class
from qconvert.servers.vllm.modules import architecture_of
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import Target

_NEVER = re.compile(r"\.(A_log|\w*inv_freq|\w*_scale|\w*correction_bias)$")
_WIDE_ROUTER = re.compile(r"router_dtype|fp32")
ROUTER = re.compile(r"\.(gate|router)\.(\w+\.)?(weight|bias)$")


def _allowed(config: Mapping[str, Any], target: Target | None) -> list[str]:
    """The 16-bit types that vLLM accepts, the preferred one first."""
    allowed = ["bfloat16"] if target is None or target.has_bf16 else []
    overflows = config.get("model_type") in part("vllm", "registry").get(NEWEST, REFUSES_FLOAT16)
    return allowed if overflows else [*allowed, "float16"]


def serving_dtype(
    config: Mapping[str, Any], target: Target | None = None, pools: bool = False
) -> str:
    """What `--dtype auto` gives. An fp32 model is served in 16 bits where it can be.

    For a pooling model that is float16. `pools` tells of one whose class does not show it.
    """
    declared, allowed = stated_dtype(config), _allowed(config, target)
    preferred = allowed[::-1] if pools or names_pooling_class(config) else allowed
    return declared if declared in allowed else next(iter(preferred), "float32")


def stated_dtype(config: Mapping[str, Any]) -> Any:
    return config.get("dtype") or config.get("torch_dtype")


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


def check_float16(schemes: Iterable[Scheme]) -> Iterator[Finding]:
    """CUTLASS's W4A8 kernel and the config of ModelOpt's MXFP8 take only bfloat16."""
    for scheme in sorted(schemes, key=lambda x: x.name):
        is_own = isinstance(scheme, ModelOptScheme) and not scheme.is_mixed
        is_cutlass = isinstance(scheme.format, W4afp8) and not scheme.static_inputs
        if is_cutlass or (is_own and scheme.format.has_e8m0_scales):
            message = f"vLLM serves {scheme.name} only in bfloat16, and this would be in float16"
            fix = "serve it with --dtype bfloat16"
            yield rules.finding("dtype-unsupported", "dtype", message, fix, subject="server")


def is_served_in_16_bits(layout: Layout, name: str, spec: TensorSpec) -> bool:
    """A vector with a name of its own, such as `D` or `sinks`, is small and may be served whole."""
    architecture = architecture_of(layout)
    if _NEVER.search(name) or architecture.holds_in_float32(name):
        return False
    if ROUTER.search(name) and not layout.is_multimodal(name):
        # Many classes hold their routers in fp32, and some do if the config says so.
        keys = (key for key, value in layout.decoder.settings.items() if value)
        return architecture.is_seen and not any(map(_WIDE_ROUTER.search, keys))
    return name.endswith((".weight", ".bias")) or len(spec.shape) > 1 or layout.is_multimodal(name)
