"""Which kernel a server gives each scheme on each target, and the shapes that it wants."""

from dataclasses import replace
from functools import cache, partial

from qconvert.formats.base import Gemm
from qconvert.formats.schemes import FP8_DYNAMIC, INT8, NVFP4A16, Scheme
from qconvert.servers.base import Release, ServingKernel
from qconvert.servers.interface import tables_of
from qconvert.servers.qweight import kernels as qweight
from qconvert.servers.qweight.facts import packing_of
from qconvert.targets.gpus import Target


@cache  # asked for each module of models with 100,000 of them
def serving_kernel(
    scheme: Scheme, target: Target, server: Release, experts: bool = False
) -> ServingKernel | None:
    """None where the release refuses the scheme.

    Of vLLM, a release that predates the kernel still gets an answer: `check_faults` reports that
    it is too old, with the version to upgrade to, and one fault should give one finding.
    """
    rows_of = tables_of(server).kernel_rows
    if packing_of(scheme):
        rows_of = partial(qweight.kernel_rows, server.name)
    for row in rows_of(scheme, experts):
        if target.is_in(row.targets) and row.evidence.holds(server):
            return replace(
                row.kernel,
                source=row.evidence.source,
                versions=row.evidence.versions,
                shapes_unconfirmed=row.evidence.doubt_for(server),
            )
    return None


def why_no_kernel(scheme: Scheme, target: Target, server: Release, experts: bool) -> str:
    """It may be empty."""
    explain = qweight.why_no_kernel if packing_of(scheme) else tables_of(server).why_no_kernel
    return explain(scheme, target, server, experts)


def has_kernels(scheme: Scheme, target: Target, server: Release, has_experts: bool) -> bool:
    return all(serving_kernel(scheme, target, server, x) for x in {False, has_experts})


def default_scheme(target: Target, server: Release, has_experts: bool = False) -> Scheme:
    """fp8 where it is native, and else the first that the server has kernels for."""
    kernel = serving_kernel(FP8_DYNAMIC, target, server)
    native = [FP8_DYNAMIC] if kernel and kernel.mode == "native" else []
    choices = (*native, INT8, FP8_DYNAMIC, NVFP4A16)
    return next((x for x in choices if has_kernels(x, target, server, has_experts)), choices[0])


def served_gemm(
    scheme: Scheme, target: Target | None, server: Release, experts: bool = False
) -> Gemm:
    """The arithmetic that `target` applies; with no target or no kernel, the scheme's own."""
    kernel = serving_kernel(scheme, target, server, experts) if target else None
    return kernel.gemm if kernel else scheme.gemm
