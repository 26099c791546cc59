"""The self-test of a checkpoint that is yet to be made or read, run before the long work."""

import torch

from qconvert.checks.contents import Contents
from qconvert.checks.self_test.kernel_choice import Kernels, check_ahead
from qconvert.errors import QconvertError
from qconvert.formats.schemes import FP8_DYNAMIC
from qconvert.kernels.devices import parse_devices
from qconvert.options import QuantizeOptions, VerifyOptions
from qconvert.planning.plan import Plan
from qconvert.reports.report import Report
from qconvert.runtime.weights import Serving
from qconvert.servers.interface import server_of
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import Target


def before_quantizing(plan: Plan, options: QuantizeOptions) -> None:
    others = [*(plan.budget.schemes if plan.budget else ()), *[FP8_DYNAMIC] * plan.prices_int8]
    contents = Contents(plan.source, plan.padded, plan.schemes, None)
    for target in dict.fromkeys(x.target for x in plan.deployment.members):
        serving = Serving(target, plan.deployment.server, plan.deployment.tp, None)
        dtype = getattr(torch, server_of(plan.deployment.server).dtype(plan.config, target))
        kernels = check_ahead(contents, serving, parse_devices(options.device), dtype, others)
        check_native(kernels, options.require_native)


def before_verifying(
    report: Report, contents: Contents, target: Target | None, options: VerifyOptions
) -> None:
    assert report.dtype
    serving = Serving(target, parse_server(report.server), report.tp, None)
    devices, dtype = parse_devices(options.device), getattr(torch, report.dtype)
    check_native(check_ahead(contents, serving, devices, dtype), options.require_native)


def check_native(kernels: Kernels | None, is_required: bool) -> None:
    if is_required and kernels and not kernels.native:
        cause = next((x for x in kernels.findings if x.code.startswith("kernel-self-test")), None)
        raise QconvertError(
            f"--require-native: the run would be {kernels.description}"
            + (f". {cause.message}" if cause else ""),
            f"{cause.fix}; or drop --require-native" if cause else "drop --require-native",
        )
