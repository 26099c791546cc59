import json
import shutil

import pytest
import tiny
import torch
from served import served_logits
from tiny import QUICK, altered, by_code, foreign, read_config, read_tensors

import qconvert

L = "model.layers.1"
UP, DOWN = f"{L}.mlp.up_proj", f"{L}.mlp.down_proj"
SAMPLE = tiny.sample_ids()


def repair(checkpoint, output, target="sm120", **options):
    settings = {"no_verify": True, **QUICK} | options
    return qconvert.repair(checkpoint, target=target, output=output, **settings)


def logits(folder):
    return served_logits(folder, SAMPLE, torch.float32)


def assert_same_tensors(first, second):
    ours, theirs = read_tensors(first), read_tensors(second)
    assert ours.keys() == theirs.keys()
    assert [
        name for name in ours if not torch.equal(ours[name].float(), theirs[name].float())
    ] == []


def test_a_sound_checkpoint_is_copied_as_it_is_and_verified_against_its_original(
    checkpoint_of, model_of, tmp_path
):
    before = tiny.snapshot(checkpoint_of())
    report = repair(checkpoint_of(), tmp_path / "out", no_verify=False)
    assert (report.verdict, report.reference) == ("pass", str(model_of()))
    assert report.repair == {"from": str(checkpoint_of()), "changed": [], "not_mended": []}
    assert_same_tensors(checkpoint_of(), tmp_path / "out")
    assert read_config(tmp_path / "out") == read_config(checkpoint_of())
    assert tiny.snapshot(checkpoint_of()) == before


@pytest.mark.parametrize(
    ("family", "scheme", "width", "target", "padded"),
    [
        ("llama", "fp8-dynamic", 208, "gfx942", 224),
        ("llama", "int8", 208, "sm80", 224),
        ("llama", "nvfp4a16", 192, "sm120", 256),
        ("phi3", "fp8-dynamic", 208, "gfx942", 224),
        ("llama", "nvfp4", 224, "sm120", 256),
    ],
)
def test_padding_for_another_tp_changes_no_logit(
    model_of, tmp_path, family, scheme, width, target, padded
):
    source, options = model_of(family, intermediate_size=width), {"kv_cache": "none", **QUICK}
    qconvert.quantize(
        source, output=tmp_path / "one", scheme=scheme, target=target, no_verify=True, **options
    )
    report = repair(tmp_path / "one", tmp_path / "two", target, tp=2, kv_cache="none")
    codes = [x.code for x in tiny.but_for_loops(report)]
    assert (report.verdict, codes) == ("pass", ["adapters-misplaced"] * (family == "phi3"))
    assert read_config(tmp_path / "two")["intermediate_size"] == padded
    torch.testing.assert_close(
        logits(tmp_path / "two"), logits(tmp_path / "one"), atol=1e-5, rtol=0
    )


def test_a_fused_gate_and_up_is_not_padded_for_speed_alone(model_of, tmp_path):
    source, options = (
        model_of("phi3", intermediate_size=208),
        {"kv_cache": "none", "target": "sm80"},
    )
    one = tmp_path / "one"
    qconvert.quantize(source, output=one, method="nearest", no_verify=True, **options)
    assert list(by_code(repair(one, tmp_path / "two", tp=2, **options))) == ["shape-slow"]
    assert_same_tensors(one, tmp_path / "two")


