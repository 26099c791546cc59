"""Faults inside the kernels of SGLang's attention backends, which no run of its Python shows."""

from dataclasses import replace

from qconvert.servers.base import NO_TRITON_E4M3, CacheRules, Evidence, KernelFault
from qconvert.servers.sglang.versions import evidence

_BACKENDS = "layers/attention"


def _doubted(source: str, doubt: str) -> Evidence:
    return replace(evidence(source), doubt=doubt)


_IN_KERNELS = (
    KernelFault(
        "triton",
        "turing ampere",
        NO_TRITON_E4M3,
        evidence(f"{_BACKENDS}/triton_backend.py, mem_cache/memory_pool.py of 1.0.1"),
        caches=("fp8_e4m3",),
    ),
    KernelFault(
        "fa3",
        "ampere ada",
        "whose fp8 kernels are for sm90",
        _doubted(f"{_BACKENDS}/flashattention_backend.py", "its compiled kernels were not read"),
    ),
    KernelFault(
        "",
        "turing cdna2",
        "though this GPU has no fp8 instructions",
        _doubted(_BACKENDS, "it is not known to run on every such machine"),
    ),
    KernelFault(
        "",
        "cpu",
        "which needs AMX",
        _doubted(f"{_BACKENDS}/intel_amx_backend.py", "not every CPU has that"),
    ),
)

_SOURCE = "arg_groups/, mem_cache/kv_cache_dtype.py, layers/attention/"
CACHES = CacheRules(_SOURCE, scales_queries=False, kernel_faults=_IN_KERNELS, plain=("bfloat16",))
