"""The methods, `verify` and `repair` on models that are built unlike Llama."""

import re
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import tiny
import torch
from test_refine import CPU, assert_same_function, passed_back, plan_of, scaled_paths

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import read_contents
from qconvert.checks.weights import against_reference, copied
from qconvert.methods import calibrate
from qconvert.methods.llmcompressor.model import with_padded_config
from qconvert.methods.source import read_padded
from qconvert.planning import padding
from qconvert.planning.source_model import read_original
from qconvert.repairs.state import derived
from qconvert.runtime.model import Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import AS_INTENDED, Weights, stored_weights

SHORT = {"samples": 2, "seq_len": 48}
WITH_MLPS = (
    "gemma4_text gpt_oss llama4_text granitemoehybrid nemotron_h falcon_h1 deepseek_v4 glm_moe_dsa "
    "qwen4_exp_text kimi_linear longcat_flash zaya minimax_m3_vl ernie4_5_vl_moe gpt_neox opt"
)
TYPES = f"{WITH_MLPS} gemma3n_text mamba2 zamba2 hrm_text bloom falcon lfm2 phi"
WITH_FP8_CACHE = (
    "gemma4_text gpt_oss llama4_text granitemoehybrid nemotron_h falcon_h1 zaya ernie4_5_vl_moe "
    "gpt_neox opt gemma3n_text phi"
)


def types(names, in_ci):
    return [x if x == in_ci else pytest.param(x, marks=pytest.mark.sweep) for x in names.split()]


@pytest.fixture(scope="module")
def written(folder_of, tmp_path_factory):
    @cache
    def make(name, kv_cache="none"):
        output = tmp_path_factory.mktemp(name) / "checkpoint"
        options = {"target": "h100", "kv_cache": kv_cache, "no_verify": True, **SHORT}
        assert qconvert.quantize(folder_of(name), output=output, **options).verdict == "pass"
        return output

    return make


