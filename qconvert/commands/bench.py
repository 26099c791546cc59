"""`qconvert bench`: check the bundled GEMM kernels, then time them; or only compile them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import linear as float_linear

from qconvert.checks.self_test import run as machine
from qconvert.checks.self_test.child_process import Candidate, KernelTest, Outcome
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.formats.base import Gemm
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.schemes import INT8, Scheme
from qconvert.kernels import gpu, samples
from qconvert.kernels.arranging import on_device
from qconvert.kernels.devices import describe_run, device_name, device_target, parse_devices
from qconvert.kernels.interface import BUNDLED_GEMMS, all_kinds, kind_name
from qconvert.kernels.platform import PlatformKernel
from qconvert.kernels.shapes import SHAPES, Shape
from qconvert.kernels.timing import Call, best_seconds, cpu_seconds
from qconvert.progress import progress
from qconvert.targets.fleet import AUTO, architectures, fleet_of, is_auto, split_targets
from qconvert.targets.gpus import Target
from qconvert.thresholds import KERNEL_ERROR

if TYPE_CHECKING:
    from qconvert.kernels.gpu.compiling import Compiled

# On a CPU, M and N are cut to these sizes, so that the run takes a minute or two.
_CPU_ROWS = 256
_CPU_WEIGHTS = 1 << 24
# A CPU without an instruction for a type may take 50 times as long as in fp32.
_HOPELESS_SLOWDOWN = 6
_PROBE_WIDTH = 512

_FLOAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
PLATFORM = "platform"


@dataclass(frozen=True)
class Timing:
    """`ratios` are our speed over each baseline's: above 1, ours is the faster."""

    gemm: Gemm
    shape: Shape
    seconds: float
    tflops: float
    gb_per_second: float
    ratios: dict[str, float]
    platform_kernel: str | None
    variant: str = ""

    @property
    def kind(self) -> str:
        return kind_name(self.gemm, self.variant)


@dataclass(frozen=True)
class Mean:
    """Geometric means over the shapes of one phase; a ratio's over those that have it."""

    gemm: Gemm
    phase: str
    tflops: float
    gb_per_second: float
    ratios: dict[str, float]
    variant: str = ""

    @property
    def kind(self) -> str:
        return kind_name(self.gemm, self.variant)


@dataclass(frozen=True)
class Benchmark:
    target: str | None
    execution: dict[str, Any]
    findings: list[Finding]
    timings: list[Timing]
    means: list[Mean]


def bench(
    device: str = "auto", target: str | None = None, shapes: Sequence[Shape] | None = None
) -> Benchmark:
    """Runs the kinds of the newest vLLM on each `target`: by default a GPU's, on a CPU all."""
    where, shapes = _one_device(device), shapes or SHAPES
    own = device_target(where)
    on_cpu = where.type == "cpu"
    chosen = _targets(target, where) if target or not on_cpu else []
    if not on_cpu and not (own and gpu.supports(INT8.gemm, own.name)):
        _require_triton()
        raise _unknown_gpu(where)
    dtype = torch.bfloat16 if own and own.has_bf16 else torch.float16
    cases = {
        (shape, gemm, variant): _tests(where, gemm, variant, shape, dtype)
        for shape in (_cut_for_cpu(shapes) if on_cpu else shapes)
        for gemm, variant in (machine.served_kinds(chosen) if chosen else all_kinds())
        if machine.can_store(gemm, shape.k)
    }
    tests = [test for case in cases.values() for test in case]
    outcomes = machine.run_with_progress("checking", where, tests)
    timings = _time_the_right_ones(cases, outcomes, where)
    findings = machine.findings_of(outcomes, where, "it was not timed")
    return Benchmark(
        ",".join(x.name for x in chosen) or None,
        _execution(where, native=not on_cpu and chosen == [own]),
        [replace(finding, severity="error") for finding in findings],
        timings,
        means(timings),
    )


def compile_kernels(
    device: str = "auto", target: str | None = None
) -> tuple[str, list["Compiled"]]:
    """The target's name, and each kernel as compiled for it. A named target needs no GPU."""
    chosen = [x.name for x in _targets(target, _one_device(device))]
    if "cpu" in chosen:
        raise QconvertError("--compile-only needs a GPU target", "name one, as in --target sm120")
    _require_triton()
    from qconvert.kernels.gpu.compiling import compile_all

    compiled: list[Compiled] = []
    for name in chosen:
        with progress(f"compiling for {name}", len(BUNDLED_GEMMS)) as advance:
            for gemm in BUNDLED_GEMMS:
                compiled += (replace(x, target=name) for x in compile_all(name, [gemm]))
                advance(1)
    return ",".join(chosen), compiled


def means(timings: Iterable[Timing]) -> list[Mean]:
    groups: dict[tuple[Gemm, str, str], list[Timing]] = {}
    for timing in timings:
        phase = "decode" if timing.shape.is_decode else "prefill"
        groups.setdefault((timing.gemm, timing.variant, phase), []).append(timing)
    return [
        Mean(
            gemm,
            phase,
            geometric_mean(timing.tflops for timing in group),
            geometric_mean(timing.gb_per_second for timing in group),
            {
                name: geometric_mean(t.ratios[name] for t in group if name in t.ratios)
                for name in dict.fromkeys(name for timing in group for name in timing.ratios)
            },
            variant,
        )
        for (gemm, variant, phase), group in groups.items()
    ]


def _one_device(text: str) -> torch.device:
    first, *others = parse_devices(text)
    if others:
        raise QconvertError("bench times one device at a time", f"use --device {first}")
    return first


def _targets(text: str | None, device: torch.device) -> list[Target]:
    def own() -> str:
        if found := device_target(device):
            return found.name
        raise _unknown_gpu(device)

    names = split_targets(AUTO if text is None else text)
    return architectures(fleet_of(own() if is_auto(x) else x for x in names))


