"""Which kernels run a checkpoint on this machine, and whether that is the target's own run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from qconvert.checks.contents import Contents
from qconvert.checks.self_test import run
from qconvert.findings import Finding
from qconvert.formats.base import Gemm
from qconvert.formats.schemes import Scheme, scheme_for
from qconvert.kernels import gpu, plain
from qconvert.kernels.devices import device_target
from qconvert.kernels.gpu.architectures import own_operand
from qconvert.kernels.interface import BUNDLED_GEMMS, LinearKernel, is_bundled
from qconvert.models.ranks import rank_matrix
from qconvert.progress import say
from qconvert.runtime.weights import Serving, input_rounding, is_expert
from qconvert.targets.gpus import Target


@dataclass(frozen=True)
class Kernels:
    linear: LinearKernel
    native: bool
    description: str
    findings: tuple[Finding, ...] = ()


def is_target_hardware(devices: Sequence[torch.device], target: Target | None) -> bool:
    """Never on a CPU: our CPU kernels compute in fp32, whatever the target."""
    return target is not None and all(
        device.type != "cpu" and device_target(device) == target for device in devices
    )


def check_ahead(
    contents: Contents,
    serving: Serving,
    devices: Sequence[torch.device],
    dtype: torch.dtype,
    others: Sequence[Scheme] = (),
) -> Kernels | None:
    """Runs the self-test for a later `choose_kernels`, while this process has not used the GPU.

    `others` are schemes that some matrices may yet take. None if the GPU is not the target.
    """
    if not is_target_hardware(devices, serving.target):
        return None
    if others:
        mixes = [replace(contents, schemes=dict.fromkeys(contents.schemes, x)) for x in others]
        cases = [case for mix in (contents, *mixes) for case in _rank_cases(mix, serving)]
        for device in devices:
            run.self_test(device, [case for case in cases if case[0] in BUNDLED_GEMMS], dtype)
    kernels = choose_kernels(contents, serving, devices, dtype)
    for finding in kernels.findings:
        say(f"Self-test: {finding.message}\n  fix: {finding.fix}")
    return kernels


def choose_kernels(
    contents: Contents, serving: Serving, devices: Sequence[torch.device], dtype: torch.dtype
) -> Kernels:
    cases = _rank_cases(contents, serving)
    kinds = dict.fromkeys(case[0] for case in cases)
    gemms = ", ".join(kinds)
    if not cases:
        return Kernels(plain.linear, False, "torch's own matmul, since nothing is quantized")
    if unbundled := _without_kernel(contents, serving):
        emulation = f"emulation in fp32 ({gemms}), since no bundled kernel runs {unbundled}"
        if devices[0].type != "cpu":
            return Kernels(plain.linear, False, emulation)
    if devices[0].type == "cpu":
        from qconvert.kernels import cpu

        bundled = f"emulation by qconvert's CPU kernels ({gemms})"
        return Kernels(cpu.linear, False, emulation if unbundled else bundled)
    emulation = f"emulation in fp32 on the GPU ({gemms})"
    if not serving.target or not is_target_hardware(devices, serving.target):
        return Kernels(plain.linear, False, emulation)
    if not all(gpu.supports(gemm, serving.target.name) for gemm in kinds):
        return Kernels(plain.linear, False, f"{emulation}, since Triton is not installed")
    tests = [run.self_test(device, cases, dtype) for device in devices]
    findings = tuple(finding for test in tests for finding in test.findings)
    if all(test.trusted for test in tests):
        as_run = ", ".join(_as_run(gemm, dtype, serving.target) for gemm in kinds)
        return Kernels(gpu.linear, True, f"qconvert's Triton kernels ({as_run})", findings)
    emulation += ", since our kernels did not pass the self-test"
    return Kernels(plain.linear, False, emulation, findings)


def _without_kernel(contents: Contents, serving: Serving) -> str:
    """The schemes of which plain torch computes the product, or the rounding of the inputs."""
    layout = contents.layout
    uses = dict.fromkeys((x, is_expert(layout, name)) for name, x in contents.schemes.items())
    names = (
        scheme.name
        for scheme, experts in uses
        if not is_bundled(
            serving.gemm(scheme, experts), scheme.storage, input_rounding(scheme, serving, experts)
        )
    )
    return " or ".join(dict.fromkeys(names))


def _as_run(gemm: Gemm, dtype: torch.dtype, target: Target) -> str:
    """The kind's name alone would imply its own instruction, which a GPU or Triton may lack."""
    used = gpu.operand_type(gemm, dtype, target.name)
    return gemm if used == own_operand(gemm, dtype) else f"{gemm} as {used}"


def _rank_cases(contents: Contents, serving: Serving) -> list[run.Case]:
    """Each different matrix that a rank of the server multiplies by."""
    cases: list[run.Case] = []
    for group in contents.layout.served_groups.values():
        if scheme := contents.schemes.get(group[0].name):
            matrix = rank_matrix(group, serving.tp)
            experts = group[0].expert is not None
            case = serving.gemm(scheme, experts), matrix.rows, matrix.columns
            cases += [(*case, x) for x in _variants(scheme, serving, experts)] or [case]
    return list(dict.fromkeys(cases))


def _variants(scheme: Scheme, serving: Serving, experts: bool) -> list[Scheme]:
    """Those in which a scheme's kernels are compiled, if the kind alone does not tell."""
    if not scheme.format.is_packed_in_words:
        return [scheme] if input_rounding(scheme, serving, experts) else []
    # Reordered columns are sorted as they are loaded, where that gives groups of one size.
    orders = dict.fromkeys([scheme.weights.reordered, False])
    return [scheme_for(replace(scheme.weights, reordered=x), scheme.inputs) for x in orders]
