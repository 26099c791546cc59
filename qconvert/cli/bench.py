from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from qconvert.cli.flags import Json
from qconvert.cli.output import print_json
from qconvert.reports.report import EXIT_STATUS, REPORT_FORMAT, Verdict


def bench(
    device: Annotated[str, Option(help="Where to run: auto, cpu, cuda or cuda:1.")] = "auto",
    target: Annotated[
        str | None, Option(help="Take the kernels of these GPUs: sm120, h100,a100, or auto.")
    ] = None,
    compile_only: Annotated[
        bool, Option("--compile-only", help="Compile for the target, which need not be present.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check, then time, the bundled GEMM kernels on this machine."""
    from qconvert.cli.bench_tables import print_benchmark, print_compiled
    from qconvert.commands import bench as command
    from qconvert.reports.terminal import show

    verdict: Verdict
    if compile_only:
        name, kernels = command.compile_kernels(device, target)
        verdict = "pass" if all(kernel.ok for kernel in kernels) else "fail"
        document = {"target": name, "kernels": [asdict(kernel) for kernel in kernels]}
        summary = f"for {name} (compiled, not run)"
        if not as_json:
            print_compiled(kernels)
    else:
        result = command.bench(device, target)
        verdict = "fail" if result.findings else "pass"
        document = asdict(result)
        summary = f"on {result.execution['device_name']} ({result.execution['kernels']})"
        if not as_json:
            print_benchmark(result)
    if as_json:
        print_json({"format": REPORT_FORMAT, "verdict": verdict, **document})
    else:
        show(f"{verdict.upper()} {summary}", verdict)
    raise Exit(EXIT_STATUS[verdict])