def _unknown_gpu(device: torch.device) -> QconvertError:
    return QconvertError(f"qconvert has no kernels for {device_name(device)}", "use --device cpu")


def _require_triton() -> None:
    if find_spec("triton") is None:
        raise QconvertError("the GPU kernels need Triton", "install it with: pip install triton")


def _cut_for_cpu(shapes: Iterable[Shape]) -> list[Shape]:
    """Of shapes that become alike, the one that was cut least stays."""
    by_size: dict[tuple[int, int, int], Shape] = {}
    for shape in sorted(shapes, key=lambda shape: shape.n * shape.k):
        most_rows = _CPU_WEIGHTS // shape.k // FP8_BLOCK * FP8_BLOCK
        cut = replace(shape, m=min(shape.m, _CPU_ROWS), n=min(shape.n, most_rows))
        by_size.setdefault((cut.m, cut.n, cut.k), cut)
    return list(by_size.values())


def _execution(device: torch.device, native: bool) -> dict[str, Any]:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        kernels = f"emulation by qconvert's CPU kernels, on {threads} thread{'s' * (threads > 1)}"
    else:
        kernels = ("" if native else "emulation by ") + "qconvert's Triton kernels"
    return describe_run([device], native, kernels)


def _tests(
    device: torch.device, gemm: Gemm, variant: Scheme | None, shape: Shape, dtype: torch.dtype
) -> list[KernelTest]:
    """Ours first, then the platform's."""
    if device.type == "cpu":
        from qconvert.kernels import cpu

        ours = Candidate("qconvert's CPU kernel", cpu.linear, True, KERNEL_ERROR)
        theirs = machine.platform_candidates(device, gemm, shape.n, shape.k, dtype, variant)
        kernels = [ours, *(c for c in theirs if _is_bearable(_platform_kernel(c), shape.m))]
    else:
        kernels = machine.gpu_candidates(device, gemm, shape.n, shape.k, dtype, variant)
    return [
        KernelTest(kernel, gemm, shape.m, shape.n, shape.k, dtype, False, variant)
        for kernel in kernels
    ]


def _float_product(m: int, n: int, k: int, dtype: torch.dtype, device: torch.device) -> Call:
    rows = samples.sample_input(samples.INPUT_PERIOD, k, dtype).to(device)
    return partial(float_linear, samples.repeat_rows(rows, m), samples.repeat_rows(rows, n))


@cache
def _is_bearable(baseline: PlatformKernel | torch.dtype, m: int) -> bool:
    """Whether this CPU runs a baseline at a useful speed, judged on a small matrix."""
    n = k = _PROBE_WIDTH
    cpu = torch.device("cpu")
    if isinstance(baseline, PlatformKernel):
        x = samples.sample_input(m, k, torch.bfloat16)
        weight = samples.sample_weight(BUNDLED_GEMMS[baseline.gemm], n, k)
        call: Call = baseline.prepare(baseline.gemm, x, weight).run
    else:
        call = _float_product(m, n, k, baseline, cpu)
    calls = call, _float_product(m, n, k, torch.float32, cpu)
    try:
        theirs, fp32 = (min(cpu_seconds(call) for _ in range(3)) for call in calls)
    except RuntimeError:  # this build of torch has no such kernel for CPUs
        return False
    return theirs < _HOPELESS_SLOWDOWN * fp32


def _platform_kernel(candidate: Candidate) -> PlatformKernel:
    assert isinstance(candidate.linear, PlatformKernel)
    return candidate.linear


def _time_the_right_ones(
    cases: dict[tuple[Shape, Gemm, Scheme | None], list[KernelTest]],
    outcomes: list[Outcome],
    device: torch.device,
) -> list[Timing]:
    right = {outcome.test for outcome in outcomes if outcome.status == "right"}
    timings = []
    with progress("timing", len(cases)) as advance:
        for (shape, *_), (ours, *theirs) in cases.items():
            if ours in right:
                platform = next((_platform_kernel(t.kernel) for t in theirs if t in right), None)
                timings.append(_time(ours, platform, shape, device))
            advance(1)
    kinds = [kind_name(gemm, x.name if x else "") for gemm, x in all_kinds()]
    return sorted(
        timings, key=lambda timing: (kinds.index(timing.kind), not timing.shape.is_decode)
    )


def _time(
    ours: KernelTest, other: PlatformKernel | None, shape: Shape, device: torch.device
) -> Timing:
    gemm, m, n, k = ours.gemm, shape.m, shape.n, shape.k
    x = samples.sample_input(m, k, ours.dtype).to(device)
    stored = samples.sample_weight(ours.scheme, n, k)
    weight = on_device(stored, device)
    calls: dict[str, Call] = {"ours": partial(ours.kernel.linear, gemm, x, weight)}
    if other:
        calls[PLATFORM] = other.prepare(gemm, x, stored.to(device)).run
    if device.type != "cpu" or _is_bearable(ours.dtype, m):
        calls[_FLOAT_NAMES[ours.dtype]] = _float_product(m, n, k, ours.dtype, device)
    if device.type == "cpu":
        calls["fp32"] = _float_product(m, n, k, torch.float32, device)
    best = best_seconds(calls, device)
    seconds = best.pop("ours")
    moved = x.nbytes + sum(t.nbytes for t in weight.tensors().values()) + m * n * x.element_size()
    return Timing(
        gemm,
        shape,
        seconds,
        tflops=2 * m * n * k / seconds / 1e12,
        gb_per_second=moved / seconds / 1e9,
        ratios={name: theirs / seconds for name, theirs in best.items()},
        platform_kernel=other.name if other else None,
        variant=ours.variant.name if ours.variant else "",
    )
