"""`--method refine` on tiny models of every family."""

import json

import families
import pytest
import tiny
import torch
from marks import swept

import qconvert
from qconvert.calibration.bundled_images import calibration_image_rows
from qconvert.calibration.image_samples import load_processor
from qconvert.calibration.tokens import load_tokenizer, tokenize
from qconvert.checkpoint.output.work import Work
from qconvert.commands.plan import decide
from qconvert.methods import calibrate
from qconvert.methods.calibrate import Calibration, MethodContext
from qconvert.methods.refine import backward_pass, hessian
from qconvert.options import PlanOptions
from qconvert.runtime.model import Machine, Model
from qconvert.runtime.passes import final_states
from qconvert.runtime.weights import Weights

CPU = Machine((torch.device("cpu"),))


def plan_of(model, scheme="nvfp4", **changes):
    settings = {"target": "sm100", "kv_cache": "none", "method": "refine", "device": "cpu"}
    return decide(PlanOptions(model, scheme=scheme, **settings | changes))


def samples_for(plan, seed):
    samples = [tiny.sample_ids(128, seed + at) for at in range(4)]
    if plan.layout.tower:
        tokenizer, processor = (f(plan.source, False) for f in (load_tokenizer, load_processor))
        rows = calibration_image_rows(8)[seed % 5 + 1 :]
        samples += tokenize(rows, tokenizer, plan.source, 2, 64, processor)
    return samples


def passed_back(plan, folder):
    work = Work(folder)
    work.notes.mkdir(), work.scratch.mkdir()
    context = MethodContext(plan, samples_for(plan, 0), CPU, work, Calibration())
    return backward_pass.run_backward_pass(context, "test", lambda *_: {})


def assert_same_function(plan, folds):
    samples = samples_for(plan, 101)
    models = (
        Model(Weights(plan.source, **how), torch.float32, CPU)
        for how in ({}, {"fold": folds.apply})
    )
    expected, found = (torch.cat(list(final_states(x, samples, "test"))) for x in models)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.99) < 1e-4


def scaled_paths(plan, folds):
    axes = {x: folds.columns(x.name) for x in plan.layout.linears.values()}
    return {x.path for x, axis in axes.items() if axis and (axis.scale != 1).any()}


