"""The self-test, with faulty kernels run by real child processes on the CPU."""

import os
import signal
import sys
import time
from dataclasses import replace

import pytest
import torch

from qconvert.checks.self_test import child_process, worker
from qconvert.checks.self_test import run as machine
from qconvert.checks.self_test.child_process import Candidate, KernelTest, run_tests
from qconvert.checks.self_test.run import SelfTest, self_test
from qconvert.kernels import gpu, plain
from qconvert.kernels.interface import all_kinds
from qconvert.kernels.platform import NotInThisVersion
from qconvert.targets.gpus import TARGETS
from qconvert.thresholds import KERNEL_ERROR

CPU = torch.device("cpu")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch):
    monkeypatch.setattr(machine, "_known", {})


def noisy(gemm, x, weight, bias=None):
    os.write(1, b'["wrong", "printed by a kernel"]\n')
    return plain.linear(gemm, x, weight, bias)


def wrong_in_the_last_row(gemm, x, weight, bias=None):
    y = plain.linear(gemm, x, weight, bias)
    y[299:, -1] += 0.5
    return y


def loses_the_ragged_end(gemm, x, weight, bias=None):
    x = x.clone()
    x[:, -4:] = 0
    return plain.linear(gemm, x, weight, bias)


def does_not_round(gemm, x, weight, bias=None):
    return plain.linear("fp8-weight-only", x, weight, bias)


def forgets_the_bias(gemm, x, weight, bias=None):
    return plain.linear(gemm, x, weight)


def shifts_the_scales(gemm, x, weight, bias=None):
    return plain.linear(gemm, x, replace(weight, scale=weight.scale.roll(1, 0)), bias)


def gives_nan(gemm, x, weight, bias=None):
    return plain.linear(gemm, x, weight, bias) * torch.nan


def gives_one_row(gemm, x, weight, bias=None):
    return plain.linear(gemm, x[:1], weight, bias)


def raises(gemm, x, weight, bias=None):
    raise RuntimeError("no kernel image is available\nand a long trace")


def runs_out_of_memory(gemm, x, weight, bias=None):
    raise torch.OutOfMemoryError("CUDA out of memory")


def has_moved(gemm, x, weight, bias=None):
    raise NotInThisVersion("elsewhere")


def dies_on_one_shape(gemm, x, weight, bias=None):
    if len(x) == 3 and weight.shape[0] == 48:
        os.write(2, b"illegal instruction\n")
        os.kill(os.getpid(), signal.SIGKILL)
    return plain.linear(gemm, x, weight, bias)


def spoils_the_device(gemm, x, weight, bias=None):
    """Like a fault on a GPU: the process lives, and everything that it tries next fails."""
    torch.ones = torch.randn = lambda *args, **options: raises(gemm, x, weight)
    raise RuntimeError("an illegal memory access was encountered")


def hangs(gemm, x, weight, bias=None):
    time.sleep(600)


def ours(linear):
    return Candidate(linear.__name__, linear, True, KERNEL_ERROR)


def theirs(linear):
    return replace(ours(linear), is_ours=False)


def run(kernels, cases=(("fp8", 40, 72),)):
    return self_test(CPU, cases, BF16, lambda *case: kernels)


def test_sound_kernels_raise_no_alarm():
    shapes = [(1, 16), (130, 288), (20, 36)]
    cases = [(gemm, n, k, variant) for gemm, variant in all_kinds() for n, k in shapes]
    kernels = [ours(noisy), theirs(plain.linear), theirs(has_moved)]
    assert run(kernels, cases) == SelfTest([], trusted=True)


def test_each_kind_of_fault_is_told_apart():
    expected = {
        wrong_in_the_last_row: "wrong",
        loses_the_ragged_end: "wrong",
        does_not_round: "wrong",
        forgets_the_bias: "wrong",
        shifts_the_scales: "wrong",
        gives_nan: "wrong",
        gives_one_row: "wrong",
        raises: "refused",
        runs_out_of_memory: "not-run",
        spoils_the_device: "refused",
        plain.linear: "right",
    }
    tests = [KernelTest(ours(f), "fp8", 300, 64, 3420, BF16, with_bias=True) for f in expected]
    outcomes = list(run_tests(CPU, tests))
    assert {outcome.test.kernel.linear: outcome.status for outcome in outcomes} == expected
    assert outcomes[0].detail.startswith("1 of 19,200 outputs are off, the first at [299, 63]")


def test_our_fault_is_owned_up_to():
    result = run([ours(wrong_in_the_last_row), theirs(plain.linear)])
    (finding,) = result.findings
    assert not result.trusted
    assert (finding.code, finding.severity) == ("kernel-self-test-failed", "warning")
    assert (finding.subject, finding.count) == ("qconvert", 1)
    assert "The fault is qconvert's, and emulation is used" in finding.message
    assert "fp8 at M=300, N=40, K=72" in finding.where


