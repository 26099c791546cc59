"""The results of `bench`, as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qconvert.commands.bench import Benchmark, Mean, Timing
from qconvert.reports.terminal import print_findings, print_table, show

if TYPE_CHECKING:
    from qconvert.kernels.gpu.compiling import Compiled

_BASELINES = ("platform", "bf16", "fp16", "fp32")


def print_compiled(kernels: Sequence["Compiled"]) -> None:
    is_fleet = len({kernel.target for kernel in kernels}) > 1
    rows = [
        [
            f"{kernel.kind} on {kernel.target}" if is_fleet else kernel.kind,
            kernel.kernel,
            kernel.config,
            kernel.instruction or "-",
            "ok" if kernel.ok else kernel.problem,
            f"{kernel.shared_bytes / 1024:.0f} of {kernel.shared_limit / 1024:.0f} KiB",
        ]
        for kernel in kernels
    ]
    print_table(["kind", "kernel", "tile", "instruction", "result", "shared memory"], rows, 5)


def print_benchmark(result: Benchmark) -> None:
    timings = result.timings
    baselines = [name for name in _BASELINES if any(name in t.ratios for t in timings)]
    speed_titles = ["TFLOP/s", "GB/s", *(f"x {name}" for name in baselines)]

    def speeds(row: Timing | Mean) -> list[str]:
        ratios = (f"{row.ratios[name]:.2f}" if name in row.ratios else "-" for name in baselines)
        digits = 3 if row.tflops < 10 else 0
        return [f"{row.tflops:.{digits}f}", f"{row.gb_per_second:.1f}", *ratios]

    def sizes(row: Timing) -> list[str]:
        return [str(row.shape.m), str(row.shape.n), str(row.shape.k), f"{row.seconds * 1e6:.1f}"]

    if timings:
        rows = [[t.kind, t.shape.name, *sizes(t), *speeds(t)] for t in timings]
        print_table(["kind", "matrix", "M", "N", "K", "us", *speed_titles], rows, 2)
        rows = [[mean.kind, mean.phase, *speeds(mean)] for mean in result.means]
        print_table(["geometric mean", "phase", *speed_titles], rows, 2)
        show("A ratio above 1 means that ours is faster. Only ours also rounds the input.")
    for gemm, name in dict.fromkeys((t.kind, t.platform_kernel) for t in timings):
        if name:
            show(f"The platform's {gemm} kernel is {name}.")
    show(", ".join(f"{name} {v}" for name, v in result.execution["versions"].items()) + "\n")
    print_findings(result.findings)
