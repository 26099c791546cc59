"""16-bit weights: under `--quantization fp8`, and as `--scheme none` writes them."""

import json

import pytest
import torch
import yaml
from tiny import altered, by_code, foreign, read_config, read_tensors
from transformers import AutoModelForCausalLM

import qconvert
from qconvert import QconvertError
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents
from qconvert.formats.inputs import InputRounding, rounded
from qconvert.formats.schemes import FORMATS
from qconvert.formats.weight import decode
from qconvert.planning.unquantized.flag import online_schemes
from qconvert.runtime.weights import Serving, stored_weights
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

FEW = {"samples": 1, "seq_len": 16}
FLAG = {"quantization": "fp8", "static": True}
ODD = {"intermediate_size": 200}  # 100 on each of two ranks


def errors(report):
    return {x.code: x for x in report.findings if x.severity == "error"}


def write(source, output, target, **options):
    settings = {"scheme": "none", "no_verify": True, **FEW} | options
    return qconvert.quantize(source, output=output, target=target, **settings)


@pytest.fixture(scope="module")
def padded(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("none") / "padded"
    return folder, write(model_of(**ODD), folder, "mi300x", tp=2, no_verify=False)


@pytest.fixture(scope="module")
def scaled(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("none") / "scaled"
    return folder, write(model_of(), folder, "h100")


def schemes_of(folder, target, server):
    contents = read_contents(open_checkpoint(folder))
    return contents, online_schemes(contents.layout, TARGETS[target], parse_server(server))


@pytest.mark.parametrize(
    ("server", "target", "dense"),
    [
        ("vllm", "sm90", "online-fp8"),
        ("sglang", "sm90", "online-fp8-channel"),
        ("vllm", "gfx942", "online-fp8-tensor"),
        ("sglang", "gfx942", "online-fp8-tensor"),
    ],
)
def test_what_the_flag_rounds(family_of, server, target, dense):
    _, schemes = schemes_of(family_of("mixtral"), target, server)
    assert {x.name for name, x in schemes.items() if ".experts." in name} == {"online-fp8-tensor"}
    assert {x.name for name, x in schemes.items() if ".experts." not in name} == {dense}
    assert not [name for name in schemes if name.endswith(("lm_head", "embed_tokens", ".gate"))]
    _, schemes = schemes_of(family_of("qwen2_5_vl"), target, server)
    assert {"visual.blocks.0.attn.qkv", "visual.merger.mlp.0"} <= schemes.keys()
    assert not [name for name in schemes if "patch_embed" in name]


def test_a_fused_matrix_is_rounded_once_under_one_scale(model_of):
    contents, schemes = schemes_of(model_of(), "sm90", "vllm")
    serving = Serving(TARGETS["sm90"], parse_server("vllm"), 1, None)
    weights = stored_weights(contents.checkpoint, contents.layout, schemes, serving)
    names = [f"model.layers.0.self_attn.{x}_proj" for x in "qkv"]
    fused = torch.cat([read_tensors(model_of())[f"{x}.weight"] for x in names]).float()
    scale = fused.abs().max() / 448
    expected = (fused / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    found = torch.cat([decode(weights.linear(x).shares[0]) for x in names])
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_inputs_may_share_one_scale():
    x = torch.tensor([[448.0, 1.0], [2.0**-11, 2.0**-12]])  # the second token is below the grid
    how = InputRounding(FORMATS["fp8"], is_per_tensor=True)
    assert rounded(x, how).tolist() == [[448.0, 1.0], [0.0, 0.0]]


def test_verify_measures_the_flag_against_the_model_itself(model_of):
    report = qconvert.verify(model_of(), target="mi300x", quantization="FP8 ", **FEW)
    assert (report.verdict, report.reference) == ("pass", str(model_of()))
    assert report.schemes == ["online-fp8-tensor"]
    assert min(report.breakdown["causes"][x] for x in ("weights", "activations")) > 0
    assert report.serve_command == f"vllm serve {model_of()} --quantization fp8"


@pytest.mark.parametrize(
    ("target", "options", "code"),
    [
        ("mi250", {}, "scheme-unsupported"),
        ("t4", {"server": "vllm==0.13"}, "server-fault"),
        ("t4", {"server": "vllm==0.14"}, None),
        ("cpu", {"server": "vllm==0.32"}, "server-fault"),
        ("sm120", {"server": "vllm==0.9.1"}, "server-fault"),
        ("l40s", {"server": "vllm==0.30", "kv_cache_dtype": "fp8_e5m2"}, "server-fault-kv"),
        ("l40s", {"server": "vllm==0.31", "kv_cache_dtype": "fp8_e5m2"}, None),
    ],
)
def test_the_flag_by_release(model_of, target, options, code):
    found = errors(qconvert.verify(model_of(head_dim=64), target=target, **FLAG, **options))
    assert found.keys() - {"config-too-new", "tokenizer-too-new"} == {code} - {None}


@pytest.mark.parametrize(
    ("server", "tp", "is_refused"),
    [("sglang==0.5.2", 2, True), ("sglang", 2, False), ("sglang", 4, True)],
)
def test_sglang_pads_one_tower_itself(family_of, server, tp, is_refused):
    source = family_of("qwen2_5_vl", vision={"intermediate_size": 156})  # which it makes 160
    report = qconvert.verify(source, target="mi300x", tp=tp, server=server, **FLAG)
    assert ("shape-unsupported" in errors(report)) == is_refused


def test_padding_is_not_promised_where_it_cannot_help(model_of):
    narrow = model_of(hidden_size=72, num_attention_heads=2, num_key_value_heads=2, head_dim=36)
    fault = errors(qconvert.verify(narrow, target="mi300x", **FLAG))["shape-unsupported"]
    assert "padding cannot" in fault.fix and "--scheme none" not in fault.fix
    note = by_code(qconvert.plan(narrow, target="mi300x", scheme="none", kv_cache="none"))
    assert "would fail" in note["weights-unquantized"].message


def test_the_flag_on_a_quantized_checkpoint(checkpoint_of, scaled, model_of):
    for folder in (checkpoint_of(), scaled[0]):
        assert list(errors(qconvert.verify(folder, **FLAG))) == ["quantization-conflict"]
        planned = qconvert.plan(folder, target="sm120", quantization="fp8")
        assert list(errors(planned)) == ["quantization-conflict"]
    for options in ({"scheme": "int8"}, {"scheme": "none", "kv_cache": "fp8"}):
        planned = qconvert.plan(model_of(), target="h100", quantization="fp8", **options)
        assert list(errors(planned)) == ["quantization-conflict"]


def test_plan_judges_the_model_as_it_is_or_its_copy(command, model_of):
    words = "plan", model_of(**ODD), "--quantization", "fp8", "--target", "mi300x", "--tp", 2
    as_it_is = command(*words)
    assert as_it_is.status == 1 and "--scheme none" in as_it_is.out
    copy = command(*words, "--scheme", "none")
    assert copy.status == 0 and "200 to 224" in copy.out
    (line,) = (x for x in copy.out.splitlines() if x.startswith("  qconvert quantize"))
    assert "--kv-cache none" in line and "--quantization" not in line
    sound = command("plan", model_of(), "--quantization", "fp8", "--target", "h100")
    assert sound.status == 0 and "  qconvert verify" in sound.out and "CUTLASS" in sound.out


def test_a_padded_copy_computes_what_its_source_does(padded, model_of):
    folder, report = padded
    assert (report.verdict, report.schemes, report.plan["kv_cache"]) == ("pass", [], "none")
    assert report.metrics["kl_mean"] < 1e-4
    assert "suit --quantization fp8" in by_code(report)["weights-unquantized"].message
    config = read_config(folder)
    assert (config["intermediate_size"], "quantization_config" in config) == (224, False)
    ids = torch.arange(3, 19)[None]
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32)(ids).logits
        for x in (folder, model_of(**ODD))
    )
    torch.testing.assert_close(ours, theirs)
    assert qconvert.verify(folder, **FLAG).verdict == "pass"
    card = (folder / "README.md").read_text()
    assert "compressed-tensors" not in card and "base_model_relation" not in card
    recipe = yaml.safe_load(card.partition("```yaml")[2].partition("```")[0])
    assert (recipe["scheme"], recipe["kv_cache"]) == ("none", "none")


def test_damage_in_a_padded_copy_is_found(padded, model_of, tmp_path):
    def fill_the_padding(tensors):
        for name in ("gate", "up"):
            tensors[f"model.layers.1.mlp.{name}_proj.weight"][200:] = 0.1
        tensors["model.layers.1.mlp.down_proj.weight"][:, 200:] = 0.1

    damaged = altered(padded[0], tmp_path / "damaged", fill_the_padding)
    report = qconvert.verify(damaged, reference=model_of(**ODD), quantization="fp8", **FEW)
    assert errors(report)["layer-damaged"].where == "model.layers.1"


def test_scales_alone(scaled, model_of):
    folder, report = scaled
    assert (report.verdict, list(by_code(report))) == ("pass", ["weights-unquantized"])
    declared = read_config(folder)["quantization_config"]
    assert (declared["config_groups"], declared["ignore"]) == ({}, [])
    ours, theirs = read_tensors(folder), read_tensors(model_of())
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert {x.rpartition(".")[2] for x in ours.keys() - theirs} == {"q_scale", "k_scale", "v_scale"}
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(loaded.lm_head.weight, theirs["lm_head.weight"])
    assert loaded(torch.arange(3, 9)[None]).logits.isfinite().all()


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("llama4_text", marks=pytest.mark.sweep)])
def test_stacked_experts_stay_stacked(folder_of, tmp_path, name):
    assert write(folder_of(name), tmp_path / "copy", "h100", kv_cache="none").verdict == "pass"
    ours, theirs = read_tensors(tmp_path / "copy"), read_tensors(folder_of(name))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[x], theirs[x]) for x in ours)
    scaled = qconvert.plan(folder_of(name), target="h100", scheme="none")
    assert ("vllm-only" in by_code(scaled)) == (name == "llama4_text")


