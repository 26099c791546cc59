"""The self-test: before a GPU judges a checkpoint, its kernels must get that one's shapes right.

The operands are made up and sound, so a fault here is qconvert's or the machine's.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from qconvert import rules
from qconvert.checks import thresholds
from qconvert.checks.self_test.child_process import Candidate, Outcome, Trial, run_trials
from qconvert.checks.self_test.worker import judge_here
from qconvert.findings import Finding, merge
from qconvert.formats.base import Gemm
from qconvert.kernels import gpu
from qconvert.kernels.devices import device_target, has_context
from qconvert.kernels.interface import BUNDLED_GEMMS
from qconvert.kernels.platform import platform_kernels
from qconvert.kernels.readiness import missing_build_tools
from qconvert.progress import progress

# Neither fills its last tile.
_DECODE_ROWS, _PREFILL_ROWS = 3, 300

TOLERANCE = thresholds.KERNEL_ERROR

Candidates = Callable[[torch.device, Gemm, int, int, torch.dtype], list[Candidate]]

# A trial is run once in a process: before its first work on the GPU, where that can be foreseen.
_known: dict[tuple[torch.device, Trial], Outcome] = {}


@dataclass(frozen=True)
class SelfTest:
    """`trusted`: our Triton kernels ran every case that they support, and got each right."""

    findings: list[Finding]
    trusted: bool


def platform_candidates(
    device: torch.device, gemm: Gemm, n: int, k: int, dtype: torch.dtype
) -> list[Candidate]:
    target = device_target(device)
    is_fp8 = BUNDLED_GEMMS[gemm].weights.number == "float8"
    tolerance = thresholds.FAST_FP8_KERNEL_ERROR if is_fp8 else thresholds.KERNEL_ERROR
    kernels = platform_kernels(gemm, target, n, k, dtype) if target else []
    return [Candidate(kernel.name, kernel, False, tolerance) for kernel in kernels]


def gpu_candidates(
    device: torch.device, gemm: Gemm, n: int, k: int, dtype: torch.dtype
) -> list[Candidate]:
    """Our Triton kernel and the platform's. None on a CPU, which has nothing to be trusted with."""
    target = device_target(device)
    if device.type == "cpu" or target is None:
        return []
    ours = Candidate("qconvert's Triton kernel", gpu.linear, True, thresholds.KERNEL_ERROR)
    theirs = platform_candidates(device, gemm, n, k, dtype)
    return [ours, *theirs] if gpu.supports(gemm, target.name) else theirs


def can_store(gemm: Gemm, k: int) -> bool:
    return k % BUNDLED_GEMMS[gemm].format.column_multiple == 0


def self_test(
    device: torch.device,
    cases: Iterable[tuple[Gemm, int, int]],
    dtype: torch.dtype,
    candidates: Candidates = gpu_candidates,
) -> SelfTest:
    """`cases` are the kind, N and K of each matrix that a rank multiplies by."""
    trials = [
        Trial(kernel, gemm, m, n, k, dtype, with_bias=m == _DECODE_ROWS)
        for gemm, n, k in dict.fromkeys(cases)
        if n and k and can_store(gemm, k)  # other shapes are the checkpoint's fault
        for kernel in candidates(device, gemm, n, k, dtype)
        for m in (_DECODE_ROWS, _PREFILL_ROWS)
    ]
    new = {x.trial: x for x in _run(device, [x for x in trials if (device, x) not in _known])}
    _known.update({(device, trial): x for trial, x in new.items() if x.status != "not-run"})
    outcomes = [new.get(trial) or _known[device, trial] for trial in trials]
    ours = {outcome.status for outcome in outcomes if outcome.trial.kernel.is_ours}
    return SelfTest(findings_of(outcomes, device, "emulation is used instead"), ours == {"right"})


def _run(device: torch.device, trials: Sequence[Trial]) -> list[Outcome]:
    """A GPU in exclusive mode admits no child while this process uses it, as a caller's may.

    Our kernels, which would run in this process anyway, are then tested in it.
    """
    is_held = bool(trials) and has_context(device)
    if is_held:
        torch.cuda.empty_cache()
    outcomes = run_with_progress(f"testing the kernels on {device}", device, trials)
    return [
        judge_here(x.trial, device)
        if is_held and x.status == "not-run" and x.trial.kernel.is_ours
        else x
        for x in outcomes
    ]


def run_with_progress(label: str, device: torch.device, trials: Sequence[Trial]) -> list[Outcome]:
    outcomes = []
    if trials:
        with progress(label, len(trials)) as advance:
            for outcome in run_trials(device, trials):
                outcomes.append(outcome)
                advance(1)
    return outcomes


def findings_of(outcomes: Iterable[Outcome], device: torch.device, effect: str) -> list[Finding]:
    """`effect` says what follows when a kernel of ours cannot be relied on."""
    faults = (outcome for outcome in outcomes if outcome.status not in ("right", "absent"))
    return merge(_finding(outcome, device, effect) for outcome in faults)


def _finding(outcome: Outcome, device: torch.device, effect: str) -> Finding:
    """A warning, since none of these says anything against a checkpoint."""
    trial, name = outcome.trial, outcome.trial.kernel.name
    shape = f"{trial.gemm} at M={trial.m}, N={trial.n}, K={trial.k}"
    where = f"{name} ({shape}) on {device}"
    is_unstarted = trial.kernel.linear is gpu.linear and outcome.status == "not-run"
    is_refused = trial.kernel.is_ours and outcome.status == "refused"
    if (is_unstarted or is_refused) and (lacks := missing_build_tools()):
        message = f"Triton needs {' and '.join(lacks)} to launch a kernel, so {effect}"
        fix = "install gcc and Python's headers, as with `apt-get install gcc python3-dev`"
        return rules.finding("kernel-self-test-incomplete", where, message, fix)
    if outcome.status == "not-run":
        consequence = f", so {effect}" if trial.kernel.is_ours else ""
        message = f"{name} could not be tested on {shape}{consequence}: {outcome.detail}"
        fix = "check that the device works, is not held by another program "
        fix += "and has free memory, then run qconvert bench"
        return rules.finding("kernel-self-test-incomplete", where, message, fix)
    verb = "gave a wrong answer" if outcome.status == "wrong" else "failed"
    what = f"{name} {verb} on {shape}: {outcome.detail}"
    if trial.kernel.is_ours:
        message = f"{what}. The fault is qconvert's, and {effect}"
        return rules.finding("kernel-self-test-failed", where, message)
    code = "platform-kernel-wrong" if outcome.status == "wrong" else "platform-kernel-refused"
    message = f"{what}. The operands were sound, so the fault is in this machine's software"
    fix = "install builds of torch and vLLM, and a driver, that support this device"
    return rules.finding(code, where, message, fix, severity="warning", subject="machine")
