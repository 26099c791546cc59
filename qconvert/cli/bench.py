from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from qconvert.cli.flags import Json
from qconvert.cli.output import print_json
from qconvert.reports.report import EXIT_STATUS, REPORT_FORMAT, Verdict
from qconvert.reports.terminal import print_findings, print_table, show

if TYPE_CHECKING:
    from qconvert.commands.bench import Benchmark, Mean, Timing
    from qconvert.kernels.gpu.compiling import Compiled

_YARDSTICKS = ("platform", "bf16", "fp16", "fp32")


def bench(
    device: Annotated[str, Option(help="Where to run: auto, cpu, cuda or cuda:1.")] = "auto",
    target: Annotated[
        str | None, Option(help="Take the kernels of this GPU: sm120, h100, mi300x, or auto.")
    ] = None,
    compile_only: Annotated[
        bool, Option("--compile-only", help="Compile for the target, which need not be present.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check, then time, the bundled GEMM kernels on this machine."""
    from qconvert.commands import bench as verb

    verdict: Verdict
    if compile_only:
        name, kernels = verb.compile_kernels(device, target)
        verdict = "pass" if all(kernel.ok for kernel in kernels) else "fail"
        document = {"target": name, "kernels": [asdict(kernel) for kernel in kernels]}
        summary = f"for {name} (compiled, not run)"
        if not as_json:
            _print_compiled(kernels)
    else:
        result = verb.bench(device, target)
        verdict = "fail" if result.findings else "pass"
        document = asdict(result)
        summary = f"on {result.execution['device_name']} ({result.execution['kernels']})"
        if not as_json:
            _print_benchmark(result)
    if as_json:
        print_json({"format": REPORT_FORMAT, "verdict": verdict, **document})
    else:
        show(f"{verdict.upper()} {summary}", verdict)
    raise Exit(EXIT_STATUS[verdict])


def _print_compiled(kernels: Sequence["Compiled"]) -> None:
    rows = [
        [
            kernel.gemm,
            kernel.kernel,
            kernel.config,
            kernel.instruction or "-",
            "ok" if kernel.ok else kernel.problem,
            f"{kernel.shared_bytes / 1024:.0f} of {kernel.shared_limit / 1024:.0f} KiB",
        ]
        for kernel in kernels
    ]
    print_table(["kind", "kernel", "tile", "instruction", "result", "shared memory"], rows, 5)


def _print_benchmark(result: "Benchmark") -> None:
    timings = result.timings
    yardsticks = [name for name in _YARDSTICKS if any(name in t.ratios for t in timings)]
    speed_titles = ["TFLOP/s", "GB/s", *(f"x {name}" for name in yardsticks)]

    def speeds(row: "Timing | Mean") -> list[str]:
        ratios = (f"{row.ratios[name]:.2f}" if name in row.ratios else "-" for name in yardsticks)
        digits = 3 if row.tflops < 10 else 0
        return [f"{row.tflops:.{digits}f}", f"{row.gb_per_second:.1f}", *ratios]

    def sizes(row: "Timing") -> list[str]:
        return [str(row.shape.m), str(row.shape.n), str(row.shape.k), f"{row.seconds * 1e6:.1f}"]

    if timings:
        rows = [[t.gemm, t.shape.name, *sizes(t), *speeds(t)] for t in timings]
        print_table(["kind", "matrix", "M", "N", "K", "us", *speed_titles], rows, 2)
        rows = [[mean.gemm, mean.phase, *speeds(mean)] for mean in result.means]
        print_table(["geometric mean", "phase", *speed_titles], rows, 2)
        show("A ratio above 1 means that ours is faster. Only ours also rounds the input.")
    for gemm, name in dict.fromkeys((t.gemm, t.platform_kernel) for t in timings):
        if name:
            show(f"The platform's {gemm} kernel is {name}.")
    show(", ".join(f"{name} {v}" for name, v in result.execution["versions"].items()) + "\n")
    print_findings(result.findings)