def test_configs_of_scales_alone_by_release(scaled, family_of, tmp_path):
    def lose_groups(config):
        del config["quantization_config"]["config_groups"]

    theirs = foreign(altered(scaled[0], tmp_path / "theirs", config=lose_groups))
    for minor, codes in ((16, ["server-fault"]), (17, [])):
        report = qconvert.verify(theirs, target="h100", server=f"0.{minor}", static=True)
        assert list(errors(report)) == codes
    for source, target, server, cache in (
        (family_of("mixtral"), "h100", "0.11.2", "none"),
        (family_of("mixtral"), "h100", "0.12", "fp8"),
        (family_of("qwen2_5_vl"), "a100", "0.19.0", "none"),
    ):
        options = {"scheme": "none", "target": target, "server": server}
        assert qconvert.plan(source, **options).plan["kv_cache"] == cache
        asked = qconvert.plan(source, kv_cache="fp8", **options)
        assert asked.verdict == ("pass" if cache == "fp8" else "fail")


def test_scales_are_of_no_use_without_their_config(scaled, tmp_path):
    bare = foreign(
        altered(scaled[0], tmp_path / "a", config=lambda c: c.pop("quantization_config"))
    )
    report = qconvert.verify(bare, target="h100", kv_cache_dtype="fp8", static=True)
    assert list(errors(report)) == ["server-cannot-load"]


