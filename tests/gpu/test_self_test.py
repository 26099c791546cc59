"""The self-test and `bench` on this machine's GPU, which is taken to be sound."""

from dataclasses import replace

import pytest
import torch
from rehearsal import (
    CUT,
    IS_REHEARSAL,
    linear,
    needs_a_device,
    needs_a_real_gpu,
    needs_a_shared_gpu,
)

from qconvert.checks.self_test.child_process import Candidate, KernelTest, run_tests
from qconvert.checks.self_test.run import SelfTest, gpu_candidates, self_test, served_kinds
from qconvert.commands.bench import bench
from qconvert.kernels.devices import device_name, device_target, machine_versions, parse_devices
from qconvert.kernels.shapes import SHAPES
from qconvert.thresholds import KERNEL_ERROR

pytestmark = needs_a_device


@pytest.fixture
def device():
    (first,) = parse_devices("auto")
    if device_target(first) is None:
        pytest.skip(f"{device_name(first)} is not a known target")
    return first


def kills_the_context(gemm, x, weight, bias=None):
    """An index out of range trips an assertion on the device, after which every call fails."""
    return x[torch.tensor([len(x) + 1], device=x.device)]


@needs_a_real_gpu
def test_the_gpu_is_described(device):
    assert device == torch.device("cuda", 0)
    assert {"torch", "triton", "hip" if torch.version.hip else "cuda"} <= {
        *machine_versions(device)
    }


@needs_a_shared_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sound_machine_gets_no_finding(device, dtype):
    target = device_target(device)
    if dtype == torch.bfloat16 and not target.has_bf16:
        pytest.skip("this GPU has no bf16")
    matrices = [(3420, 1280), (1152, 4304), (1280, 1710), (1024, 4096), (1024, 29568)]
    cases = [
        (gemm, n // CUT, k // CUT, variant)
        for gemm, variant in served_kinds([target])
        for n, k in (matrices[3:4] if variant else matrices)
    ]
    ours = Candidate("the CPU's", linear, True, KERNEL_ERROR)
    candidates = (lambda *case: [ours]) if IS_REHEARSAL else gpu_candidates
    assert self_test(device, cases, dtype, candidates) == SelfTest([], trusted=True)


@needs_a_shared_gpu
def test_a_dead_context_costs_only_its_own_trial(device):
    kernels = [Candidate(f.__name__, f, True, KERNEL_ERROR) for f in (kills_the_context, linear)]
    tests = [KernelTest(kernel, "int8", 3, 64, 64, torch.float16) for kernel in kernels]
    assert [outcome.status for outcome in run_tests(device, tests)] == ["refused", "right"]
    assert torch.ones(1, device=device).item() == 1


@needs_a_shared_gpu
def test_bench_is_native(device):
    shapes = [
        replace(x, m=-(-x.m // CUT), n=x.n // CUT) for x in SHAPES if x.name.endswith("o_proj")
    ]
    result = bench(shapes=shapes)
    assert result.findings == [] and result.execution["native"] != IS_REHEARSAL
    assert {timing.shape for timing in result.timings} == set(shapes)
    yardsticks = {"fp32"} if IS_REHEARSAL else {"bf16", "fp16"}
    assert all(yardsticks & timing.ratios.keys() for timing in result.timings)