@pytest.mark.parametrize(
    "family",
    swept([*tiny.FAMILIES, "cohere", *families.ALL], "qwen3_5", "qwen3_vl", "idefics3"),
)
def test_every_fold_leaves_the_function_alone(family, model_of, family_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qconvert.methods.refine.smoothing._LEAST_TOKENS", 8)
    model = family_of(family) if family in families.ALL else model_of(family)
    plan = plan_of(model, quantize_vision=family in families.VISION)
    result = passed_back(plan, tmp_path)
    assert not result.findings
    assert_same_function(plan, result.folds)
    # Nothing scalable comes before these.
    alone = ("linear_attn.out_proj", "mlp.fc2", "mlp.linear_fc2")
    alone += ("self_attn.o_proj",) * plan.layout.is_mla
    paths = {x.path for x in plan.layout.linears.values()}
    assert scaled_paths(plan, result.folds) == paths - set(alone)
    mlps = [x for x in plan.layout.linears.values() if x.path.endswith(("mlp.down_proj", "fc2"))]
    assert all(result.folds.columns(x.name).order is not None for x in mlps)


@pytest.mark.parametrize(
    ("family", "changes", "kept"),
    [
        ("olmo2", {}, {"self_attn.o_proj", "mlp.down_proj"}),  # norms follow the layers
        ("olmo", {"clip_qkv": 8.0}, {"mlp.down_proj"}),  # v is clamped; norms have no weight
    ],
)
def test_a_fold_that_is_not_exact_is_skipped(family, changes, kept, model_of, tmp_path):
    plan = plan_of(model_of(family, **changes), "int8")
    result = passed_back(plan, tmp_path)
    assert scaled_paths(plan, result.folds) == kept
    assert {x.code for x in result.findings} == {"balance-skipped"}
    assert_same_function(plan, result.folds)


def with_outliers(tensors):
    """Some channels are far louder than the rest, as in real models. The function stays."""
    loud = torch.ones(128).index_fill(0, torch.arange(0, 128, 16), 32)
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor *= loud
        elif name.endswith(tuple(f"{x}_proj.weight" for x in ("q", "k", "v", "gate", "up"))):
            tensor /= loud


NEWER = {
    **dict.fromkeys(["w4a16-g64", "w4a16-g32-asym", "w4a16-channel", "w8a16-channel-asym"], 0.4),
    **dict.fromkeys(["int8-static", "int8-static-asym", "int8-tensor", "int8-tensor-static"], 0.2),
    **dict.fromkeys(["fp8-static", "fp8-tensor-static", "fp8a16-tensor", "fp8a16-block"], 0.9),
}


def kl_of(model, output, **settings):
    settings = {"target": "sm100", "kv_cache": "none", "samples": 12, "seq_len": 128} | settings
    qconvert.quantize(model, output=output, no_verify=True, **settings)
    report = qconvert.verify(output, samples=4, seq_len=128, dtype="float32")
    assert report.verdict == "pass", report.findings
    return report.metrics["kl_mean"]


@pytest.mark.parametrize(
    ("scheme", "share"),
    swept(
        [
            ("int8", 0.2),
            ("nvfp4", 0.4),
            ("nvfp4a16", 0.4),
            ("fp8-dynamic", 0.9),
            ("fp8-block", 0.9),
            *NEWER.items(),
        ],
        "nvfp4a16",
        "fp8-block",
        *NEWER.keys() - {"w4a16-g64"},
    ),
)
def test_it_loses_less_than_nearest_rounding(scheme, share, model_of, tmp_path):
    model = tiny.altered(model_of("qwen3"), tmp_path / "model", with_outliers)
    nearest, refined = (
        kl_of(model, tmp_path / method, scheme=scheme, method=method)
        for method in ("nearest", "refine")
    )
    assert refined < share * nearest


@pytest.mark.parametrize(
    ("family", "scheme"),
    swept(
        [
            *(("qwen3_5_moe", "nvfp4"), ("deepseek_v3", "int8")),
            *(("gemma3", "int8"), ("llava", "nvfp4")),
            *(("qwen3_moe", "w4a16-g64"), ("qwen3_moe", "fp8-tensor-static")),
        ],
        "qwen3_5_moe",
        "gemma3",
        "qwen3_moe",
    ),
)
def test_padded_experts_and_towers_pass(family, scheme, family_of, tmp_path):
    has_tower = family in families.VISION
    widths = {"moe_intermediate_size" if family in families.EXPERTS else "intermediate_size": 200}
    model = family_of(family, text=widths, vision={"intermediate_size": 200} if has_tower else None)
    settings = {
        "scheme": scheme,
        "tp": 2,
        "quantize_vision": has_tower,
        "method": "refine",
        **tiny.QUICK,
    }
    report = qconvert.quantize(
        model, target="sm100", output=tmp_path / "out", no_verify=True, **settings
    )
    verified = qconvert.verify(tmp_path / "out", **tiny.QUICK)
    assert verified.verdict == "pass", verified.findings
    assert report.plan["method"] == "refine" and report.plan["padding"]
    assert ("expert-rarely-routed" in tiny.by_code(report)) == (family in families.EXPERTS)
    assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]


def test_padding_stays_zero_and_runs_repeat(model_of, tmp_path):
    model = model_of("phi3", intermediate_size=200)
    settings = {"target": "sm120", "scheme": "nvfp4", "tp": 2, "no_verify": True, **tiny.QUICK}
    for name in "ab":
        qconvert.quantize(model, output=tmp_path / name, method="refine", **settings)
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in "ab")
    assert first == second
    tensors = tiny.read_tensors(tmp_path / "a")
    for half in tensors["model.layers.0.mlp.gate_up_proj.weight_packed"].chunk(2):
        assert half[:200].any(1).all() and not half[200:].any()
    assert not tensors["model.layers.0.mlp.down_proj.weight_packed"][:, 100:].any()


def test_what_is_ignored_is_copied(model_of, checkpoint_of):
    source = tiny.read_tensors(model_of())
    written = tiny.read_tensors(
        checkpoint_of("int8", method="refine", ignore=("*.0.mlp.up_proj", "*.o_proj"))
    )
    same = {name for name in source if torch.equal(source[name].float(), written[name].float())}
    kept = ("0.mlp.up_proj", "0.mlp.gate_proj", "0.post_attention_layernorm", "1.self_attn.o_proj")
    assert {f"model.layers.{name}.weight" for name in kept} <= same
    assert "model.layers.1.post_attention_layernorm.weight" not in same


