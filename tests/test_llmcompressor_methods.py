"""llmcompressor's methods and recipe files, between our plan and our verifier."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from marks import swept

import qconvert

AS_SAVED = """\
default_stage:
  default_modifiers:
    SmoothQuantModifier:
      smoothing_strength: 0.7
      mappings:
      - !!python/tuple
        - ['re:.*q_proj', 're:.*k_proj', 're:.*v_proj']
        - re:.*input_layernorm
    GPTQModifier:
      config_groups:
        group_0:
          targets: [Linear]
          weights: {num_bits: 8, type: int, symmetric: true, strategy: channel, observer: mse}
          input_activations: {num_bits: 8, type: int, strategy: token, dynamic: true}
          output_activations: null
          format: null
        group_1:
          targets: ['re:.*down_proj$']
          weights: {num_bits: 8, type: float, strategy: channel}
          input_activations: {num_bits: 8, type: float, strategy: token, dynamic: true}
      targets: [Linear]
      ignore: ['re:.*layers.1.self_attn.k_proj']
      dampening_frac: 0.1
      kv_cache_scheme: {num_bits: 8, type: float, strategy: tensor}
"""


def recipe_with(folder, modifiers):
    path = folder / "recipe.yaml"
    path.write_text(json.dumps({"quant_stage": {"quant_modifiers": modifiers}}))
    return path


def quantized(model, folder, method, **settings):
    settings = {"target": "sm100", **tiny.QUICK} | settings
    report = qconvert.quantize(model, output=folder / "out", method=method, **settings)
    assert report.verdict == "pass", report.findings
    return report, tiny.read_tensors(folder / "out")


@pytest.mark.parametrize(
    ("family", "method", "scheme"),
    [
        ("llama", "gptq", "nvfp4"),
        ("qwen2", "awq", "nvfp4a16"),
        ("gemma3_text", "smoothquant", "int8"),
    ],
)
def test_each_method_is_padded_written_and_verified(family, method, scheme, model_of, tmp_path):
    model = model_of(family, intermediate_size=200)
    report, tensors = quantized(model, tmp_path, method, scheme=scheme, tp=2)
    assert report.plan["method"] == method and report.plan["padding"]
    assert "model.layers.1.self_attn.k_scale" in tensors
    norm = "model.layers.0.input_layernorm.weight"
    assert torch.equal(tensors[norm], tiny.read_tensors(model)[norm]) == (method == "gptq")


@pytest.mark.parametrize(
    ("family", "method", "scheme"),
    swept(
        [("qwen3_vl_moe", "gptq", "nvfp4"), ("deepseek_v3", "smoothquant", "int8")], "qwen3_vl_moe"
    ),
)
def test_routers_and_towers_stay_in_16_bits(family, method, scheme, family_of, tmp_path):
    source = tiny.read_tensors(family_of(family))
    _, tensors = quantized(family_of(family), tmp_path, method, scheme=scheme)
    kept = [x for x in source if x.endswith("mlp.gate.weight") or "visual" in x or "eh_proj" in x]
    assert kept and all(torch.equal(tensors[name], source[name]) for name in kept)


@pytest.mark.parametrize("scheme", swept(["NVFP4", "W8A8"], "NVFP4"))
def test_autoround(scheme, model_of, checkpoint_of, tmp_path):
    settings = {"scheme": scheme, "iters": 5, "enable_torch_compile": False, "batch_size": 2}
    recipe = recipe_with(tmp_path, {"AutoRoundModifier": settings})
    report, _ = quantized(model_of(), tmp_path, recipe, ignore="*.0.mlp.down_proj")
    assert report.schemes == ["nvfp4" if scheme == "NVFP4" else "int8"]


def test_gptq_beats_nearest_rounding(model_of, tmp_path):
    losses = {}
    for method in ("nearest", "gptq"):
        settings = {"scheme": "nvfp4a16", "kv_cache": "none", "samples": 12, "seq_len": 256}
        losses[method] = quantized(model_of(), tmp_path / method, method, **settings)[0].metrics
    assert losses["gptq"]["kl_mean"] < 0.8 * losses["nearest"]["kl_mean"]


def test_a_recipe_gives_the_schemes_the_ignore_and_the_cache(model_of, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(AS_SAVED.replace("\n", "\r\n").encode("utf-8-sig"))
    line = [sys.executable, "-m", "qconvert", "quantize", model_of(), "--target", "sm90", "--json"]
    line += ["--method", tmp_path / "mine.yaml", "--samples", "4", "-o", tmp_path / "out"]
    # In a process of its own, since llmcompressor prints as it is imported.
    result = subprocess.run(line, capture_output=True, cwd=Path(__file__).parents[1])
    assert json.loads(result.stdout)["verdict"] == "pass"
    tensors = tiny.read_tensors(tmp_path / "out")
    types = {name.removeprefix("model.layers."): x.dtype for name, x in tensors.items()}
    assert types["0.self_attn.q_proj.weight"] == torch.int8
    assert types["0.mlp.down_proj.weight"] == torch.float8_e4m3fn
    assert types["1.self_attn.q_proj.weight"] == types["lm_head.weight"] == torch.bfloat16
    assert "0.self_attn.k_scale" in types


def test_a_format_that_we_do_not_write_needs_a_scheme(model_of, tmp_path):
    recipe = recipe_with(tmp_path, {"AWQModifier": {"scheme": "W3A16", "duo_scaling": False}})
    with pytest.raises(qconvert.QconvertError, match=r"AWQModifier\.scheme is W3A16") as refusal:
        qconvert.plan(model_of(), target="sm100", method=recipe)
    assert "--scheme" in refusal.value.hint
    report, _ = quantized(model_of("qwen3"), tmp_path, recipe, scheme="nvfp4a16")
    assert report.schemes == ["nvfp4a16"] and report.plan["kv_cache"] == "none"


@pytest.mark.parametrize(
    ("modifiers", "cause"),
    [
        ({"SparseGPTModifier": {"sparsity": 0.5}}, "SparseGPTModifier"),
        ({"SmoothQuantModifier": {}}, "no llmcompressor modifier that quantizes"),
        ({"GPTQModifier": {"scheme": "W4A4"}}, "GPTQModifier.scheme is W4A4"),
        ({"GPTQModifier": {"scheme": "W8A8", "targets": "nothing"}}, "none of this model's"),
        ({"GPTQModifier": {"scheme": "W8A8", "ignore": ["re:("]}}, "regular expression"),
        ({"GPTQModifier": {"scheme": 8}}, "not a valid recipe"),
        ({"GPTQModifier": {"scheme": {"W8A8": "Linear", "NVFP4": "re:.*q_proj"}}}, "servers fuse"),
        ({"GPTQModifier": {"scheme": "W8A8", "dampning": 1}}, "dampning"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(modifiers, cause, model_of, tmp_path, command):
    recipe = recipe_with(tmp_path, modifiers)
    result = command("quantize", model_of(), "--target", "sm90", "--method", recipe, "--samples", 2)
    assert result.status == 2 and cause in result.err and "Traceback" not in result.err
    assert list(tmp_path.iterdir()) == [recipe]


def test_the_plan_says_where_it_differs_from_a_recipe(family_of, tmp_path):
    ignore = ["lm_head", r"re:.*layers\.0\..*experts\.7\..*"]
    recipe = recipe_with(tmp_path, {"GPTQModifier": {"scheme": "W8A8", "ignore": ignore}})
    report = qconvert.plan(family_of("mixtral"), target="sm90", method=recipe)
    experts = {x["scheme"]: x["modules"] for x in report.plan["groups"] if x["name"] == "experts"}
    assert experts == {"16-bit": 36, "int8": 36}
    assert tiny.by_code(report)["recipe-narrowed"].count == 33


def test_a_matrix_that_only_vllm_fuses_gets_one_global_scale(family_of, tmp_path):
    options = {"method": "gptq", "scheme": "nvfp4", "no_verify": True, **tiny.QUICK}
    report = qconvert.quantize(
        family_of("qwen3_5"), target="sm120", output=tmp_path / "o", **options
    )
    assert report.verdict == "pass", report.findings


@pytest.mark.parametrize("options", [{"scheme": "nvfp4a16"}, {"max_size": "450kB"}])
def test_what_autoround_cannot_make_is_refused_by_the_plan(model_of, options):
    with pytest.raises(qconvert.QconvertError, match="AutoRound makes neither"):
        qconvert.plan(model_of(), target="sm120", method="autoround", **options)


def test_smoothquant_says_what_it_leaves_unsmoothed(model_of, tmp_path):
    options = {"method": "smoothquant", "scheme": "int8", "no_verify": True, **tiny.QUICK}
    report = qconvert.quantize(model_of("olmo2"), target="sm90", output=tmp_path / "o", **options)
    assert tiny.by_code(report)["balance-skipped"].count == 2
