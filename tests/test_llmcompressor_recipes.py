"""What a recipe writes, held against what llmcompressor saves, and the keys that are refused."""

import json

import pytest
import tiny
import torch
from marks import swept

import qconvert
from qconvert.calibration.ranges import Ranges
from qconvert.checkpoint.quantization.compressed_tensors import arguments_in
from qconvert.checkpoint.quantization.dialects import parse
from qconvert.commands.plan import decide
from qconvert.options import PlanOptions
from qconvert.planning.llmcompressor_recipe.formats import PRESETS, SIDES

FEW = {"samples": 2, "seq_len": 32}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
PER_HEAD = FP8 | {"strategy": "attn_head"}
Q, GPTQ = "QuantizationModifier", "GPTQModifier"
SPIN, QUIP = "SpinQuantModifier", "QuIPModifier"
W4A16 = {Q: {"scheme": "W4A16", "ignore": ["lm_head"]}}
ALL_SERVED = {"rotations": ["R1", "R2", "R4"], "transform_block_size": 64}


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
    report = qconvert.plan(model_of(), target="b200", method=recipe, server="vllm==0.11")
    assert report.verdict == "fail" and "QuantizationModifier.scheme" in report.findings[0].fix
    recipe = recipe_in(tmp_path, {Q: {"scheme": "W4A16", "kv_cache_scheme": PER_HEAD}})
    with pytest.raises(qconvert.QconvertError, match=r"kv_cache_scheme\.strategy"):
        qconvert.plan(model_of(), target="l4", method=recipe)


def test_an_unknown_observer_is_refused_before_anything_is_written(model_of, tmp_path):
    with pytest.raises(qconvert.QconvertError, match=r"observer of weights .* is best"):
        written(model_of(), tmp_path, {Q: group(INT4 | {"observer": "best"})})
    assert not (tmp_path / "ours").exists()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "stage"),
    [("qwen2", {SPIN: ALL_SERVED}), ("qwen3", {QUIP: {"rotations": ["v", "u"]}})],
)
def test_rotated_numbers_are_llmcompressors(family, stage, model_of, tmp_path):
    """Qwen2's head is tied, and its v has a bias."""
    quantizer = {Q: group(INT4 | {"scale_dtype": "torch.bfloat16"}, ignore=["lm_head"])}
    _, ours = written(model_of(family), tmp_path, stage | quantizer, no_verify=False)
    theirs = saved_by_llmcompressor(model_of(family), tmp_path, torch.float32)
    assert_same_numbers(ours, {name: x.to(ours[name].dtype) for name, x in theirs.items()})
    own, other = (tiny.read_config(tmp_path / x) for x in ("ours", "theirs"))
    assert own["tie_word_embeddings"] == other["tie_word_embeddings"]
    assert set(parse(own).transforms) == set(parse(other).transforms)  # it sorts the keys
    # The recipe that it saves spells its transforms out.
    saved = {"method": tmp_path / "theirs" / "recipe.yaml", "target": "b200"}
    plan = decide(PlanOptions(model=model_of(family), **saved))
    assert parse(plan.config).transforms == parse(own).transforms
    assert plan.outputs.keys() == ours.keys()


def test_a_rotated_model_gets_its_own_head_and_its_input_scales(model_of, tmp_path):
    stage = {SPIN: ALL_SERVED, Q: {"scheme": "NVFP4", "kv_cache_scheme": FP8}}
    _, tensors = written(model_of("qwen2"), tmp_path, stage, no_verify=False)
    assert tiny.read_config(tmp_path / "ours")["tie_word_embeddings"] is False
    assert not tensors["lm_head.weight"].equal(tensors["model.embed_tokens.weight"])
    assert [x for x in tensors if "R4" in x] == ["model.layers.0.mlp.down_proj.R4_input.weight"]


@pytest.mark.parametrize(
    ("family", "stage", "options", "said"),
    [
        ("qwen3", {SPIN: {"rotations": ["R1", "R3"]}}, {}, "Modifier.rotations.*remove R3"),
        ("qwen3", {SPIN: ALL_SERVED}, {"tp": 2}, "Modifier.rotations.*remove R4"),
        ("qwen3", {SPIN: ALL_SERVED}, {"target": "t4"}, "Modifier.transform_type"),
        ("qwen3", {SPIN: {"rotations": ["R5"]}}, {}, "rotations has R5"),
        ("qwen3", {SPIN: {"transform_block_size": 48}}, {}, "transform_block_size: 48"),
        ("qwen3", {SPIN: {"transform_block_size": 0}}, {}, "transform_block_size cannot"),
        ("qwen3", {SPIN: {"learnable": True}}, {}, "learnable"),
        ("gemma2", {SPIN: {}}, {}, "SpinQuantModifier suits only"),
        ("qwen3", {QUIP: {"transform_type": "random-matrix"}}, {}, "Modifier.transform_type"),
        ("qwen3", {QUIP: {"ignore": ["re:.*mlp.*"]}}, {}, "QuIPModifier.ignore lacks lm_head"),
        ("qwen3", {QUIP: {"targets": "re:("}}, {}, "QuIPModifier"),
        ("qwen2", {QUIP: {}}, {}, "QuIPModifier.rotations.*bias"),
    ],
)
def test_a_rotation_is_refused_by_its_key(family, stage, options, said, model_of, tmp_path):
    recipe = recipe_in(tmp_path, stage | W4A16)
    with pytest.raises(qconvert.QconvertError, match=said):
        qconvert.plan(model_of(family), method=recipe, **{"target": "h100"} | options)


@pytest.mark.sweep
def test_llama_4s_experts_are_solved(folder_of, tmp_path):
    stage = {GPTQ: {"scheme": "FP8_DYNAMIC"}}
    _, tensors = written(folder_of("llama4_text"), tmp_path, stage, no_verify=False)
    assert any(".experts." in k and x.dtype == torch.float8_e4m3fn for k, x in tensors.items())


def test_only_samples_with_the_inputs_of_the_first_are_passed_on():
    from qconvert.methods.llmcompressor.run import _traceable

    text, image, sound = {"ids": 0}, {"ids": 1, "pixels": 1}, {"ids": 2, "features": 2}
    findings = []
    assert _traceable([image, text, sound], findings) == [text, image, sound] and not findings
    assert _traceable([image, sound, sound], findings) == [sound, sound]
    assert [x.code for x in findings] == ["calibration-cut"]


def test_a_block_that_gives_several_streams_is_not_taken_for_attention():
    """DeepSeek V4's output is [batch, tokens, streams, hidden]."""
    ranges = Ranges()
    for tokens in (3, 5):
        ranges("block", "output", torch.full((1, tokens, 4, 8), float(tokens)))
    assert ranges.largest("block", "output") == 5


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "has_ours"), [("glm4_moe", True), ("qwen3_moe", False)])
def test_awq_keeps_its_own_mappings_where_they_resolve(name, has_ours, folder_of, tmp_path):
    """GLM's first block is dense. Our mappings leave experts alone, and say so."""
    report, _ = written(folder_of(name), tmp_path, {"AWQModifier": {"n_grid": 4}} | W4A16)
    assert ("balance-skipped" in tiny.by_code(report)) == has_ours
