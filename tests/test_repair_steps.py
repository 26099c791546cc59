"""What `repair` drops or mends, and what a repaired copy must never vouch for."""

import json
import shutil

import pytest
import tiny
import torch
from test_repair import assert_same_tensors, repair
from tiny import altered, by_code, foreign, read_config, read_tensors

import qconvert

L = "model.layers.1"
DOWN = f"{L}.mlp.down_proj"


def static(folder, **options):
    return qconvert.verify(folder, static=True, **options)


def flip_a_bit(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "model.safetensors").write_bytes(content)


def flip_a_bit_and_rename(folder):
    flip_a_bit(folder)
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")


def lose_what_only_the_index_lists(folder):
    tensors = read_tensors(foreign(folder))
    index = {"weight_map": dict.fromkeys([*tensors, f"{L}.mlp.novel.weight"], "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (flip_a_bit, "checksum-mismatch"),
        (flip_a_bit_and_rename, "checksum-absent"),
        (lose_what_only_the_index_lists, "index-mismatch"),
    ],
)
def test_no_copy_is_written_that_would_hide_damage(checkpoint_of, tmp_path, command, damage, code):
    damage(bad := shutil.copytree(checkpoint_of(), tmp_path / "bad"))
    result = command("repair", bad, "--target", "sm120", "-o", "out", "--no-verify", "--json")
    report = json.loads(result.out)
    assert (result.status, [x["code"] for x in report["findings"]]) == (1, [code])
    assert report["repair"]["not_mended"] and list(tmp_path.iterdir()) == [bad]


def test_nan_is_neither_rounded_away_nor_passed(checkpoint_of, model_of, tmp_path):
    name = f"{L}.self_attn.k_proj.weight"

    def spoil(tensors):
        tensors[name] = read_tensors(model_of())[name].index_fill(0, torch.tensor(3), torch.nan)

    bad = altered(checkpoint_of("int8", method="nearest"), tmp_path / "bad", spoil)
    assert by_code(repair(bad, tmp_path / "out"))["weight-not-finite"].where == name
    assert read_tensors(tmp_path / "out")[name].isnan().any()


def test_a_failed_run_is_not_forgotten_without_another(checkpoint_of, tmp_path):
    bad = altered(checkpoint_of(), tmp_path / "bad", lambda t: t[f"{DOWN}.weight_scale"].mul_(1.5))
    assert repair(bad, tmp_path / "failed", no_verify=False).verdict == "fail"
    for number, options in enumerate([{}, {"no_verify": False, "no_reference": True}]):
        assert (
            repair(tmp_path / "failed", tmp_path / str(number), **options).verdict == "incomplete"
        )
        assert json.loads((tmp_path / f"{number}/qconvert.json").read_text())["verdict"] != "pass"


def test_a_checkpoint_without_an_fp8_cache_gets_none(checkpoint_of, tmp_path):
    sound = checkpoint_of(kv_cache="none")
    report = repair(sound, tmp_path / "out")
    assert (report.repair["changed"], report.kv_cache_dtype) == ([], "bfloat16")
    assert_same_tensors(sound, tmp_path / "out")
    assert read_config(sound) == read_config(tmp_path / "out")


def test_a_lost_kv_cache_scheme_is_set_again_but_not_for_placeholders(checkpoint_of, tmp_path):
    def lose(config):
        config["quantization_config"]["kv_cache_scheme"] = None

    def reset(tensors):
        for name in (x for x in tensors if x.endswith(("q_scale", "k_scale", "v_scale"))):
            tensors[name].fill_(1)

    for name, change, sound in (("a", None, {}), ("b", reset, {"kv_cache": "none"})):
        bad = altered(checkpoint_of(), tmp_path / name, change, lose)
        out = tmp_path / f"{name}-out"
        assert repair(bad, out).findings == []
        assert_same_tensors(checkpoint_of(**sound), out)
        assert read_config(checkpoint_of(**sound)) == read_config(out)


def add(name, value=1.0):
    return lambda tensors: tensors.update({name: torch.full((128, 1), value)})


def prefix(text):
    return lambda tensors: tensors.update({text + x: tensors.pop(x) for x in list(tensors)})


