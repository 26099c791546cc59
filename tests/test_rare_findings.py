"""Findings that few users meet, each provoked through a command."""

import json
import shutil

import pytest
import tiny
import torch
from fake_hub import TOKEN, taking_uploads
from fake_server import Engine, Fake, serving
from runs import errors

import qconvert

pytest_plugins = ["runs"]


def severities(report, code):
    return [x.severity for x in report.findings if x.code == code]


def test_memory_tight(model_of, tmp_path):
    long = tiny.altered(
        model_of(), tmp_path / "long", config=lambda x: x.update(max_position_embeddings=1 << 24)
    )
    tight, roomy = (qconvert.plan(long, target="sm120", gpu_memory=x) for x in ("2GiB", "32GiB"))
    assert (tight.verdict, severities(tight, "memory-tight")) == ("pass", ["note"])
    assert severities(roomy, "memory-tight") == []


def test_files_left_out(model_of, tmp_path):
    source = shutil.copytree(model_of(), tmp_path / "source")
    options = {"target": "sm120", "kv_cache": "none", "no_verify": True}
    report = qconvert.quantize(source, output=tmp_path / "first", **options)
    assert severities(report, "files-left-out") == []
    (source / "trainer_state.json").write_text("{}")
    report = qconvert.quantize(source, output=tmp_path / "second", **options)
    assert (report.verdict, severities(report, "files-left-out")) == ("pass", ["note"])
    assert not (tmp_path / "second/trainer_state.json").exists()


def add_unknown_layer(tensors):
    module = "vision_tower.vision_model.encoder.layers.0.mlp.novel"
    tensors[f"{module}.weight"] = torch.ones(64, 64).to(torch.float8_e4m3fn)
    tensors[f"{module}.weight_scale"] = torch.ones(64, 1)


def drop_vision_model(tensors):
    for name in list(tensors):
        tensors[name.replace(".vision_model.", ".")] = tensors.pop(name)


@pytest.fixture(scope="module")
def with_tower(family_of, tmp_path_factory):
    output = tmp_path_factory.mktemp("tower") / "checkpoint"
    options = {"target": "sm120", "kv_cache": "none", "quantize_vision": True, "no_verify": True}
    qconvert.quantize(family_of("gemma3"), output=output, **options)
    assert severities(qconvert.verify(output, static=True), "tower-unchecked") == []
    return output


@pytest.mark.parametrize(
    ("change", "place"), [(add_unknown_layer, "mlp.novel"), (drop_vision_model, "encoder.layers")]
)
def test_tower_unchecked(with_tower, tmp_path, change, place):
    report = qconvert.verify(tiny.altered(with_tower, tmp_path / "copy", change), static=True)
    finding = tiny.by_code(report)["tower-unchecked"]
    assert finding.severity == "warning" and finding.where.endswith(place)


@pytest.mark.parametrize(("sharpness", "severity"), [(1, "warning"), (30, "error")])
def test_server_collapse(model_of, checkpoint_of, sharpness, severity):
    """A random model predicts poorly. With a sharper head it is sure of itself too."""
    engine = Engine(model_of(), lambda x: x["lm_head.weight"].mul_(sharpness))
    with serving(Fake(engine, max_length=42)) as url:  # too short for replies, which take time
        report = qconvert.verify(checkpoint_of(), endpoint=url, static=True, samples=2, seq_len=32)
    assert severities(report, "server-collapse") == [severity]


def test_baseline_not_compared(run, tmp_path):
    (tmp_path / "main.json").write_text(json.dumps({"format": 1, "jobs": []}))
    job = run({"samples": 2}, {"baseline": tmp_path / "main.json"}, kv_cache="none")
    assert (job.report.verdict, job.baseline["compared"]) == ("pass", False)
    assert severities(job.report, "baseline-not-compared") == ["note"]


def test_push_failed(run):
    with taking_uploads() as hub:
        hub.token = "hf_wrong"
        job = run({"samples": 2}, {"push_to": "me/tiny"}, kv_cache="none")
        assert (job.report.verdict, errors(job), hub.repos) == ("fail", ["push-failed"], {})
        hub.token = TOKEN
        job = run({"samples": 2}, {"push_to": "me/tiny"}, kv_cache="none")
        assert (job.report.verdict, list(hub.repos)) == ("pass", ["me/tiny"])
