"""Which GPUs have an fp8 KV cache under vLLM, and what it can do there."""

from collections.abc import Iterator
from typing import Literal

from qconvert import rules
from qconvert.findings import Finding
from qconvert.servers.deployment import Deployment
from qconvert.targets.gpus import Target

# Where the facts below come from. Those of older releases are faults.
CACHE_SOURCE = "v1/attention/backends/, platforms/"
FP8_QUERIES = "hopper blackwell-dc cdna3 cdna4"  # the default backend casts queries to fp8 too
PER_HEAD_SCALES = "hopper blackwell-dc"


def fp8_cache_support(target: Target) -> Literal["yes", "no", "unconfirmed"]:
    if target.is_in("turing"):
        return "no"
    return "unconfirmed" if target.is_in("cdna2 cpu") else "yes"  # a CPU needs AVX-512 or AMX


def check_cache_support(deployment: Deployment) -> Iterator[Finding]:
    target = deployment.target
    sixteen_bit = "bfloat16" if target.has_bf16 else "float16"
    fix = f"quantize with --kv-cache none, or serve with --kv-cache-dtype {sixteen_bit}"
    if deployment.fp8_kv and fp8_cache_support(target) == "no":
        message = f"vLLM has no fp8 KV cache on {target.name}, and fails at start-up"
        yield rules.finding("kv-cache-unsupported", target.name, message, fix)
    elif deployment.fp8_kv and fp8_cache_support(target) == "unconfirmed":
        message = f"vLLM's fp8 KV cache is not known to run on every {target.name} machine"
        yield rules.finding("kv-cache-unsupported", target.name, message, fix, severity="warning")
    if deployment.per_head_kv and not target.is_in(PER_HEAD_SCALES):
        message = f"KV scales for each head need FlashAttention 3, which {target.name} lacks"
        fix = "quantize again with --kv-cache fp8, which writes one scale for each layer"
        yield rules.finding("kv-cache-unsupported", target.name, message, fix)