def change(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("scheme", "fault"),
    [
        ("fp8-dynamic", add(f"{DOWN}.weight_zero_point", 0.0)),
        ("fp8-dynamic", add(f"{DOWN}.input_scale")),
        ("fp8-dynamic", add(f"{L}.fc1_smooth_scale")),
        ("fp8-dynamic", add(f"{DOWN}.weight_observer.min_val", torch.inf)),
        ("fp8-dynamic", add(f"{L}.input_layernorm.weight_scale")),
        ("fp8-dynamic", add("v_head.summary.weight")),
        ("fp8-dynamic", prefix("model.")),
        ("nvfp4", prefix("_orig_mod.")),
        ("int8", prefix("base_model.model.")),
        ("fp8-dynamic", change(f"{DOWN}.weight", torch.Tensor.bfloat16)),
        ("int8", change(f"{DOWN}.weight", torch.Tensor.bfloat16)),
        ("int8", change(f"{DOWN}.weight_scale", torch.flatten)),
    ],
)
def test_what_the_headers_show_is_mended_exactly(checkpoint_of, tmp_path, scheme, fault):
    sound = checkpoint_of(scheme, method="nearest")
    bad = foreign(altered(sound, tmp_path / "bad", fault))
    assert static(bad).verdict == "fail"
    report = repair(bad, tmp_path / "out")
    assert (report.verdict, bool(report.repair["changed"])) == ("pass", True)
    assert_same_tensors(sound, tmp_path / "out")
    assert read_config(sound) == read_config(tmp_path / "out")


@pytest.mark.parametrize(
    "name",
    [
        f"{DOWN}.weight_zero_point",
        f"{DOWN}.pre_quant_scale",
        f"{DOWN}.lora_A.weight",
        f"{L}.self_attn.q_norm.weight",
    ],
)
def test_what_the_model_may_need_is_not_dropped(checkpoint_of, tmp_path, name):
    report = repair(altered(checkpoint_of(), tmp_path / "bad", add(name)), tmp_path / "out")
    assert (report.verdict, by_code(report)["tensor-unexpected"].where) == ("fail", name)
    assert name in report.repair["not_mended"][0]


def test_a_mix_of_int8_fp8_and_16_bits_is_copied_as_it_is(checkpoint_of, model_of, tmp_path):
    int8 = checkpoint_of("int8", "sm80", method="nearest", kv_cache="none")

    def mix(tensors):
        tensors |= {k: v for k, v in read_tensors(checkpoint_of()).items() if f"{L}.mlp" in k}
        tensors |= {k: v for k, v in read_tensors(model_of()).items() if f"{L}.self_attn.o_" in k}
        del tensors[f"{L}.self_attn.o_proj.weight_scale"]

    first = repair(mixed := altered(int8, tmp_path / "mixed", mix), tmp_path / "one", "sm80")
    again = repair(tmp_path / "one", tmp_path / "two", "sm80")
    assert (first.verdict, first.schemes) == ("pass", ["int8", "fp8-dynamic"])
    assert (again.verdict, again.repair["changed"]) == ("pass", [])
    assert_same_tensors(mixed, tmp_path / "two")


def test_broken_side_files_come_from_the_reference(checkpoint_of, model_of, tmp_path):
    bad = shutil.copytree(checkpoint_of(), tmp_path / "bad")
    tokenizer = tiny.make_tokenizer("{{ messages[-1].content }}")
    tokenizer.add_tokens([f"<new{number}>" for number in range(20)])
    tokenizer.save_pretrained(bad)
    (bad / "generation_config.json").write_text("{")
    assert repair(bad, tmp_path / "out", reference=model_of()).findings == []
    for file in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / file).read_bytes() == (model_of() / file).read_bytes()


def test_a_routers_correction_that_a_cast_erased_fails_and_is_restored(family_of, tmp_path):
    name = f"{L}.mlp.gate.e_score_correction_bias"
    narrow = change(name, lambda x: 7 + 0.1 * torch.linspace(0, 1, len(x)))
    source = altered(family_of("deepseek_v3"), tmp_path / "source", narrow)
    options = {"target": "sm120", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(source, output=tmp_path / "sound", **options)
    bad = altered(tmp_path / "sound", tmp_path / "bad", change(name, torch.Tensor.bfloat16))
    finding = by_code(qconvert.verify(bad, samples=1, seq_len=16))["weight-damaged"]
    assert (finding.severity, finding.where, "BF16" in finding.message) == ("error", name, True)
    assert qconvert.repair(bad, output=tmp_path / "out", reference=source, **options).findings == []
    assert_same_tensors(tmp_path / "sound", tmp_path / "out")
