"""Models that come with their own code, with the user's consent to run it and without."""

import json
from pathlib import Path

import own_code
import pytest
import tiny
import torch
from safetensors.torch import save_file
from tiny import QUICK, altered, by_code, read_config, read_tensors

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.methods.distill import rounding
from qconvert.models.lookup import find_blueprint
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights

TRUST = {"trust_remote_code": True}
BLOCK = "transformer.h.1"
LISTED = "InternLM2ForCausalLM"  # in vLLM, but not in transformers
ALARM = "raise SystemExit('it was run')\n"


@pytest.fixture(scope="module", autouse=True)
def _own_folder_for_imported_code(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "source"
    tiny.make_tokenizer().save_pretrained(folder)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = tiny.SIZES | {
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "auto_map": classes,
    }
    config |= {"model_type": "own", "architectures": [LISTED], "torch_dtype": "bfloat16"}
    config["use_cache"] = True
    torch.manual_seed(0)
    state = own_code.OwnForCausalLM(own_code.OwnConfig(**config)).state_dict()
    state[f"{BLOCK}.ffn.gate.weight"].normal_(0, 0.1)
    save_file({k: x.bfloat16() for k, x in state.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(Path(own_code.__file__).read_text())
    return folder


@pytest.fixture(scope="module")
def unrun(source, tmp_path_factory):
    """Its code would end the tests, were it ever imported."""
    armed = altered(source, tmp_path_factory.mktemp("armed") / "source")
    (armed / "own.py").write_text(ALARM)
    return armed, qconvert.quantize(armed, target="sm120", output=armed.parent / "out")


def test_it_is_streamed_as_its_own_code_computes(source):
    network = own_code.OwnForCausalLM(own_code.OwnConfig(**read_config(source)))
    network.load_state_dict(read_tensors(source))
    weights = Weights(open_checkpoint(source).trusting(True))
    model = Model(weights, torch.float32, Machine((torch.device("cpu"),)))
    samples = [tiny.sample_ids(9 + seed, seed) for seed in range(3)]
    for ids, final in zip(samples, final_states(model, samples, "Running"), strict=True):
        expected = network(torch.tensor([ids])).logits[0]
        torch.testing.assert_close(model.logits(final), expected, atol=1e-4, rtol=1e-4)


def test_with_consent_even_an_idle_expert_is_calibrated(source, tmp_path):
    settings = {"target": "sm120", "scheme": "nvfp4", "no_verify": True, **QUICK, **TRUST}
    report = qconvert.quantize(source, output=tmp_path / "out", **settings)
    assert report.verdict == "pass" and "expert-rarely-routed" in by_code(report)
    tensors = read_tensors(tmp_path / "out")
    assert tensors[f"{BLOCK}.ffn.experts.3.w2.input_global_scale"] > 0
    assert tensors[f"{BLOCK}.ffn.gate.weight"].dtype == torch.bfloat16


def test_with_consent_it_is_verified(source, tmp_path, monkeypatch):
    output = tmp_path / "out"
    qconvert.quantize(source, target="sm120", output=output, no_verify=True, **TRUST)
    monkeypatch.setattr("qconvert.checks.forward.generation.REPLY_TOKENS", 4)
    report = qconvert.verify(output, **QUICK, **TRUST)
    assert report.verdict == "pass" and report.metrics["kl_mean"] < 0.01 and report.replies
    assert qconvert.verify(output, static=True).verdict == "incomplete"  # consent is not cached


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["refine", "gptq"])
def test_with_consent_methods_and_repair_work(method, source, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.checks.forward.generation.REPLY_TOKENS", 4)
    settings = {"target": "sm120", **QUICK, **TRUST}
    made = qconvert.quantize(source, output=tmp_path / "out", method=method, **settings)
    repaired = qconvert.repair(tmp_path / "out", output=tmp_path / "new", **settings)
    assert (made.verdict, repaired.verdict) == ("pass", "pass")


def test_samples_that_overtake_others_at_the_experts_are_distilled_in_their_place(
    source, tmp_path, monkeypatch
):
    """Every other sample needs only the first experts, and so reaches the shared one sooner."""
    seen, fit = {}, rounding._Fitting.round_matrix

    def round_matrix(self, fused, given):
        seen[fused] = (
            [x.shape[1] for x in self.original[fused]],
            [x.shape[1] for x in given.values()],
        )
        return fit(self, fused, given)

    by_length = (
        "\n_infer = Mixture.infer\n"
        "Mixture.infer = lambda self, x, w, c: _infer(self, x, w, c % 2 if len(x) % 2 else c)\n"
    )
    model = altered(source, tmp_path / "model")
    (model / "own.py").write_text(Path(own_code.__file__).read_text() + by_length)
    samples = [tiny.sample_ids(20 + seed, seed) for seed in range(4)]
    monkeypatch.setattr("qconvert.methods.calibrate.for_calibration", lambda *_: samples)
    monkeypatch.setattr(rounding._Fitting, "round_matrix", round_matrix)
    settings = {"target": "sm120", "scheme": "fp8-dynamic", "no_verify": True, **QUICK, **TRUST}
    qconvert.quantize(model, output=tmp_path / "out", distill=True, **settings)
    assert seen[f"{BLOCK}.ffn.shared_experts.w2"] == ([20, 21, 22, 23], [20, 21, 22, 23])


@pytest.mark.sweep
def test_a_batch_quantizes_anew_once_it_has_consent(source, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {source}\ntarget: [h100, l40s]\nverify:\n  static: true\n")
    for consent, verdict in (({}, "incomplete"), (TRUST, "pass")):
        job, copied = qconvert.run(recipe, output=tmp_path / "runs", **consent).jobs
        assert (job.steps[0], job.report.verdict) == ("quantize", verdict)
        assert ("model-unbuilt" in by_code(copied.report)) == (not consent)


def test_without_consent_transformers_asks_for_none(source, tmp_path, monkeypatch):
    def without_a_class(config):
        config.update(model_type="blip_text_model", auto_map={"AutoModel": "own.OwnForCausalLM"})
        del config["architectures"]

    asked = []
    monkeypatch.setattr("builtins.input", lambda prompt: asked.append(prompt) or "n")
    changed = altered(source, tmp_path / "changed", config=without_a_class)
    assert qconvert.plan(changed, target="h100").verdict == "incomplete"
    assert not asked


def test_changed_code_is_built_anew(source, tmp_path):
    changed = altered(source, tmp_path / "changed")
    code = (source / "own.py").read_text()
    (changed / "own.py").write_text(code.replace("3 * hidden, False", "3 * hidden, True"))
    assert qconvert.plan(source, target="sm120", **TRUST).verdict == "pass"
    with pytest.raises(qconvert.QconvertError, match=r"wqkv\.bias is missing"):
        qconvert.plan(changed, target="sm120", **TRUST)


def test_a_library_that_the_code_lacks_is_named(source, tmp_path):
    needy = altered(source, tmp_path / "needy")
    (needy / "own.py").write_text("import no_such_library\n")
    found = by_code(qconvert.plan(needy, target="sm120", **TRUST))["model-unbuilt"]
    assert found.fix.startswith("install no_such_library")


def test_without_consent_it_is_rounded_and_incomplete(unrun):
    _, report = unrun
    tensors = read_tensors(Path(report.checkpoint))
    plain = {k for k, x in tensors.items() if x.ndim == 2 and x.dtype == torch.bfloat16}
    assert {x for x in plain if ".h." in x} == {f"{BLOCK}.ffn.gate.weight"}
    for each in (report, qconvert.verify(report.checkpoint, static=True)):
        assert each.verdict == "incomplete"
        assert "--trust-remote-code" in by_code(each)["model-unbuilt"].fix


def test_without_consent_only_plans_that_need_no_run_are_made(unrun):
    for settings in ({"target": "a100"}, {"target": "sm120", "scheme": "nvfp4a16"}):
        assert "method-substituted" in by_code(qconvert.plan(unrun[0], **settings))
    for settings in ({"scheme": "nvfp4"}, {"method": "refine"}, {"kv_cache": "fp8"}):
        with pytest.raises(qconvert.QconvertError, match="--trust-remote-code"):
            qconvert.plan(unrun[0], target="sm120", **settings)


def test_without_consent_a_doubled_scale_fails_and_smoothing_does_not(unrun, tmp_path):
    def doubled(tensors):
        tensors[f"{BLOCK}.attention.wqkv.weight_scale"] *= 2

    def smoothed(tensors):
        doubled(tensors)
        tensors[f"{BLOCK}.attention_norm.weight"] /= 2

    output = Path(unrun[1].checkpoint)
    report = qconvert.verify(altered(output, tmp_path / "doubled", doubled))
    assert by_code(report)["weight-damaged"].where == f"{BLOCK}.attention.wqkv"
    assert qconvert.verify(altered(output, tmp_path / "even", smoothed)).verdict == "incomplete"


@pytest.mark.parametrize("lost", ["1.self_attn.k_proj.bias", "0.mlp.up_proj.weight"])
def test_an_unknown_family_is_refused_if_one_block_lacks_a_tensor(lost, model_of, tmp_path):
    changes = lambda x: x.pop(f"model.layers.{lost}"), lambda x: x.update(model_type="novel")
    with pytest.raises(qconvert.QconvertError, match=f"{lost} is missing"):
        qconvert.plan(altered(model_of(), tmp_path / "novel", *changes), target="sm120")


def test_a_copy_of_transformers_classes_is_not_run(model_of, tmp_path):
    classes = {"AutoConfig": "copy.LlamaConfig", "AutoModelForCausalLM": "copy.LlamaForCausalLM"}
    renamed = {"model_type": "renamed", "auto_map": classes}
    source = altered(model_of(), tmp_path / "source", config=lambda x: x.update(renamed))
    (source / "copy.py").write_text(ALARM)
    assert find_blueprint(open_checkpoint(source)).architecture == "LlamaForCausalLM"
    settings = {"target": "sm120", "no_verify": True, **QUICK}
    assert qconvert.quantize(source, output=tmp_path / "out", **settings).plan["kv_cache"] == "fp8"
