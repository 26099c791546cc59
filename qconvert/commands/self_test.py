"""The self-test of a checkpoint that is yet to be made or read, run before the long work."""

from collections.abc import Sequence

import torch

from qconvert.checks.contents import Contents
from qconvert.checks.self_test.kernel_choice import Kernels, check_ahead
from qconvert.errors import QconvertError
from qconvert.formats.schemes import FP8_DYNAMIC, Scheme
from qconvert.kernels.devices import parse_devices
from qconvert.planning.plan import Plan
from qconvert.reports.report import Report
from qconvert.runtime.weights import Serving
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.dtypes import serving_dtype
from qconvert.targets.gpus import Target


def before_quantizing(plan: Plan, device: str, require_native: bool) -> None:
    target, server = plan.deployment.target, plan.deployment.server
    others = [*(plan.budget.schemes if plan.budget else ()), *[FP8_DYNAMIC] * plan.prices_int8]
    contents = Contents(plan.source, plan.padded, plan.schemes, None)
    serving = Serving(target, server, plan.deployment.tp, None)
    _check(contents, serving, device, serving_dtype(plan.config, target), require_native, others)


def before_verifying(
    report: Report, contents: Contents, target: Target | None, device: str, require_native: bool
) -> None:
    assert report.dtype
    serving = Serving(target, parse_server(report.server), report.tp, None)
    _check(contents, serving, device, report.dtype, require_native)


def demand_native(kernels: Kernels) -> None:
    if not kernels.native:
        cause = next((x for x in kernels.findings if x.code.startswith("kernel-self-test")), None)
        raise QconvertError(
            f"--require-native: the run would be {kernels.description}"
            + (f". {cause.message}" if cause else ""),
            f"{cause.fix}; or drop --require-native" if cause else "drop --require-native",
        )


def _check(
    contents: Contents,
    serving: Serving,
    device: str,
    dtype: str,
    require_native: bool,
    others: Sequence[Scheme] = (),
) -> None:
    kernels = check_ahead(contents, serving, parse_devices(device), getattr(torch, dtype), others)
    if kernels and require_native:
        demand_native(kernels)
