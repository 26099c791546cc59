"""One run of the reference judges several checkpoints, each as it would be judged alone."""

import gc
from weakref import WeakSet

import pytest
import tiny
import torch
from marks import swept

import qconvert
from qconvert.checks.forward import reference_run
from qconvert.checks.forward.reference_run import ReferenceRun
from qconvert.commands import verify_forward
from qconvert.runtime import model as runtime
from qconvert.runtime.block import Block

TEXT = {"samples": 4, "seq_len": 300}  # blocks are compared on only two of them

pytestmark = pytest.mark.usefixtures("spill_folder")


@pytest.fixture
def verify(monkeypatch):
    """Also gives how many samples went through a block of the unrounded reference."""
    blocks, calls, runs = WeakSet(), [], []
    real_model, real_run = runtime.Model.__init__, Block.run

    def build(model, weights, *rest):
        real_model(model, weights, *rest)
        is_reference = "quantization_config" not in weights.checkpoint.config
        if is_reference and weights == type(weights)(weights.checkpoint):
            blocks.update(model.blocks)

    def run_block(block, some):
        calls.extend(some if block in blocks else ())
        return real_run(block, some)

    def shared_run(checkpoint, is_shared):
        runs[:] = runs or [ReferenceRun(checkpoint, is_shared=True)]
        return runs[0]

    def verify(checkpoint, is_shared, **options):
        calls.clear()
        monkeypatch.setattr(
            reference_run, "ReferenceRun", shared_run if is_shared else ReferenceRun
        )
        return qconvert.verify(checkpoint, **TEXT | options), len(calls)

    monkeypatch.setattr(runtime.Model, "__init__", build)
    monkeypatch.setattr(Block, "run", run_block)
    verify.runs = runs
    return verify


@pytest.mark.parametrize(("cache_gb", "wave_bytes"), [("0", 500_000), ("1", 1 << 30)])
def test_the_second_checkpoint_needs_no_block_of_the_reference(
    checkpoint_of, verify, monkeypatch, tmp_path, spill_folder, cache_gb, wave_bytes
):
    first, second = checkpoint_of("fp8-dynamic"), checkpoint_of("nvfp4")
    monkeypatch.setenv("QCONVERT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QCONVERT_CACHE_GB", cache_gb)
    monkeypatch.setattr(runtime, "_CPU_WAVE_BYTES", wave_bytes)
    alone, work = verify(second, is_shared=False)
    assert work and alone.verdict == "pass" and not list(spill_folder.glob("qconvert-*"))
    assert verify(first, is_shared=True)[1]
    assert verify(second, is_shared=True) == (alone, 0)
    assert list(spill_folder.glob("qconvert-*/*"))
    verify.runs.clear()
    gc.collect()
    assert not list(spill_folder.glob("qconvert-*"))


@pytest.mark.parametrize("family", swept(["qwen2_5_vl", "qwen3_moe"], "qwen2_5_vl"))
def test_with_images_and_experts(family_of, verify, tmp_path, family):
    settings = {"target": "sm120", "no_verify": True, "quantize_vision": "vl" in family}
    qconvert.quantize(family_of(family), output=tmp_path / "out", **settings, **tiny.QUICK)
    report, work = verify(tmp_path / "out", is_shared=True, **tiny.QUICK)
    assert work and verify(tmp_path / "out", is_shared=True, **tiny.QUICK) == (report, 0)


def test_a_checkpoint_that_stops_the_run_fails_alone(checkpoint_of, verify, tmp_path):
    def overflow(tensors):
        tensors["model.layers.1.input_layernorm.weight"].fill_(3e38)

    broken = tiny.altered(checkpoint_of(), tmp_path / "broken", overflow)
    assert "output-not-finite" in tiny.by_code(verify(broken, is_shared=True)[0])
    assert verify(checkpoint_of(), is_shared=True) == verify(checkpoint_of(), is_shared=False)


def test_a_run_that_ran_out_of_memory_leaves_nothing_in_the_report(checkpoint_of, monkeypatch):
    expected, real = qconvert.verify(checkpoint_of(), **tiny.QUICK), verify_forward.run_checks

    def fail_once(context, run):
        real(context, run)
        context.report.skipped.append("something")
        monkeypatch.setattr(verify_forward, "run_checks", real)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(verify_forward, "run_checks", fail_once)
    assert qconvert.verify(checkpoint_of(), **tiny.QUICK) == expected
