"""Which kernels a machine gets, and what the report calls the run. The GPU is a stand-in."""

import pytest
import torch
from tiny import QUICK

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents
from qconvert.checks.self_test import kernel_choice
from qconvert.checks.self_test import run as machine
from qconvert.findings import Finding
from qconvert.kernels import gpu, plain
from qconvert.kernels.gpu import architectures
from qconvert.runtime.weights import Serving
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS

GPUS = [torch.device("cuda", 0), torch.device("cuda", 1)]
OUR_FAULT = Finding("kernel-self-test-failed", "warning", "", "", "", "qconvert")


@pytest.fixture
def choose(checkpoint_of, monkeypatch):
    tested = []

    def run(target, cards, failing=None, scheme="nvfp4", dtype=torch.bfloat16):
        def self_test(device, cases, dtype):
            tested.append((device, cases))
            return machine.SelfTest([OUR_FAULT] * (device == failing), device != failing)

        monkeypatch.setattr(
            kernel_choice, "device_target", lambda device: TARGETS[cards[device.index]]
        )
        monkeypatch.setattr(machine, "self_test", self_test)
        contents = read_contents(open_checkpoint(checkpoint_of(scheme)))
        serving = Serving(TARGETS[target], NEWEST, tp=2, cache=None)
        return kernel_choice.choose_kernels(contents, serving, GPUS, dtype), tested

    return run


@pytest.mark.parametrize(("target", "gemm"), [("sm120", "nvfp4"), ("sm89", "nvfp4-weight-only")])
def test_the_targets_own_cards_run_natively_after_a_test_of_each_ranks_shapes(choose, target, gemm):
    kernels, tested = choose(target, [target, target])
    assert (kernels.linear, kernels.native) == (gpu.linear, True)
    shapes = [(128, 128), (128, 64), (256, 128)]  # qkv and down, o, gate with up
    assert tested == [(device, [(gemm, *shape) for shape in shapes]) for device in GPUS]


@pytest.mark.parametrize(
    ("target", "triton", "scheme", "dtype", "named"),
    [
        ("sm121", (3, 8), "nvfp4", torch.bfloat16, "nvfp4"),
        ("sm121", (3, 6), "nvfp4", torch.bfloat16, "nvfp4 as fp16"),
        ("sm121", (3, 8), "fp8-dynamic", torch.bfloat16, "fp8"),
        ("sm121", (3, 6), "fp8-dynamic", torch.bfloat16, "fp8 as fp16"),
        ("gfx942", (3, 8), "fp8-dynamic", torch.bfloat16, "fp8-fnuz"),
        ("sm89", (3, 8), "nvfp4", torch.bfloat16, "nvfp4-weight-only"),
        ("sm89", (3, 8), "nvfp4", torch.float32, "nvfp4-weight-only as bf16"),
        ("sm75", (3, 8), "int8", torch.float16, "int8"),
        ("sm75", (3, 8), "nvfp4", torch.float16, "nvfp4-weight-only"),
        ("sm75", (3, 8), "nvfp4", torch.float32, "nvfp4-weight-only as fp32 without tensor cores"),
    ],
)
def test_a_native_run_names_any_other_type_that_it_multiplied_in(
    choose, monkeypatch, target, triton, scheme, dtype, named
):
    monkeypatch.setattr(architectures, "triton_version", lambda: triton)
    kernels, _ = choose(target, [target, target], scheme=scheme, dtype=dtype)
    assert kernels.description == f"qconvert's Triton kernels ({named})"


@pytest.mark.parametrize("cards", [["sm90", "sm90"], ["sm120", "sm90"]])
def test_any_other_card_makes_it_an_emulation(choose, cards):
    kernels, _ = choose("sm120", cards)
    assert (kernels.linear, kernels.native) == (plain.linear, False)
    assert "emulation" in kernels.description


def test_a_fault_of_ours_falls_back_to_emulation_and_says_so(choose):
    kernels, _ = choose("sm120", ["sm120", "sm120"], failing=GPUS[1])
    assert (kernels.linear, kernels.native, kernels.findings) == (plain.linear, False, (OUR_FAULT,))


def test_require_native_refuses_that_fallback(checkpoint_of, monkeypatch):
    monkeypatch.setattr(kernel_choice, "is_target_hardware", lambda devices, target: True)
    with pytest.raises(qconvert.QconvertError, match="the run would be emulation"):
        qconvert.verify(checkpoint_of(), device="cpu", require_native=True, **QUICK)


def test_a_cpu_is_an_emulation_even_of_the_cpu_target(checkpoint_of):
    report = qconvert.verify(checkpoint_of("int8", "cpu"), target="auto", device="cpu", **QUICK)
    assert (report.verdict, report.target, report.execution["native"]) == ("pass", "cpu", False)
    assert "torch" in report.execution["versions"]