def test_repair_turns_one_copy_into_the_other(scaled, padded, tmp_path):
    settings = {"no_verify": True, **FEW}
    options = {"target": "mi300x", "tp": 2, "kv_cache": "none", **settings}
    assert qconvert.repair(scaled[0], output=tmp_path / "a", **options).verdict == "pass"
    assert "quantization_config" not in read_config(tmp_path / "a")
    assert qconvert.verify(tmp_path / "a", **FLAG).verdict == "pass"
    assert json.loads((tmp_path / "a/qconvert.json").read_text())["options"]["scheme"] == "none"

    wider = qconvert.repair(padded[0], output=tmp_path / "b", **options | {"target": "a100"})
    assert wider.verdict == "pass" and read_config(tmp_path / "b")["intermediate_size"] == 256

    def spoil(tensors):
        tensors["model.layers.0.self_attn.k_scale"][0] = float("nan")

    damaged = altered(scaled[0], tmp_path / "damaged", spoil)
    assert qconvert.verify(damaged, static=True).verdict == "fail"
    mended = qconvert.repair(damaged, target="h100", output=tmp_path / "c", **settings)
    assert (mended.verdict, mended.kv_cache_dtype) == ("pass", "fp8_e4m3")


@pytest.mark.parametrize(
    "option",
    [{"method": "refine"}, {"max_size": "1MB"}, {"ignore": "lm_head"}, {"quantize_vision": True}],
)
def test_options_that_round_weights_are_refused(model_of, option):
    flag = "--" + next(iter(option)).replace("_", "-")
    for given in ({"scheme": " None"}, {"quantization": "fp8"}):
        with pytest.raises(QconvertError, match=flag):
            qconvert.plan(model_of(), target="h100", **given, **option)


def test_a_recipe_and_the_default_name(command, model_of, tmp_path):
    recipe = {"format": 1, "model": str(model_of(**ODD)), "scheme": "none", "target": "mi300x"}
    recipe |= {"tp": 2, "verify": {"quantization": "fp8", "static": True}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe))
    planned = command("run", "r.yaml", "--dry-run")
    assert planned.status == 0 and "none-gfx942" in planned.out
    words = "--scheme", "none", "--target", "mi300x", "--tp", 2, "--no-verify"
    assert command("quantize", model_of(**ODD), *words).status == 0
    assert (tmp_path / "model-none-gfx942/config.json").is_file()


def test_each_member_of_a_fleet_has_its_own_rounding_and_gives_up_nothing(model_of):
    members = qconvert.plan(model_of(), target="a100,mi300x", quantization="fp8").plan["fleet"]
    assert [x["kernels"][0]["scheme"] for x in members] == ["online-fp8", "online-fp8-tensor"]
    assert [x["alone"]["costs"] for x in members] == [{}, {}]


def test_a_fleets_plan_says_that_16_bit_weights_need_no_kernel(model_of, command):
    shown = command("plan", model_of(), "--target", "h100,a100", "--scheme", "none").out
    assert shown.count("runs    not quantized") == 2


def test_a_model_as_it_is_must_be_spelled_for_the_release(model_of):
    given = {"target": "h100", "server": "0.9.1", "quantization": "fp8"}
    verified = errors(qconvert.verify(model_of(), static=True, **given))
    assert errors(qconvert.plan(model_of(), **given)).keys() == verified.keys() != set()
    assert qconvert.plan(model_of(), scheme="none", **given).verdict == "pass"


def test_the_flag_is_not_advised_where_it_is_known_to_have_failed(model_of, command):
    note = by_code(qconvert.plan(model_of(), target="cpu", scheme="none", kv_cache="none"))
    assert note["weights-unquantized"].fix == "serve it without that flag"
    shown = command("plan", model_of(), "--target", "cpu", "--quantization", "fp8").out
    assert "can quantize" not in shown and "server-fault" in shown
