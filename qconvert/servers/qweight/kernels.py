"""The kernel that a release gives AWQ or GPTQ, and the shapes and types that it takes.

A config that Marlin takes is given to it. Any other goes to the format's original kernel.
"""

import math
from dataclasses import replace
from functools import cache
from typing import get_args

from qconvert.formats.schemes import Scheme
from qconvert.servers.base import KernelRow, Release, ServingKernel
from qconvert.servers.qweight import facts
from qconvert.servers.qweight.facts import fact, packing_of
from qconvert.targets.gpus import NVIDIA, ROCM, Generation, Target

LEAST_EXPERT_GROUP = 32  # moe_wna16 halves a group until it divides a rank's share

_SOURCE = "the classes for AWQ and GPTQ in layers/quantization/, and moe_wna16.py"
_MARLIN_GROUPS = (0, 32, 64, 128)
_UNTRIED = "the server picks it, but it is not known to run"

_ANY = ServingKernel("", "int-weight-only", "weight-only", prefers=1)
_MARLIN = replace(_ANY, name="Marlin")
_EXLLAMA = replace(_ANY, name="ExLlama", only_float16=True, reads_zero_points=True)
_WNA16 = replace(_ANY, name="Triton", needs_width=32, needs_hidden=32)

# A string says why there is no kernel.
_Outcome = ServingKernel | str


@cache
def kernel_rows(server: str, scheme: Scheme, experts: bool) -> tuple[KernelRow, ...]:
    table, rows = facts.table(server), []
    for generation in get_args(Generation):
        outcomes = {x: _outcome(scheme, generation, x, experts) for x in table.releases}
        for kernel in dict.fromkeys(x for x in outcomes.values() if not isinstance(x, str)):
            releases = {release for release, x in outcomes.items() if x == kernel}
            for run in table.runs(releases.__contains__, _SOURCE):
                evidence = replace(run, doubt=kernel.shapes_unconfirmed, unread_from=None)
                rows.append(KernelRow(generation, kernel, evidence))
    return tuple(rows)


def why_no_kernel(scheme: Scheme, target: Target, release: Release, experts: bool) -> str:
    outcome = _outcome(scheme, target.generation, release, experts)
    return outcome if isinstance(outcome, str) else ""


def has_marlin_type(scheme: Scheme) -> bool:
    """For GPTQ, symmetric weights of 4 or 8 bits. For AWQ, those with zero points."""
    how = scheme.weights
    return how.bits in (4, 8) and how.symmetric == (packing_of(scheme) == "gptq")


def suits_marlin(scheme: Scheme) -> bool:
    return has_marlin_type(scheme) and scheme.weights.group in _MARLIN_GROUPS


def flag_forces_float16(packing: str, release: Release) -> bool:
    """Under `--quantization`, a release with a class for the original kernel stays off Marlin."""
    return not fact(release, facts.ONLY_MARLIN if packing == "gptq" else facts.AWQ_IN_BF16)


def is_for_humming(scheme: Scheme, release: Release) -> bool:
    is_low = scheme.dialect == "auto-round" and scheme.weights.bits < 4
    return is_low and bool(fact(release, facts.LOW_BIT_AUTO_ROUND))


def _outcome(scheme: Scheme, generation: str, release: Release, experts: bool) -> _Outcome:
    packing, is_nvidia = packing_of(scheme) or "", generation in NVIDIA.split()
    if is_for_humming(scheme, release):
        humming = replace(_ANY, name="Humming", unconfirmed=_UNTRIED)
        return humming if is_nvidia else "only Humming takes it, on NVIDIA's GPUs"
    if packing == "gptq" and fact(release, facts.ONLY_MARLIN) and not suits_marlin(scheme):
        return replace(_ANY, name="none")  # `check_dropped` reports that, whatever the target
    if generation == "cpu":
        return _on_cpu(scheme, release, experts)
    if generation in ROCM.split():
        key = facts.ONLY_MARLIN if packing == "gptq" else facts.AWQ_MARLIN_ON_ROCM
        if suits_marlin(scheme) and fact(release, key):
            dense = replace(_ANY, name="Triton or ExLlama", needs_rows=8)
            return _wna16(scheme) if experts else dense
    elif suits_marlin(scheme) and (generation != "turing" or fact(release, facts.MARLIN_FROM) < 80):
        return _marlin_experts(scheme, release) if experts else _marlin(scheme, release)
    if experts:
        return _plain_experts(scheme, release)
    if packing == "gptq":
        return _plain_gptq(scheme, release, is_nvidia)
    return _plain_awq(scheme, release, is_nvidia)


