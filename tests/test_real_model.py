"""A small pretrained model, end to end, through the project's own smoke recipe."""

from pathlib import Path

import pytest
import tiny
import torch
from served import served_logits
from transformers import AutoModelForCausalLM, AutoTokenizer

import qconvert
from qconvert.calibration.data.sources import calibration_rows, evaluation_rows
from qconvert.calibration.tokens import tokenize
from qconvert.checkpoint.read import open_checkpoint

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOKE = Path(__file__).parent.parent / "recipes/smoke.yaml"
SHORT = {"samples": 2, "seq_len": 192}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    summary = qconvert.run(SMOKE, output=tmp_path_factory.mktemp("smoke"))
    assert summary.verdict == "pass", [job.report.findings for job in summary.jobs]
    return {"vision" if "VLM" in job.name else job.report.schemes[0]: job for job in summary.jobs}


def test_the_vision_model_still_names_the_colours(jobs):
    assert [x["answer"] for x in jobs["vision"].report.answers[:4]] == [
        "red",
        "green",
        "blue",
        "yellow",
    ]


@pytest.mark.parametrize(
    ("scheme", "least", "most"),
    [("fp8-dynamic", 0.01, 0.05), ("int8", 0.01, 0.06), ("nvfp4", 0.2, 0.6)],
)
def test_each_scheme_loses_what_it_should_and_still_answers(jobs, scheme, least, most):
    report = jobs[scheme].report
    assert least < report.metrics["kl_mean"] < most
    # At 4 bits, so small a model's answer turns on the last bit of a sum, which differs by CPU.
    assert scheme == "nvfp4" or "Rome" in report.replies[0]["reply"]


@pytest.mark.parametrize("scheme", ["fp8-dynamic", "nvfp4"])
def test_transformers_predicts_as_we_do(jobs, scheme):
    folder = Path(jobs[scheme].output)
    text = next(row.text for row in evaluation_rows(None, 8) if row.text)
    sample = AutoTokenizer.from_pretrained(folder).encode(text)[:96]

    def log_probabilities(model, dtype):
        network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        return network(torch.tensor([sample]), use_cache=False).logits[0].float().log_softmax(1)

    def kl(p, q):
        return (p.exp() * (p - q)).sum(1).mean()

    with torch.no_grad():
        theirs = log_probabilities(folder, torch.bfloat16)
        original = log_probabilities(MODEL, torch.float32)
    ours = served_logits(folder, sample, torch.bfloat16).log_softmax(1)
    # Over 30 layers the two round their inputs almost independently, and share the weights' error.
    assert kl(theirs, ours) < kl(original, theirs) + kl(original, ours)
    assert kl(original, theirs) == pytest.approx(kl(original, ours), rel=0.5)


@pytest.mark.parametrize(
    ("scheme", "layer", "scale", "factor"),
    [
        ("fp8-dynamic", 14, "weight_scale", 1.2),
        pytest.param("int8", 17, "weight_scale", 1.2, marks=pytest.mark.sweep),
        pytest.param("nvfp4", 14, "weight_global_scale", 2, marks=pytest.mark.sweep),
    ],
)
def test_one_wrong_scale_in_thirty_layers_is_found(jobs, tmp_path, scheme, layer, scale, factor):
    name = f"model.layers.{layer}.mlp.down_proj.{scale}"
    bad = tiny.altered(Path(jobs[scheme].output), tmp_path / "bad", lambda t: t[name].mul_(factor))
    report = qconvert.verify(bad, **SHORT)
    finding = tiny.by_code(report)["layer-damaged"]
    assert (report.verdict, finding.where, finding.count) == ("fail", name, 1)
    # No limit on the mean would have caught it.
    assert report.metrics["kl_mean"] < 1.5 * jobs[scheme].report.metrics["kl_mean"]


@pytest.mark.sweep
def test_collapse_names_the_first_layer_and_fails_without_a_reference_too(jobs, tmp_path):
    def wreck(tensors):
        for layer in range(5, 30):
            codes = tensors[f"model.layers.{layer}.mlp.down_proj.weight"]
            codes.copy_(codes.roll(1, dims=1))

    bad = tiny.altered(Path(jobs["int8"].output), tmp_path / "bad", wreck)
    collapse = tiny.by_code(qconvert.verify(bad, **SHORT))["output-collapse"]
    assert collapse.where == "model.layers.5.mlp.down_proj"
    assert qconvert.verify(bad, no_reference=True, **SHORT).verdict == "fail"


def test_the_bundled_calibration_set_has_32k_tokens():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    samples = tokenize(calibration_rows(None, 999), tokenizer, open_checkpoint(MODEL), 999, 512)
    assert sum(map(len, samples)) >= 32 * 1024


@pytest.mark.sweep
def test_refine_loses_a_fraction_of_what_nearest_rounding_does(jobs, tmp_path):
    settings = {
        "scheme": "int8",
        "method": "refine",
        "kv_cache": "none",
        "samples": 4,
        "seq_len": 256,
    }
    qconvert.quantize(MODEL, target="sm120", output=tmp_path / "out", no_verify=True, **settings)
    refined, nearest = (
        qconvert.verify(folder, kv_cache_dtype="bfloat16", **SHORT)
        for folder in (tmp_path / "out", jobs["int8"].output)
    )
    assert refined.verdict == "pass"
    assert refined.metrics["kl_mean"] < 0.5 * nearest.metrics["kl_mean"]


def test_the_default_int8_moves_only_a_few_matrices(tmp_path):
    settings = {"kv_cache": "none", "no_verify": True, "samples": 3, "seq_len": 96}
    report = qconvert.quantize(MODEL, target="a100", output=tmp_path / "out", **settings)
    assert 0.5 < report.plan["shares"]["int8"] < 1
