"""What SGLang refuses in a checkpoint that its kernels could run."""

from typing import Any

from qconvert.servers.backends import scheme_effect
from qconvert.servers.base import Fault
from qconvert.servers.sglang.versions import evidence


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


FAULTS = (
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
