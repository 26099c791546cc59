"""`quantize` and `verify` on this machine's GPU, with blocks the size of Llama-3-8B's."""

import pytest
import torch
from rehearsal import CUT, DEVICE, IS_EXCLUSIVE, IS_REHEARSAL, needs_a_device, needs_a_real_gpu

import qconvert
from qconvert.formats.schemes import SCHEMES
from qconvert.kernels.devices import device_target
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS

pytestmark = needs_a_device

QUICK = {"samples": 4, "seq_len": 64 if IS_REHEARSAL else 256}


def slow(*families):
    """A rehearsal would spend minutes comparing the CPU with itself."""
    return [pytest.param(family, marks=needs_a_real_gpu) for family in families]


@pytest.fixture(scope="module")
def target():
    if IS_REHEARSAL:
        return TARGETS["sm90"]
    return device_target(torch.device("cuda", 0)) or pytest.skip("this GPU is not a known target")


@pytest.fixture(scope="module")
def source(model_of):
    sizes = {"hidden_size": 4096 // CUT, "intermediate_size": 14336 // CUT, "head_dim": 128 // CUT}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return model_of("llama", initializer_range=0.01, **sizes, **heads)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_passes_natively(source, target, tmp_path, scheme):
    if serving_kernel(SCHEMES[scheme], target, NEWEST) is None:
        pytest.skip(f"vLLM does not serve {scheme} on {target.name}")
    report = qconvert.quantize(
        source,
        output=tmp_path / "out",
        target=target.name,
        scheme=scheme,
        tp=2,
        require_native=not IS_REHEARSAL,
        **QUICK,
    )
    assert (report.verdict, report.execution["native"]) == ("pass", not IS_REHEARSAL), (
        report.findings
    )
    faults = {finding.code for finding in report.findings if finding.subject == "machine"}
    assert faults <= ({"kernel-self-test-incomplete"} if IS_EXCLUSIVE else set())


def test_another_target_is_emulated_as_on_the_cpu(checkpoint_of, target):
    other = "sm100" if target.name == "sm120" else "sm120"
    on_gpu, on_cpu = (
        qconvert.verify(
            checkpoint_of("nvfp4"), target=other, device=device, dtype="float32", **QUICK
        )
        for device in (DEVICE, "cpu")
    )
    assert (on_gpu.verdict, on_gpu.execution["native"]) == ("pass", False)
    assert on_gpu.metrics["kl_mean"] == pytest.approx(on_cpu.metrics["kl_mean"], rel=0.1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_blocks_spread_over_two_cards_give_the_same_result(checkpoint_of, target):
    one, two = (
        qconvert.verify(checkpoint_of("int8"), target="auto", device=device, **QUICK)
        for device in ("cuda:0", "cuda:0,cuda:1")
    )
    assert two.verdict == "pass"
    assert two.metrics["kl_mean"] == pytest.approx(one.metrics["kl_mean"], rel=0.01)


@pytest.mark.parametrize("family", ["gemma3", *slow("qwen3_5_moe", "deepseek_v3")])
def test_towers_experts_and_hybrids_fare_as_on_the_cpu(family_of, target, tmp_path, family):
    source, output = family_of(family), tmp_path / "out"
    options = {"quantize_vision": family != "deepseek_v3", "kv_cache": "none", **QUICK}
    on_gpu = qconvert.quantize(source, output=output, target=target.name, device=DEVICE, **options)
    on_cpu = qconvert.verify(output, device="cpu")
    assert (on_gpu.verdict, on_cpu.verdict) == ("pass", "pass"), on_gpu.findings
    assert on_gpu.metrics["kl_mean"] == pytest.approx(on_cpu.metrics["kl_mean"], rel=0.3)


@pytest.mark.parametrize("family", ["gemma3", *slow("qwen3_5_moe")])
def test_refine_and_a_mix_fare_as_on_the_cpu(family_of, target, tmp_path, family):
    source, losses = family_of(family), []
    least = qconvert.plan(source, target="sm100", max_size="1kB").plan["max_size"]["least_bytes"]
    options = {"target": "sm100", "max_size": f"{least // 1000 + 100}kB", **QUICK}
    for name, device in (("here", DEVICE), ("cpu", "cpu")):
        report = qconvert.quantize(source, output=tmp_path / name, device=device, **options)
        assert report.verdict == "pass", report.findings
        losses.append(report.metrics["kl_mean"])
    assert losses[0] == pytest.approx(losses[1], rel=0.3)


@needs_a_real_gpu
def test_the_solvers_fused_kernel_is_used():
    from qconvert.kernels.solver_step import _can_fuse

    assert _can_fuse(torch.device(DEVICE))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_worker_on_each_card_fares_as_one_process(family_of, target, tmp_path):
    pytest.importorskip("ray")
    options = {"target": "sm100", "scheme": "nvfp4", "method": "refine", **QUICK}
    one, each = (
        qconvert.quantize(family_of("qwen3_moe"), output=tmp_path / x, device=x, **options)
        for x in ("cuda", "all")
    )
    assert each.verdict == "pass", each.findings
    assert each.metrics["kl_mean"] == pytest.approx(one.metrics["kl_mean"], rel=0.1)
