"""What a recipe writes, held against what llmcompressor saves, and the keys that are refused."""

import json

import pytest
import tiny
import torch
from marks import swept

import qconvert
from qconvert.checkpoint.quantization.compressed_tensors import arguments_in
from qconvert.commands.plan import decide
from qconvert.options import PlanOptions
from qconvert.planning.llmcompressor_recipe.formats import PRESETS, SIDES

FEW = {"samples": 2, "seq_len": 32}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
PER_HEAD = FP8 | {"strategy": "attn_head"}
Q, GPTQ = "QuantizationModifier", "GPTQModifier"


def group(weights=None, inputs=None, targets=("Linear",), **rest):
    sides = {"weights": weights, "input_activations": inputs}
    return {"config_groups": {"g": {"targets": list(targets), **sides}}, **rest}


def recipe_in(folder, *stages):
    path = folder / "recipe.yaml"
    content = {f"s{number}_stage": {"x_modifiers": x} for number, x in enumerate(stages)}
    path.write_text(json.dumps(content))
    return path


def written(model, folder, *stages, **options):
    """Checked only statically, unless `no_verify` is false."""
    options = {"target": "b200", "no_verify": True, **FEW} | options
    method = recipe_in(folder, *stages)
    report = qconvert.quantize(model, output=folder / "ours", method=method, **options)
    assert report.verdict == "pass", report.findings
    return report, tiny.read_tensors(folder / "ours")


def saved_by_llmcompressor(model, folder, dtype, dataset=None):
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    oneshot(model=network, recipe=str(folder / "recipe.yaml"), dataset=dataset)
    network.save_pretrained(folder / "theirs", save_compressed=True)
    return tiny.read_tensors(folder / "theirs")


