"""Every command on the simulated device. tests/test_simulated.py runs this in its own process.

The device cannot be taken out of a process again.
"""

import pytest
import scoring
import tiny
import torch
from marks import swept
from tiny import altered, read_tensors

import qconvert
from scripts.simulated.backend import install
from scripts.simulated.counts import COUNTS

install()

BOTH = "sim:0,sim:1"
SMALL = {"qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 64}}
FEW = {"samples": 2, "seq_len": 32}


@pytest.fixture(autouse=True)
def _counted_anew(monkeypatch):
    monkeypatch.setattr("qconvert.checks.forward.generation.REPLY_TOKENS", 3)  # each is slow here
    COUNTS.reset()


def counted(kind):
    return COUNTS.by_line[kind].total()


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + x.to("sim:1"),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_it_refuses_what_cuda_does(mixing):
    with pytest.raises(RuntimeError, match="Expected"):
        mixing(torch.ones(3, device="sim:0"))


def test_it_counts():
    before = COUNTS.held_bytes
    x = torch.ones(10, 10).to("sim:0")
    assert (x @ x.T * torch.tensor(2.0))[torch.tensor([1])].sum().item() == 200
    assert [counted(x) for x in ("operations", "syncs", "bytes_to_device")] == [6, 3, 400]
    assert COUNTS.peak_bytes - before == 1200


@pytest.mark.parametrize(
    ("family", "options"),
    swept(
        [
            ("qwen3_moe", {"scheme": "nvfp4", "method": "refine"}),
            ("qwen2_5_vl", {"scheme": "int8", "target": "sm90"}),
        ],
        "qwen2_5_vl",
    ),
)
def test_quantize_and_verify(family_of, tmp_path, family, options):
    settings = {"target": "sm120", "device": BOTH, **FEW} | options
    qconvert.quantize(
        family_of(family, text=SMALL.get(family)),
        output=tmp_path / "out",
        no_verify=True,
        **settings,
    )
    assert counted("operations")
    report = qconvert.verify(tmp_path / "out", device=BOTH, **FEW)
    on_cpu = qconvert.verify(tmp_path / "out", device="cpu", **FEW)
    assert report.verdict == on_cpu.verdict == "pass"
    assert report.metrics["kl_mean"] == pytest.approx(on_cpu.metrics["kl_mean"], rel=0.2)
    assert not report.execution["native"] and "no GPU" in report.execution["device_name"]
    assert "native-kernels" not in report.evidence


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w4a16-g32-asym", "method": "refine"},
        {"scheme": "int8-static-asym"},
        *(
            pytest.param(x, marks=pytest.mark.sweep)
            for x in (
                {"scheme": "int8", "method": "refine"},
                {"scheme": "nvfp4", "method": "refine", "distill": True},
                {"scheme": "int8-static-asym", "distill": True},
                {"max_size": "0.35MB", "distill": True},
                {"scheme": "fp8-block", "method": "refine"},
                {"scheme": "mxfp4a16", "method": "refine"},
                {"scheme": "nvfp4a16", "max_size": "0.35MB"},
                {"method": "nearest", "target_kl": 0.0005},
            )
        ),
    ],
)
def test_other_schemes(model_of, tmp_path, options):
    settings = {"target": "sm90", "device": "sim:1", "no_verify": True, **FEW} | options
    assert qconvert.quantize(model_of(), output=tmp_path / "out", **settings).verdict == "pass"
    assert counted("operations")


def test_repair_calibrates_as_on_the_cpu(checkpoint_of, tmp_path):
    name = "model.layers.1.self_attn.k_scale"
    bad = altered(checkpoint_of(), tmp_path / "bad", lambda tensors: tensors.pop(name))
    settings = {"target": "sm120", "device": "sim:0", "no_verify": True, **tiny.QUICK}
    assert qconvert.repair(bad, output=tmp_path / "out", **settings).verdict == "pass"
    before, after = (read_tensors(x)[name].item() for x in (checkpoint_of(), tmp_path / "out"))
    assert counted("operations") and after == pytest.approx(before, rel=0.1)


@pytest.mark.sweep
def test_scoring(checkpoint_of, tmp_path, local_data_sets):
    pytest.importorskip("lm_eval")
    scoring.choice_task(tmp_path / "own")
    keys = {"doc_to_target": "question", "generation_kwargs": {"until": ["."]}}
    scoring.write_task(tmp_path / "own", "writes", [{"question": "Why?"}], **keys)
    given = {"tasks": tmp_path / "own", "limit": 2, "max_new_tokens": 2, **FEW}
    assert qconvert.verify(checkpoint_of(), device=BOTH, **given).task["rows"] == 3
