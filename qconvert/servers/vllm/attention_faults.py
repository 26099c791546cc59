"""Faults inside the kernels of vLLM's attention backends, which no run of its Python shows."""

from qconvert.servers.base import NO_TRITON_E4M3, CacheRules, Evidence, KernelFault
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

_SOURCE = "platforms/, v1/attention/, model_executor/layers/attention/"
CACHES = CacheRules(_SOURCE, scales_queries=True, kernel_faults=_IN_KERNELS)