def _on_cpu(scheme: Scheme, release: Release, experts: bool) -> _Outcome:
    if scheme.weights.bits != 4:
        return "on a CPU it takes only 4 bits"
    kernel = replace(_ANY, name="CPU WNA16", needs_rows=32, needs_columns=32)
    if release.name == "sglang":
        amx = replace(kernel, name="AMX", unconfirmed="it runs only on CPUs with AMX")
        return amx if fact(release, facts.ON_CPU) else "it has none for CPUs"
    if not fact(release, facts.ON_CPU):
        return replace(_ANY, name="IPEX", unconfirmed="it needs intel_extension_for_pytorch")
    return replace(kernel, unconfirmed=_UNTRIED * (experts or not has_marlin_type(scheme)))


def _marlin(scheme: Scheme, release: Release) -> ServingKernel:
    """Even with a group index, a rank's share must be whole groups."""
    group = scheme.weights.group or 1
    if fact(release, facts.MARLIN_PADS):
        return replace(_MARLIN, needs_rows=8, needs_columns=group)
    if packing_of(scheme) == "awq":  # a matrix that is not in whole tiles goes to AWQ's own
        return replace(_MARLIN, name="Marlin or AWQ's", needs_rows=8, needs_columns=group)
    doubt = "a slower kernel may take it" * (release.name == "vllm")
    return replace(_MARLIN, needs_rows=64, needs_columns=128, shapes_unconfirmed=doubt)


def _marlin_experts(scheme: Scheme, release: Release) -> ServingKernel:
    group = scheme.weights.group
    if group and fact(release, facts.UNTILED_EXPERTS, packing_of(scheme) or ""):
        return replace(_WNA16, name="Marlin or Triton")
    width = 1 if fact(release, facts.MARLIN_PADS) else max(64, group)
    return replace(_MARLIN, needs_width=width, needs_hidden=128)


def _wna16(scheme: Scheme) -> _Outcome:
    if scheme.weights.bits not in (4, 8) or not scheme.weights.group:
        return "without Marlin, experts need groups and 4 or 8 bits"
    if scheme.weights.reordered:
        return "without Marlin, it passes over the g_idx of experts"
    return _WNA16


def _plain_experts(scheme: Scheme, release: Release) -> _Outcome:
    packing = packing_of(scheme) or ""
    if not fact(release, facts.PLAIN_EXPERTS, packing):
        return "it runs these experts only on Marlin, which does not take them here"
    if packing == "gptq" and not scheme.weights.symmetric:
        return "it takes the experts of GPTQ to be symmetric, whatever the config says"
    kernel, in_bf16 = _wna16(scheme), packing == "awq" and fact(release, facts.AWQ_IN_BF16)
    return kernel if isinstance(kernel, str) else replace(kernel, only_float16=not in_bf16)


def _plain_gptq(scheme: Scheme, release: Release, is_nvidia: bool) -> _Outcome:
    how = scheme.weights
    kernel = replace(
        _EXLLAMA, needs_rows=32 // math.gcd(32, how.bits), needs_columns=how.group or 1
    )
    if not is_nvidia and fact(release, facts.TRITON_GPTQ):
        return replace(kernel, name="Triton") if how.bits == 4 else "on ROCm it takes only 4 bits"
    if not fact(release, facts.EXLLAMA):
        return "it has removed the kernel for GPTQ that Marlin does not take"
    if scheme.dialect == "gptq-v2" and not fact(release, facts.EXLLAMA_READS_V2):
        return "its ExLlama kernel adds 1 to the zero points of gptq_v2 too, and gives garbage"
    return replace(kernel, unconfirmed=_UNTRIED * (release.name == "sglang" and not is_nvidia))


def _plain_awq(scheme: Scheme, release: Release, is_nvidia: bool) -> _Outcome:
    return replace(
        _ANY,
        name="AWQ's" if is_nvidia else "Triton",
        needs_rows=8,
        needs_columns=scheme.weights.group or 1,
        only_float16=not fact(release, facts.AWQ_IN_BF16),
    )
