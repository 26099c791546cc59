"""Faults of vLLM's attention that no run of its Python shows: in kernels, or only reported."""

from qconvert.servers.base import NO_TRITON_E4M3, REPORTED, CacheRules, Evidence, Fault, KernelFault
from qconvert.targets.gpus import NVIDIA, ROCM

_BACKENDS = "v1/attention/backends"

_IN_KERNELS = (
    # Later releases check for this themselves. These backends read any fp8 cache as e4m3.
    KernelFault(
        "TRITON_ATTN TRITON_MLA",
        "turing ampere",
        NO_TRITON_E4M3,
        Evidence(f"{_BACKENDS}/triton_attn.py of 0.36.0"),
    ),
    KernelFault(
        "FLASHINFER",
        "turing",
        "which may not run there",
        Evidence(
            f"{_BACKENDS}/flashinfer.py of 0.36.0, flashinfer-ai/flashinfer#3620",
            doubt="later releases call it broken on sm75, and no longer pick it",
        ),
    ),
    KernelFault(
        "XFORMERS",
        NVIDIA,
        "on its first engine",
        Evidence(
            "engine/arg_utils.py, attention/ops/prefix_prefill.py",
            doubt="that engine serves fewer models, and its kernels may not run on this GPU",
        ),
    ),
    KernelFault(
        "TRITON_ATTN",
        ROCM,
        "whose kernels take one scale for each layer",
        Evidence(
            f"{_BACKENDS}/triton_attn.py",
            doubt="this release does not refuse scales for each head, as the others do",
        ),
        needs_per_head=True,
    ),
    KernelFault(
        "",
        "cdna2",
        "though this GPU has no fp8 instructions",
        Evidence("platforms/rocm.py", doubt="it is not known to run on every such machine"),
    ),
    KernelFault(
        "",
        "cpu",
        "which needs AVX-512 or AMX",
        Evidence(f"{_BACKENDS}/cpu_attn.py", doubt="not every CPU has those"),
    ),
)

KV_FAULTS = (
    Fault(
        "kv-e5m2-risk",
        "kv_cache_dtype",
        lambda s: (
            s.kv_cache_dtype == "fp8_e5m2"
            and s.model_type.removesuffix("_text") in ("qwen2_vl", "qwen2_5_vl")
        ),
        Evidence("#41408", doubt=REPORTED),
        "with an fp8_e5m2 cache, {model_type} models have answered images of one colour with "
        '"II..." or, fluently, with the wrong colour',
        "serve with --kv-cache-dtype fp8_e4m3 and calibrated scales, or with a 16-bit cache",
    ),
)

_SOURCE = "platforms/, v1/attention/, model_executor/layers/attention/"
CACHES = CacheRules(_SOURCE, scales_queries=True, kernel_faults=_IN_KERNELS)