def test_a_singular_hessian_falls_back_and_says_so(model_of, tmp_path):
    def silence(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"].zero_()

    model = tiny.altered(model_of("qwen3"), tmp_path / "model", silence)
    settings = {"target": "sm120", "scheme": "nvfp4", **tiny.QUICK}
    report = qconvert.quantize(model, output=tmp_path / "out", **settings)
    assert report.verdict == "pass"
    assert tiny.by_code(report)["hessian-singular"].where == "model.layers.0.mlp.down_proj"


def test_an_expert_that_gets_no_token_is_calibrated_on_the_others(family_of, tmp_path):
    def starve(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][5] = -10

    model = tiny.altered(family_of("deepseek_v3"), tmp_path / "model", starve)
    settings = {"target": "sm120", "scheme": "nvfp4", "no_verify": True, **tiny.QUICK}
    report = qconvert.quantize(model, output=tmp_path / "out", **settings)
    assert qconvert.verify(tmp_path / "out", **tiny.QUICK).verdict == "pass"
    note = tiny.by_code(report)["expert-rarely-routed"]
    assert "model.layers.1.mlp.experts.5" in (note.where, *note.also)
    assert "hessian-singular" not in tiny.by_code(report)


def test_samples_beyond_memory_are_left_out_with_a_note(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "ONE_WAVE_BYTES", 2 * 64 * 128 * 6)
    settings = {
        "target": "sm90",
        "scheme": "int8",
        "method": "refine",
        "no_verify": True,
        **tiny.QUICK,
    }
    report = qconvert.quantize(model_of(), output=tmp_path / "out", **settings)
    assert "2 of the 4 samples" in tiny.by_code(report)["calibration-cut"].message


@pytest.mark.parametrize(
    ("scheme", "method"),
    [("nvfp4", "refine"), ("nvfp4a16", "refine"), ("int8", "nearest"), ("fp8-dynamic", "nearest")],
)
def test_auto_shows_and_records_its_choice(scheme, method, model_of, checkpoint_of, command):
    shown = command("plan", model_of(), "--target", "sm120", "--scheme", scheme).out
    assert any(x.split()[:2] == ["method", method] and "auto" in x for x in shown.splitlines())
    record = json.loads((checkpoint_of(scheme) / "qconvert.json").read_text())
    assert record["options"]["method"] == method


def test_auto_needs_no_more_of_a_source_than_the_scheme_does(model_of, tmp_path):
    model = tiny.altered(model_of(), tmp_path / "model")
    for file in model.glob("tokenizer*"):
        file.unlink()
    settings = {"target": "a100", "kv_cache": "none", "no_verify": True}
    report = qconvert.quantize(model, output=tmp_path / "out", **settings)
    assert report.plan["method"] == "nearest" and "method-substituted" in tiny.by_code(report)
    with pytest.raises(qconvert.QconvertError, match="tokenizer"):
        qconvert.quantize(model, output=tmp_path / "asked", method="refine", **settings)


@pytest.mark.parametrize(
    ("scheme", "method", "fits"),
    [
        ("int8", "auto", True),
        ("int8", "refine", False),
        ("fp8", "refine", False),  # for the cache
        ("int8", "gptq", True),
        ("fp8", "awq", False),
    ],
)
def test_the_plan_says_whether_adapters_still_fit(scheme, method, fits, model_of, command):
    shown = command("plan", model_of(), "--target", "sm90", "--scheme", scheme, "--method", method)
    assert ("will not fit" not in shown.out) == fits


def test_the_backward_pass_sees_all_parts_of_the_data():
    in_turn = [[kind] * 512 for _ in range(8) for kind in range(6)]
    for rows in (in_turn, sorted(in_turn)):
        assert {x[0] for x in backward_pass._backward_samples(rows, False, 6144)} == set(range(6))
    after_one_prompt = [[0] * 512 + [number] * 3584 for number in range(1, 5)]
    chosen = backward_pass._backward_samples(after_one_prompt, False, 4096)
    assert sum(map(len, chosen)) == 4096 and {x[0] for x in chosen} >= {1, 2, 3, 4}


def test_the_hessian_of_a_wide_layer_is_put_together_from_panels(monkeypatch):
    def summed():
        seen = hessian.Hessian()
        seen.add(torch.randn(100, 40, generator=torch.Generator().manual_seed(0)))
        return seen.mean()

    whole = summed()
    monkeypatch.setattr(hessian, "_PANEL", 16)
    torch.testing.assert_close(summed(), whole)