@pytest.mark.parametrize("name", types(TYPES, "zamba2"))
def test_the_folds_leave_the_function_alone(name, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.methods.refine.smoothing._LEAST_TOKENS", 8)
    # In an NVFP4 plan, Zaya's experts are in fp8, which gains nothing from a fold.
    changes = {"scheme": "int8", "target": "h100"} if name == "zaya" else {}
    plan = plan_of(folder_of(name), **changes)
    result = passed_back(plan, tmp_path)
    assert_same_function(plan, result.folds)
    scaled = scaled_paths(plan, result.folds)
    assert scaled
    if name == "zamba2":  # its blocks are tied
        assert not [x for x in scaled if x.startswith("shared_transformer")]
        assert {x.code for x in result.findings} == {"balance-skipped"}


@pytest.mark.parametrize("name", types(f"{TYPES} gpt2", None))
def test_it_can_be_distilled(name, folder_of, tmp_path):
    options = {"target": "h100", "kv_cache": "none", "no_verify": True, **SHORT}
    qconvert.quantize(folder_of(name), output=tmp_path / "out", distill=True, **options)
    report = qconvert.verify(tmp_path / "out", **SHORT)
    assert report.verdict == "pass", report.findings


@pytest.mark.parametrize("name", types(WITH_FP8_CACHE, None))
def test_turned_pairs_leave_the_function_alone_and_pass(name, folder_of, tmp_path):
    options = {"scheme": "fp8", "target": "h100", "method": "refine"}
    plan = plan_of(folder_of(name), kv_cache="auto", **options)
    assert plan.turned_kinds
    assert_same_function(plan, passed_back(plan, tmp_path).folds)
    qconvert.quantize(folder_of(name), output=tmp_path / "out", no_verify=True, **options, **SHORT)
    report = qconvert.verify(tmp_path / "out", **SHORT)
    assert report.verdict == "pass", report.findings


@pytest.mark.parametrize("name", types("hrm_text zamba2", "hrm_text"))
def test_weights_that_are_used_again_are_rounded_after_their_last_use(name, folder_of, tmp_path):
    plan, events = plan_of(folder_of(name)), []
    rounder = SimpleNamespace(
        observe=lambda module, _: events.append(module), round=lambda block, *_: iter([block.name])
    )
    hook = SimpleNamespace(
        rounder=rounder,
        method=plan.method,
        runs=passed_back(plan, tmp_path).runs,
        wants=lambda block: True,
        known=lambda block: None,
        store=lambda block, results: events.extend(results),
    )
    given = plan.layout, plan.calibrated_points, [tiny.sample_ids()], CPU
    calibrate.measure(Weights(plan.source), *given, calibrate.Calibration(), hook)
    assert max(map(events.count, plan.schemes)) > 1
    for module in plan.schemes:
        assert module not in events[events.index(plan.layout.linears[module].block) :]


@pytest.mark.parametrize("name", types(WITH_MLPS, "nemotron_h"))
def test_padding_leaves_the_function_alone(name, folder_of, tmp_path, monkeypatch):
    def awkward(key, layout, *_):
        return padding.Widening(layout.widths[key], layout.widths[key] + 48, "a test", True)

    monkeypatch.setattr(padding, "_widening", awkward)
    plan = plan_of(folder_of(name), "fp8-dynamic")
    assert plan.padding.widths.keys() == plan.layout.widths.keys()
    specs = {x: plan.padding.padded_spec(x, plan.source.specs[x]) for x in plan.padding.tensors}
    tensors = {x: derived(spec, partial(read_padded, plan, x)) for x, spec in specs.items()}
    padded = with_padded_config(plan, tmp_path / "padded").with_tensors(tensors)
    models = (Model(Weights(x), torch.float32, CPU) for x in (plan.source, padded))
    expected, found = (next(final_states(x, [tiny.sample_ids()], "test")) for x in models)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_an_mlp_with_a_norm_across_its_width_is_not_padded(model_of):
    model = model_of("bitnet", intermediate_size=200)
    report = qconvert.plan(model, target="sm120", scheme="fp8-dynamic", kv_cache="none")
    assert not report.plan["padding"]
    assert tiny.by_code(report)["padding-skipped"].where == "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(("path", "is_padded"), [("block.mlp.up_proj", True), ("ffn.fc1", False)])
def test_an_mtp_layer_is_padded_or_keeps_the_width(path, is_padded, model_of, tmp_path):
    name = f"mtp.layers.0.{path}.weight"
    added = {name: torch.ones(200, 128, dtype=torch.bfloat16)}
    model = tiny.altered(model_of(intermediate_size=200), tmp_path / "m", lambda x: x.update(added))
    plan = plan_of(model, "fp8-dynamic", target="sm120", server="sglang")  # vLLM's Llama has no MTP
    width = plan.config["intermediate_size"]
    assert (width > 200, plan.outputs[name].shape[0]) == (is_padded, width)
    assert ("padding-skipped" in tiny.by_code(plan)) != is_padded


def scaled_view(contents, name, factor):
    stored = contents.checkpoint
    values = derived(stored.specs[name], lambda: read_tensor(stored, name) * factor)
    return stored.with_tensors({name: values})


@pytest.mark.parametrize("name", types(TYPES, "nemotron_h"))
def test_a_fault_in_each_kind_of_tensor_is_found_without_a_run(name, folder_of, written):
    """Zeroed, or with a doubled scale. A stage shows a layer's bias, and a norm that is less 1."""
    contents = read_contents(open_checkpoint(written(name)))
    reference, layout = read_original(open_checkpoint(folder_of(name)))[0], contents.layout

    def measure(view):
        weights = stored_weights(view, layout, contents.schemes, AS_INTENDED)
        return against_reference.measure(contents, weights, reference, torch.device("cpu"))

    def blamed(view, measured):
        changed = replace(contents, checkpoint=view)
        lone = copied.check_lone_changes(changed, reference, measured)
        return {x.where for x in (*copied.check_fixed(changed, reference), *lone)}

    sound = measure(contents.checkpoint)
    assert not blamed(contents.checkpoint, sound)
    kinds = {re.sub(r"\d+", "N", x): x for x in contents.checkpoint.specs}
    scales = [x for x in kinds.values() if x.endswith("weight_scale")]
    for scale in scales[:: -(-len(scales) // 3)]:
        view = scaled_view(contents, scale, 2)
        assert blamed(view, measure(view)) == {scale.rpartition(".")[0]}
    for tensor in (x for x in kinds.values() if not layout.is_multimodal(x)):
        module, values = tensor.rpartition(".")[0], read_tensor(contents.checkpoint, tensor)
        is_staged = module in (*layout.linears, layout.embeddings, layout.head)
        is_staged &= tensor.endswith(("weight", "weight_scale", "bias"))
        is_less_1 = values.ndim == 1 and tensor.endswith("weight") and values.mean() < 0.5
        if not (is_staged or is_less_1):
            assert blamed(scaled_view(contents, tensor, 0), sound) & {tensor, module}, tensor


def test_repair_restores_mambas_tensors_and_the_scales_of_an_attention_called_mixer(
    folder_of, written, tmp_path
):
    sound = tiny.read_tensors(written("nemotron_h", "fp8"))
    skip, decay, scale = (
        next(x for x in sound if x.endswith(end)) for end in (".D", ".A_log", "mixer.k_scale")
    )

    def damage(tensors):
        tensors[skip].zero_()
        tensors[scale].zero_()
        del tensors[decay]

    bad = tiny.foreign(tiny.altered(written("nemotron_h", "fp8"), tmp_path / "bad", damage))
    options = {"target": "h100", "reference": folder_of("nemotron_h"), "no_verify": True, **SHORT}
    assert qconvert.repair(bad, output=tmp_path / "out", **options).verdict == "pass"
    repaired = tiny.read_tensors(tmp_path / "out")
    assert all(repaired[x].equal(sound[x]) for x in (skip, decay))
    assert repaired[scale].item() == pytest.approx(sound[scale].item(), rel=0.2)


@pytest.mark.sweep
def test_verify_finds_a_fault_in_what_blocks_are_given_beside_their_input(
    folder_of, written, tmp_path
):
    name = "model.embed_tokens_per_layer.weight"
    bad = tiny.altered(written("gemma4_text"), tmp_path / "bad", lambda x: x[name][-1].zero_())
    assert tiny.by_code(qconvert.verify(bad, **SHORT))["weight-damaged"].where == name


@pytest.mark.sweep
@pytest.mark.parametrize("name", TYPES.split())
@pytest.mark.parametrize("options", [{"scheme": "nvfp4", "method": "refine"}, {"scheme": "int8"}])
def test_what_is_refined_or_mixed_passes(name, options, folder_of, tmp_path):
    target = "h100" if options["scheme"] == "int8" else "sm100"
    given = {"target": target, "output": tmp_path / "out", "no_verify": True, **SHORT, **options}
    qconvert.quantize(folder_of(name), **given)
    report = qconvert.verify(tmp_path / "out", **SHORT)
    assert report.verdict == "pass", report.findings


def test_a_token_that_is_routed_otherwise_moves_no_other_for_llama_4s_experts(folder_of):
    """`verify` shows each expert the first tokens, and compares the outputs by their place."""
    model = Model(Weights(plan_of(folder_of("llama4_text")).source), torch.float32, CPU)
    experts = next(x for block in model.blocks for x in block.experts)
    tokens, number, shown = torch.randn(6, experts.form.hidden), experts.form.number, []
    experts.visitor = lambda expert, given, count: shown.append(given)
    chosen = torch.nn.functional.one_hot(torch.tensor([1, 0, 1, 1, 0, 0]), number)
    with torch.no_grad():
        experts((chosen.T[..., None] * tokens).flatten(0, 1))
    assert len(shown) == number and all(x.equal(tokens) for x in shown)


def test_llmcompressor_refuses_before_any_work(folder_of, tmp_path, monkeypatch):
    monkeypatch.delattr("qconvert.methods.calibrated.calibration_samples")
    options = {"target": "h100", "method": "gptq", "output": tmp_path / "out"}
    with pytest.raises(qconvert.QconvertError, match="llmcompressor cannot take"):
        qconvert.quantize(folder_of("hrm_text"), **options)