def test_a_missing_compiler_is_the_machines_fault(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    (finding,) = run([ours(raises)]).findings
    assert (finding.code, finding.subject) == ("kernel-self-test-incomplete", "machine")
    assert "a C compiler" in finding.message and "gcc" in finding.fix


def test_the_platforms_faults_are_the_machines_and_leave_ours_trusted():
    result = run([theirs(raises), theirs(gives_nan), ours(plain.linear)])
    assert result.trusted
    assert [(finding.code, finding.subject, finding.count) for finding in result.findings] == [
        ("platform-kernel-refused", "machine", 2),
        ("platform-kernel-wrong", "machine", 2),
    ]
    assert "RuntimeError: no kernel image is available." in result.findings[0].message


def test_a_kernel_that_kills_the_process_is_named_and_the_rest_still_run(capfd):
    cases = [("int8", 16, 32), ("int8", 48, 32), ("int8", 64, 32)]
    result = run([ours(dies_on_one_shape), theirs(raises)], cases)
    refused, died = result.findings
    assert not result.trusted
    assert (died.code, died.count, refused.count) == ("kernel-self-test-failed", 1, 6)
    assert "dies_on_one_shape failed on int8 at M=3, N=48, K=32: the process died" in died.message
    assert "illegal instruction" in died.message
    assert "Traceback" not in capfd.readouterr().err


def test_a_kernel_that_hangs_is_stopped(monkeypatch):
    class ImpatientOnceCalled(child_process.SimpleQueue):
        """The limit is short only for the kernel, so a slow start cannot fail this test."""

        last = b""

        def get(self, timeout):
            self.last = super().get(timeout=1 if b"calling" in self.last else timeout)
            return self.last

    children, popen = [], child_process.subprocess.Popen

    def recorded(*args, **options):
        children.append(popen(*args, **options))
        return children[-1]

    monkeypatch.setattr(child_process, "SimpleQueue", ImpatientOnceCalled)
    monkeypatch.setattr(child_process.subprocess, "Popen", recorded)
    (outcome,) = run_tests(CPU, [KernelTest(ours(hangs), "int8", 1, 16, 16, BF16)])
    assert (outcome.status, outcome.detail) == ("refused", "no answer within 120 s")
    assert children[0].returncode == -signal.SIGKILL  # gone, and with it its hold on a GPU


@pytest.mark.parametrize("interpreter", ["#!/bin/sh\necho no driver >&2\nexit 3\n", None])
def test_a_child_that_cannot_start_blames_no_kernel(interpreter, monkeypatch, tmp_path):
    path = tmp_path / "python"
    if interpreter:
        path.write_text(interpreter)
        path.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(path))
    result = run([ours(plain.linear)])
    (finding,) = result.findings
    assert not result.trusted
    assert (finding.code, finding.count) == ("kernel-self-test-incomplete", 2)
    assert ("(exit status 3): no driver" if interpreter else "No such file") in finding.message


def test_a_cpu_has_nothing_to_test():
    assert self_test(CPU, [("int8", 16, 16)], BF16) == SelfTest([], trusted=False)


@pytest.mark.parametrize("supported", [True, False])
def test_what_a_gpu_is_asked_to_run(supported, monkeypatch):
    monkeypatch.setattr(machine, "device_target", lambda device: TARGETS["sm90"])
    monkeypatch.setattr(gpu, "supports", lambda gemm, target_name: supported)
    kernels = machine.gpu_candidates(torch.device("cuda:0"), "fp8", 64, 64, BF16)
    assert [kernel.linear for kernel in kernels if kernel.is_ours] == [gpu.linear] * supported
    assert kernels[-1].name == "torch._scaled_mm"


@pytest.mark.parametrize(("kernel", "trusted"), [(plain.linear, True), (gives_nan, False)])
def test_a_process_that_holds_an_exclusive_gpu_tests_our_kernels_itself(
    kernel, trusted, monkeypatch
):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    monkeypatch.setattr(machine, "has_context", lambda device: True)
    result = run([ours(kernel), theirs(dies_on_one_shape)], [("int8", 48, 32)])
    codes = {"kernel-self-test-incomplete", *["kernel-self-test-failed"] * (not trusted)}
    assert (result.trusted, {x.code for x in result.findings}) == (trusted, codes)


@pytest.mark.parametrize(("lacks", "said"), [([], "libcuda.so"), (["Python.h"], "needs Python.h")])
def test_a_triton_that_cannot_start_is_the_machines_fault(lacks, said, monkeypatch):
    def start():
        raise AssertionError("libcuda.so cannot found!")

    monkeypatch.setattr(gpu, "start", start)
    monkeypatch.setattr(machine, "missing_build_tools", lambda: lacks)
    outcome = worker.judge_here(KernelTest(ours(gpu.linear), "int8", 3, 16, 16, BF16), CPU)
    (finding,) = machine.findings_of([outcome], CPU, "emulation is used")
    assert finding.subject == "machine" and said in finding.message


def test_tritons_want_of_memory_is_no_fault_of_the_kernel():
    def full(gemm, x, weight, bias=None):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    outcome = worker.judge_here(KernelTest(ours(full), "int8", 3, 16, 16, BF16), CPU)
    assert outcome.status == "not-run"
