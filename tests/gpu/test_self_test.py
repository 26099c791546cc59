"""The self-test and `bench` on this machine's GPU, which is taken to be sound."""

import pytest
import torch

from qconvert.checks.machine import TOLERANCE, SelfTest, self_test
from qconvert.checks.machine_trials import Candidate, Trial, run_trials
from qconvert.formats.schemes import SCHEMES
from qconvert.kernels import gpu
from qconvert.kernels.devices import device_name, device_target, machine_versions, parse_devices
from qconvert.kernels.shapes import SHAPES
from qconvert.targets.serving import served_gemm
from qconvert.verbs.bench import bench

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def device():
    (first,) = parse_devices("auto")
    if device_target(first) is None:
        pytest.skip(f"{device_name(first)} is not a known target")
    return first


def kills_the_context(gemm, x, weight, bias=None):
    """An index out of range trips an assertion on the device, after which every call fails."""
    return x[torch.tensor([len(x) + 1], device=x.device)]


def test_the_gpu_is_described(device):
    assert device == torch.device("cuda", 0)
    assert {"torch", "triton", "hip" if torch.version.hip else "cuda"} <= {
        *machine_versions(device)
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sound_machine_gets_no_finding(device, dtype):
    target = device_target(device)
    if dtype == torch.bfloat16 and not target.has_bf16:
        pytest.skip("this GPU has no bf16")
    gemms = dict.fromkeys(served_gemm(scheme, target) for scheme in SCHEMES.values())
    matrices = [(3420, 1280), (1152, 4304), (1280, 1710), (1024, 4096), (1024, 29568)]
    cases = [(gemm, n, k) for n, k in matrices for gemm in gemms]
    assert self_test(device, cases, dtype) == SelfTest([], trusted=True)


def test_a_dead_context_costs_only_its_own_trial(device):
    kernels = [Candidate(f.__name__, f, True, TOLERANCE) for f in (kills_the_context, gpu.linear)]
    trials = [Trial(kernel, "int8", 3, 64, 64, torch.float16) for kernel in kernels]
    assert [outcome.status for outcome in run_trials(device, trials)] == ["refused", "right"]
    assert torch.ones(1, device=device).item() == 1


def test_bench_is_native(device):
    shapes = [shape for shape in SHAPES if shape.name.endswith("o_proj")]
    result = bench(shapes=shapes)
    assert result.findings == [] and result.execution["native"]
    assert {timing.shape for timing in result.timings} == set(shapes)
    assert all({"bf16", "fp16"} & timing.ratios.keys() for timing in result.timings)
