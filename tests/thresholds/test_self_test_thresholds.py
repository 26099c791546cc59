"""How far a kernel's result may be from plain arithmetic. The kernels are stand-ins on the CPU."""

import inspect
from dataclasses import replace

import pytest
import torch
from handmade import found

from qconvert.checks.self_test.child_process import Candidate, KernelTest
from qconvert.checks.self_test.run import findings_of, gpu_candidates
from qconvert.checks.self_test.worker import judge_here
from qconvert.kernels.plain import linear
from qconvert.targets.gpus import TARGETS

CPU = torch.device("cpu")


def judge(kernel, gemm, dtype):
    outcome = judge_here(KernelTest(kernel, gemm, 16, 64, 64, dtype), CPU)
    return found(findings_of([outcome], CPU, ""))


@pytest.mark.parametrize(
    ("is_ours", "gemm", "right", "wrong", "expected"),
    [
        (True, "int8", 0.0195, 0.0205, "warning kernel-self-test-failed"),
        (True, "fp8", 0.0195, 0.0205, "warning kernel-self-test-failed"),
        (False, "int8", 0.0195, 0.0205, "warning platform-kernel-wrong"),
        (False, "fp8", 0.146, 0.154, "warning platform-kernel-wrong"),
    ],
)
def test_an_error_against_a_typical_output(monkeypatch, is_ours, gemm, right, wrong, expected):
    monkeypatch.setattr(
        inspect.getmodule(gpu_candidates), "device_target", lambda _: TARGETS["sm90"]
    )
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    candidates = gpu_candidates(torch.device("cuda"), gemm, 64, 64, torch.bfloat16)
    kernel = next(x for x in candidates if x.is_ours is is_ours)

    def result(share):
        def off(gemm, x, weight, bias=None):
            return linear(gemm, x, weight, bias) + share * x.square().mean(1, keepdim=True).sqrt()

        return judge(replace(kernel, linear=off), gemm, torch.float32)

    assert (result(right), result(wrong)) == (None, expected)


@pytest.mark.parametrize(
    ("steps", "expected"), [(1.45, None), (1.55, "warning kernel-self-test-failed")]
)
def test_the_roundings_of_a_16_bit_result(steps, expected):
    def off_in_one_place(gemm, x, weight, bias=None):
        """In the place where bf16 can hold an error that is nearest to so many steps of 2^-7."""
        exact = linear(gemm, x.float(), weight, bias)
        moved = (exact * (1 + steps / 128)).bfloat16()
        miss = ((moved / exact - 1) * 128 - steps).abs()
        return torch.where(miss == miss.min(), moved, exact.bfloat16())

    assert judge(Candidate("ours", off_in_one_place, True, 0), "int8", torch.bfloat16) == expected