def assert_same_numbers(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        other = (
            theirs[name].to(tensor.dtype)
            if name.endswith(("norm.weight", "bias"))
            else theirs[name]
        )
        assert torch.equal(tensor.double(), other.double()), name


def test_the_presets_are_those_of_compressed_tensors():
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    assert PRESETS.keys() == PRESET_SCHEMES.keys() - {"UNQUANTIZED"}
    for name, ours in PRESETS.items():
        for side in SIDES:
            given = PRESET_SCHEMES[name].get(side)
            theirs = given.model_dump(mode="json") if given else {}
            assert arguments_in(name, ours[side] or {}) == arguments_in(name, theirs), name
            assert (ours[side] or {}).get("observer") == theirs.get("observer"), name


@pytest.mark.parametrize(
    ("name", "settings"),
    swept(
        [
            ("asym", {"scheme": "W4A16_ASYM"}),
            ("mixed", {"scheme": {"NVFP4A16": "re:.*mlp.*", "MXFP4A16": "re:.*self_attn.*"}}),
            *(("more", {"scheme": x}) for x in ("W8A16", "W8A8", "FP8_DYNAMIC", "MXFP4", "MXFP8")),
            ("more", group(INT4 | {"observer": "mse"})),
            ("more", group(FP8)),
            ("more", {"scheme": "NVFP4A16", "weight_observer": "nvfp4_expanded_mse"}),
        ],
        "more",
    ),
)
def test_without_data_the_numbers_are_llmcompressors(name, settings, model_of, tmp_path):
    _, ours = written(model_of(), tmp_path, {Q: settings | {"ignore": ["lm_head"]}})
    assert_same_numbers(ours, saved_by_llmcompressor(model_of(), tmp_path, torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "settings"),
    swept(
        [
            ("static", group(INT8, {"strategy": "tensor", "symmetric": False})),
            ("more", group(INT4 | {"symmetric": False, "scale_dtype": "torch.bfloat16"})),
            ("more", {"scheme": "FP8"}),
        ],
        "more",
    ),
)
def test_on_the_same_samples_the_numbers_are_llmcompressors(
    name, settings, model_of, tmp_path, monkeypatch
):
    from qconvert.methods.llmcompressor import run

    calls, oneshot = [], run.oneshot
    monkeypatch.setattr(run, "oneshot", lambda **given: (calls.append(given), oneshot(**given)))
    stage = {GPTQ: settings | {"ignore": ["lm_head"]}}
    _, ours = written(model_of(), tmp_path, stage, target="h100")
    theirs = saved_by_llmcompressor(model_of(), tmp_path, torch.float32, calls[0]["dataset"])
    assert_same_numbers(ours, theirs)


def test_a_recipe_that_needs_no_data_never_holds_the_model(folder_of, tmp_path, monkeypatch):
    monkeypatch.delattr("qconvert.methods.calibrated.calibration_samples")
    _, tensors = written(folder_of("hrm_text"), tmp_path, {Q: {"scheme": "FP8_DYNAMIC"}})
    assert any(x.dtype == torch.float8_e4m3fn for x in tensors.values())


def test_actorder_group_is_written_for_a_release_that_loads_it(model_of, tmp_path):
    stage, options = {GPTQ: group(INT4, actorder="group")}, {"server": "vllm==0.29"}
    report, tensors = written(model_of(), tmp_path, stage, no_verify=False, **options)
    assert report.schemes == ["w4a16-g32-actorder"]
    q, k = (tensors[f"model.layers.0.self_attn.{x}_proj.weight_g_idx"] for x in "qk")
    assert torch.equal(q, k) and q.bincount().tolist() == [32] * 4 and (q.diff() < 0).any()


@pytest.mark.parametrize(
    ("name", "settings"),
    swept(
        [
            ("alone", {"kv_cache_scheme": PER_HEAD}),
            ("more", group(None, PER_HEAD, ["LlamaAttention"])),
            ("more", {"scheme": "FP8", "kv_cache_scheme": PER_HEAD}),
        ],
        "more",
    ),
)
def test_each_head_gets_its_own_scale(name, settings, model_of, tmp_path):
    _, tensors = written(
        model_of(), tmp_path, {Q: settings}, target="h100", no_verify=name != "more"
    )
    described = tiny.read_config(tmp_path / "ours")["quantization_config"]
    assert described["kv_cache_scheme"]["strategy"] == "attn_head"
    scales = [tensors[f"model.layers.1.self_attn.{x}_scale"] for x in "qkv"]
    assert [(x.shape, len(x.unique())) for x in scales] == [((n, 1, 1), n) for n in (4, 2, 2)]


def schemes_in(report):
    return {x["name"]: x["scheme"] for x in report.plan["groups"] if x["scheme"] != "16-bit"}


def test_patterns_are_tried_in_the_librarys_order_and_under_its_names(family_of, tmp_path):
    scheme = {"W8A16": ["re:.*proj$"], "W4A16": [r"re:.*experts\.\d+\.(gate|up|down)_proj$"]}
    recipe = recipe_in(tmp_path, {Q: {"scheme": scheme}})
    report = qconvert.plan(family_of("mixtral"), target="a100", method=recipe)
    assert schemes_in(report) == {"attention": "w8a16-g128", "experts": "w4a16-g128"}


def test_a_solver_of_an_older_recipe_takes_the_format_before_it(model_of, tmp_path):
    old = {"sequential_update": True, "offload_hessians": False, "ignore": ["re:.*mlp.*"]}
    recipe = recipe_in(tmp_path, {"IMatrixGatherer": {}, Q: {"scheme": "W4A16"}}, {GPTQ: old})
    plan = decide(PlanOptions(model=model_of(), target="a100", method=recipe))
    by_unit = plan.method.recipe.groups_of(plan.layout)
    steps = {
        (unit.split(".")[3], step.modifier, *step.arguments) for unit, (step, _) in by_unit.items()
    }
    assert steps == {("self_attn", GPTQ), ("mlp", Q)}


@pytest.mark.parametrize(
    ("stage", "key"),
    [
        ({"REAPPruningModifier": {"sparsity": 0.2}}, "REAPPruningModifier"),
        (
            {GPTQ: group(INT4 | {"num_bits": 3})},
            "GPTQModifier.config_groups.g.weights.num_bits is 3",
        ),
        ({Q: group(FP8 | {"symmetric": False})}, "g.weights.symmetric"),
        ({Q: group(None, FP8)}, "g.input_activations is set beside 16-bit weights"),
        ({Q: group(INT4, targets=["Embedding"])}, "the targets of QuantizationModifier.config"),
        ({Q: {"scheme": "W4A16", "kv_cache_scheme": INT8}}, "kv_cache_scheme.type is int"),
        ({Q: {"kv_cache_scheme": FP8 | {"dynamic": True}}}, "kv_cache_scheme.dynamic"),
        ({Q: {"scheme": "W4A61"}}, "QuantizationModifier.scheme is W4A61, which is no preset"),
        (
            {GPTQ: {"scheme": "W4A16", "actorder": "group"}},
            "cannot serve what GPTQModifier.actorder",
        ),
        ({GPTQ: group(INT4 | {"actorder": True})}, "config_groups.g.weights.actorder"),
        ({GPTQ: {}}, "GPTQModifier has no scheme"),
        ({"AWQModifier": {"scheme": "FP8"}}, "AWQModifier.duo_scaling"),
        ({"AutoRoundModifier": {"scheme": "W4A16_ASYM"}}, "AutoRoundModifier.scheme"),
    ],
)
def test_the_plan_refuses_by_the_key_at_fault(stage, key, model_of, tmp_path):
    with pytest.raises(qconvert.QconvertError, match=key):
        qconvert.plan(model_of(), target="h100", method=recipe_in(tmp_path, stage))


def test_what_only_the_gpu_lacks_is_blamed_on_its_key(model_of, tmp_path):
    recipe = recipe_in(tmp_path, {Q: {"scheme": {"W8A8": "Linear", "FP8_BLOCK": "re:.*mlp.*"}}})
    report = qconvert.plan(model_of(), target="b200", method=recipe, server="vllm==0.20")
    assert report.verdict == "fail" and "QuantizationModifier.scheme" in report.findings[0].fix
    recipe = recipe_in(tmp_path, {Q: {"scheme": "W4A16", "kv_cache_scheme": PER_HEAD}})
    with pytest.raises(qconvert.QconvertError, match=r"kv_cache_scheme\.strategy"):
        qconvert.plan(model_of(), target="l4", method=recipe)


def test_an_unknown_observer_is_refused_before_anything_is_written(model_of, tmp_path):
    with pytest.raises(qconvert.QconvertError, match=r"observer of weights .* is best"):
        written(model_of(), tmp_path, {Q: group(INT4 | {"observer": "best"})})
    assert not (tmp_path / "ours").exists()
