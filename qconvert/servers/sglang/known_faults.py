"""What SGLang refuses in a checkpoint that its kernels could run."""

from typing import Any

from qconvert.servers.backends import scheme_effect
from qconvert.servers.base import Fault, ServedModel
from qconvert.servers.sglang.versions import evidence, sglang


def _unequal_scales(scheme: str, targets: str) -> Fault:
    return Fault(
        "server-fault",
        "weight_global_scale",
        lambda s: s.has_unequal_scales and scheme in s.schemes,
        evidence("layers/quantization/compressed_tensors/schemes/"),
        "{server} stops on weight-only NVFP4 if the parts of a fused matrix differ at all in "
        "their global scales",
        "run `qconvert repair`, which gives them one",
        targets,
    )


def _loses_mxfp4_experts(s: ServedModel) -> bool:
    """Only these classes look for the experts' codes under the name that they are stored with."""
    is_found = s.model_type.startswith(("granitemoe", "kimi_k3"))
    has_any = not s.expert_schemes.isdisjoint(("mxfp4", "mxfp4a16"))
    return s.is_compressed_tensors and has_any and not is_found


FAULTS = (
    Fault(
        "server-fault-experts",
        "MXFP4 experts",
        _loses_mxfp4_experts,
        evidence(
            "layers/quantization/compressed_tensors/compressed_tensors.py, models/",
            since=sglang(0, 5, 17),
        ),
        "{server} builds MXFP4 experts without `weight_packed`, so its loader stops at their "
        "codes, or passes over them and leaves the experts at zero",
        "quantize with --scheme nvfp4a16 or w4a16, or choose another --server",
    ),
    _unequal_scales("nvfp4a16", ""),
    _unequal_scales("nvfp4", "ampere ada hopper"),
    Fault(
        "kv-cache-unsupported",
        "--kv-cache-dtype",
        lambda s: (
            s.kv_cache_dtype == "float16"
            and s.has_kv_scales
            and scheme_effect(s.server) == "optional"
        ),
        evidence("arg_groups/choices.py"),
        "{server} has no float16 for --kv-cache-dtype, and the checkpoint turns its fp8 cache on",
        "drop --kv-cache-dtype, or run `qconvert repair` with --kv-cache none",
    ),
)

EXAMPLES: tuple[dict[str, Any], ...] = (
    {"schemes": frozenset(["nvfp4a16"]), "has_unequal_scales": True},
    {"schemes": frozenset(["nvfp4"]), "has_unequal_scales": True},
    {"has_kv_scales": True},
)
