"""The self-test: before a GPU judges a checkpoint, its kernels must get that one's shapes right.

The operands are made up and sound, so a fault here is qconvert's or the machine's.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import torch

from qconvert import rules, thresholds
from qconvert.checks.self_test.child_process import Candidate, KernelTest, Outcome, run_tests
from qconvert.checks.self_test.worker import judge_here
from qconvert.findings import Finding, merge
from qconvert.formats.base import Gemm
from qconvert.formats.schemes import SCHEMES, Scheme
from qconvert.kernels import gpu
from qconvert.kernels.devices import device_target, has_context
from qconvert.kernels.interface import BUNDLED_GEMMS, all_kinds
from qconvert.kernels.platform import platform_kernels
from qconvert.kernels.readiness import missing_build_tools
from qconvert.progress import progress
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import Target

# Neither fills its last tile.
_DECODE_ROWS, _PREFILL_ROWS = 3, 300


Candidates = Callable[[torch.device, Gemm, int, int, torch.dtype, Scheme | None], list[Candidate]]

# The kind, N and K of a matrix that a rank multiplies by, then any variant of the kind.
Case = tuple[Gemm, int, int] | tuple[Gemm, int, int, Scheme]

# A test is run once in a process: before its first work on the GPU, where that can be foreseen.
_known: dict[tuple[torch.device, KernelTest], Outcome] = {}


@dataclass(frozen=True)
class SelfTest:
    """`trusted`: our Triton kernels ran every case that they support, and got each right."""

    findings: list[Finding]
    trusted: bool


def platform_candidates(
    device: torch.device, gemm: Gemm, n: int, k: int, dtype: torch.dtype, variant: Scheme | None
) -> list[Candidate]:
    target = device_target(device)
    is_fp8 = BUNDLED_GEMMS[gemm].weights.number == "float8"
    tolerance = thresholds.FAST_FP8_KERNEL_ERROR if is_fp8 else thresholds.KERNEL_ERROR
    kernels = platform_kernels(gemm, target, n, k, dtype, variant) if target else []
    return [Candidate(kernel.name, kernel, False, tolerance) for kernel in kernels]


def gpu_candidates(
    device: torch.device,
    gemm: Gemm,
    n: int,
    k: int,
    dtype: torch.dtype,
    variant: Scheme | None = None,
) -> list[Candidate]:
    """Our Triton kernel and the platform's. None on a CPU, which has nothing to be trusted with."""
    target = device_target(device)
    if device.type == "cpu" or target is None:
        return []
    ours = Candidate("qconvert's Triton kernel", gpu.linear, True, thresholds.KERNEL_ERROR)
    theirs = platform_candidates(device, gemm, n, k, dtype, variant)
    return [ours, *theirs] if gpu.supports(gemm, target.name) else theirs


def can_store(gemm: Gemm, k: int) -> bool:
    return k % BUNDLED_GEMMS[gemm].format.column_multiple == 0


def served_kinds(targets: Iterable[Target]) -> list[tuple[Gemm, Scheme | None]]:
    """Those that the newest vLLM runs on any of `targets`, each followed by its variants."""
    uses = product((*SCHEMES.values(), *BUNDLED_GEMMS.values()), targets, (False, True))
    kernels = (serving_kernel(scheme, target, NEWEST, experts) for scheme, target, experts in uses)
    served = {kernel.gemm for kernel in kernels if kernel}
    return [kind for kind in all_kinds() if kind[0] in served]


def self_test(
    device: torch.device,
    cases: Iterable[Case],
    dtype: torch.dtype,
    candidates: Candidates = gpu_candidates,
) -> SelfTest:
    whole = ((*x[:3], x[3] if len(x) == 4 else None) for x in cases)
    tests = [
        KernelTest(kernel, gemm, m, n, k, dtype, m == _DECODE_ROWS, variant)
        for gemm, n, k, variant in dict.fromkeys(whole)
        if n and k and can_store(gemm, k)  # other shapes are the checkpoint's fault
        for kernel in candidates(device, gemm, n, k, dtype, variant)
        for m in (_DECODE_ROWS, _PREFILL_ROWS)
    ]
    new = {x.test: x for x in _run(device, [x for x in tests if (device, x) not in _known])}
    _known.update({(device, test): x for test, x in new.items() if x.status != "not-run"})
    outcomes = [new.get(test) or _known[device, test] for test in tests]
    ours = {outcome.status for outcome in outcomes if outcome.test.kernel.is_ours}
    return SelfTest(findings_of(outcomes, device, "emulation is used instead"), ours == {"right"})


def _run(device: torch.device, tests: Sequence[KernelTest]) -> list[Outcome]:
    """A GPU in exclusive mode admits no child while this process uses it, as a caller's may.

    Our kernels, which would run in this process anyway, are then tested in it.
    """
    is_held = bool(tests) and has_context(device)
    if is_held:
        torch.cuda.empty_cache()
    outcomes = run_with_progress(f"testing the kernels on {device}", device, tests)
    for at, outcome in enumerate(outcomes):
        if is_held and outcome.status == "not-run" and outcome.test.kernel.is_ours:
            outcomes[at] = judge_here(outcome.test, device)
    return outcomes


def run_with_progress(
    label: str, device: torch.device, tests: Sequence[KernelTest]
) -> list[Outcome]:
    outcomes = []
    if tests:
        with progress(label, len(tests)) as advance:
            for outcome in run_tests(device, tests):
                outcomes.append(outcome)
                advance(1)
    return outcomes


def findings_of(outcomes: Iterable[Outcome], device: torch.device, effect: str) -> list[Finding]:
    """`effect` says what follows when a kernel of ours cannot be relied on."""
    faults = (outcome for outcome in outcomes if outcome.status not in ("right", "absent"))
    return merge(_finding(outcome, device, effect) for outcome in faults)


def _finding(outcome: Outcome, device: torch.device, effect: str) -> Finding:
    """A warning, since none of these says anything against a checkpoint."""
    test, name = outcome.test, outcome.test.kernel.name
    shape = f"{test.kind} at M={test.m}, N={test.n}, K={test.k}"
    where = f"{name} ({shape}) on {device}"
    is_unstarted = test.kernel.linear is gpu.linear and outcome.status == "not-run"
    is_refused = test.kernel.is_ours and outcome.status == "refused"
    if (is_unstarted or is_refused) and (lacks := missing_build_tools()):
        message = f"Triton needs {' and '.join(lacks)} to launch a kernel, so {effect}"
        fix = "install gcc and Python's headers, as with `apt-get install gcc python3-dev`"
        return rules.finding("kernel-self-test-incomplete", where, message, fix)
    if outcome.status == "not-run":
        consequence = f", so {effect}" if test.kernel.is_ours else ""
        message = f"{name} could not be tested on {shape}{consequence}: {outcome.detail}"
        return rules.finding("kernel-self-test-incomplete", where, message)
    verb = "gave a wrong answer" if outcome.status == "wrong" else "failed"
    what = f"{name} {verb} on {shape}: {outcome.detail}"
    if test.kernel.is_ours:
        message = f"{what}. The fault is qconvert's, and {effect}"
        return rules.finding("kernel-self-test-failed", where, message)
    code = "platform-kernel-wrong" if outcome.status == "wrong" else "platform-kernel-refused"
    message = f"{what}. The operands were sound, so the fault is in this machine's software"
    return rules.finding(code, where, message)