def test_experts_and_their_mtp_layer_are_padded_in_fp8_blocks(family_of, tmp_path):
    source = family_of("deepseek_v3", text={"moe_intermediate_size": 128, "intermediate_size": 512})
    qconvert.quantize(
        source, output=tmp_path / "one", scheme="fp8-block", target="sm90", no_verify=True
    )
    report = repair(tmp_path / "one", tmp_path / "two", "sm90", tp=2)
    assert "moe_intermediate_size from 128 to 256" in report.repair["changed"][0]
    assert (
        len(read_tensors(tmp_path / "two")["model.layers.2.mlp.experts.11.up_proj.weight"]) == 256
    )
    torch.testing.assert_close(
        logits(tmp_path / "two"), logits(tmp_path / "one"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("ignore", [["lm_head", "re:.*layers.1.*"], "lm_head", ["re:("]])
def test_ignore_is_written_anew_from_the_files(checkpoint_of, tmp_path, ignore):
    def change(config):
        config["quantization_config"]["ignore"] = ignore

    bad = altered(checkpoint_of(kv_cache="none"), tmp_path / "bad", config=change)
    assert qconvert.verify(bad, static=True).verdict == "fail"
    assert repair(bad, tmp_path / "out", kv_cache="none").repair["changed"]
    assert read_config(tmp_path / "out") == read_config(checkpoint_of(kv_cache="none"))


@pytest.mark.parametrize("scheme", ["fp8-dynamic", "nvfp4"])
def test_a_half_quantized_fused_group_gets_one_scheme(checkpoint_of, model_of, tmp_path, scheme):
    name = f"{L}.self_attn.k_proj.weight"
    original = read_tensors(model_of())[name]

    def restore(tensors):
        tensors.pop(f"{name}_packed", None)
        tensors[name] = original

    bad = altered(checkpoint_of(scheme, method="nearest"), tmp_path / "bad", restore)
    assert repair(bad, tmp_path / "out", no_verify=False).verdict == "pass"
    assert read_tensors(tmp_path / "out").keys() == read_tensors(checkpoint_of(scheme)).keys()


@pytest.mark.parametrize("factor", [0.5, 0.3])
def test_unequal_global_scales_are_unified(checkpoint_of, tmp_path, factor):
    def change(tensors):
        tensors[f"{UP}.weight_global_scale"] *= factor
        scaled = tensors[f"{UP}.weight_scale"].float() * factor
        tensors[f"{UP}.weight_scale"] = scaled.to(torch.float8_e4m3fn)
        tensors[f"{UP}.input_global_scale"] *= factor

    bad = altered(checkpoint_of("nvfp4"), tmp_path / "bad", change)
    assert "fused-scale-mismatch" in by_code(qconvert.verify(bad, static=True))
    report = repair(bad, tmp_path / "out", no_verify=False)
    assert (report.verdict, tiny.but_for_loops(report)) == ("pass", [])
    if factor == 0.5:
        torch.testing.assert_close(logits(tmp_path / "out"), logits(checkpoint_of("nvfp4")))


def test_kv_and_input_scales_are_calibrated_from_the_checkpoint_alone(checkpoint_of, tmp_path):
    def change(tensors):
        tensors[f"{UP}.input_global_scale"].fill_(torch.inf)
        del tensors[f"{DOWN}.input_global_scale"]

    bad = foreign(altered(checkpoint_of("nvfp4", kv_cache="none"), tmp_path / "bad", change))
    report = repair(bad, tmp_path / "out", no_verify=False, kv_cache="fp8")
    assert (report.verdict, len(report.repair["changed"])) == ("incomplete", 2)
    assert "--reference" in report.skipped[0]
    ours, expected = read_tensors(tmp_path / "out"), read_tensors(checkpoint_of("nvfp4"))
    assert ours.keys() == expected.keys()
    for name in (x for x in ours if x.endswith(("input_global_scale", "k_scale", "v_scale"))):
        assert ours[name].item() == pytest.approx(expected[name].item(), rel=0.3)
    assert qconvert.verify(tmp_path / "out", no_reference=True, **QUICK).verdict == "pass"


def test_kv_scales_are_removed_for_a_target_without_an_fp8_cache(checkpoint_of, tmp_path):
    report = repair(checkpoint_of("int8"), tmp_path / "out", "sm75")
    assert (report.verdict, report.kv_cache_dtype) == ("pass", "float16")
    assert_same_tensors(tmp_path / "out", checkpoint_of("int8", kv_cache="none"))


def test_lost_files_and_mtp_layers_come_from_the_reference(family_of, tmp_path):
    source, ours = family_of("qwen3_5"), tmp_path / "ours"
    qconvert.quantize(source, output=ours, target="sm120", kv_cache="none", no_verify=True)

    def lose(tensors):
        for name in [name for name in tensors if name.startswith(("mtp.", "model.visual."))]:
            del tensors[name]

    bad = altered(ours, tmp_path / "bad", lose)
    (bad / "preprocessor_config.json").unlink()
    assert repair(bad, tmp_path / "alone", kv_cache="none").repair["not_mended"]
    report = repair(bad, tmp_path / "out", reference=source, kv_cache="none")
    assert (report.verdict, len(report.repair["changed"])) == ("pass", 3)
    assert_same_tensors(ours, tmp_path / "out")
    assert {x.name for x in ours.iterdir()} == {x.name for x in (tmp_path / "out").iterdir()}


def test_what_cannot_be_mended_is_listed_and_fails(checkpoint_of, tmp_path, command):
    name = f"{DOWN}.weight_scale"
    bad = altered(checkpoint_of(), tmp_path / "bad", lambda t: t[name].fill_(torch.nan))
    result = command("repair", bad, "--target", "sm120", "-o", tmp_path / "out")
    assert result.status == 1
    assert any(line.startswith("not fixed") and name in line for line in result.out.splitlines())
    assert json.loads((tmp_path / "out/qconvert.json").read_text())["verdict"] == "fail"


def test_bad_requests_are_refused_and_write_nothing(checkpoint_of, model_of, tmp_path):
    source = shutil.copytree(checkpoint_of(), tmp_path / "source")
    requests = [
        (source, source, {"overwrite": True}, "inside the source"),
        (model_of(), tmp_path / "out", {}, "no quantized layer"),
        (source, tmp_path / "out", {"restore_vision": True}, "needs the original"),
        (source, tmp_path / "out", {"reference": model_of(num_hidden_layers=1)}, "another model"),
    ]
    for checkpoint, output, options, reason in requests:
        with pytest.raises(qconvert.QconvertError, match=reason):
            repair(checkpoint, output, **options)
    assert list(tmp_path.iterdir()) == [source]


def test_an_original_that_is_gone_leaves_the_verdict_incomplete(model_of, tmp_path):
    source = shutil.copytree(model_of(), tmp_path / "source")
    qconvert.quantize(
        source, output=tmp_path / "one", target="sm90", kv_cache="none", no_verify=True
    )
    shutil.rmtree(source)
    report = repair(tmp_path / "one", tmp_path / "two", kv_cache="none", no_verify=False)
    assert (report.verdict, "--reference" in report.skipped[0]) == ("incomplete", True)
