"""Packed integers, static inputs and one scale for a tensor: named, written, resumed, repaired."""

import json

import pytest
import tiny
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from marks import swept
from test_repair import assert_same_tensors, logits, repair
from test_resume import interrupt
from tiny import altered, by_code, read_config, read_tensors
from transformers import AutoModelForCausalLM

import qconvert
from qconvert.checkpoint.output import write
from qconvert.formats.schemes import SCHEMES, WRITTEN, parse_scheme

L = "model.layers.1"
DOWN, UP, GATE = (f"{L}.mlp.{x}_proj" for x in ("down", "up", "gate"))
NEAREST = {"target": "sm90", "method": "nearest", "kv_cache": "none"}
VARIANTS = [x for x in WRITTEN if x not in SCHEMES or x.startswith(("w4a16", "w8a16"))]


def few(names, *quick):
    return swept(names, *(x for x in names if x not in quick))


def written(model, output, scheme, **options):
    settings = NEAREST | tiny.QUICK | options
    report = qconvert.quantize(model, output=output, scheme=scheme, no_verify=True, **settings)
    assert report.verdict == "pass"
    return output


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("W4A16", "w4a16-g128"),
        ("int4", "w4a16-g128"),
        ("W4A16_ASYM", "w4a16-g128-asym"),
        ("w4a16 asym g64", "w4a16-g64-asym"),
        ("W8A16", "w8a16-g128"),
        ("FP8_STATIC", "fp8-static"),
        ("w8a8-fp8", "fp8-dynamic"),
        ("W8A8-static", "int8-static"),
        ("nvfp4-w4a16", "nvfp4a16"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert parse_scheme(typed).name == name


def test_every_name_is_its_own_and_a_wrong_one_gets_its_family():
    assert all(parse_scheme(name) == scheme for name, scheme in WRITTEN.items())
    with pytest.raises(qconvert.QconvertError, match=r"w4a16-g32, .*w4a16-channel"):
        parse_scheme("w4a16-g48")


@pytest.mark.parametrize("scheme", few(VARIANTS, "w4a16-g32-asym", "fp8-tensor-static"))
def test_transformers_computes_what_verify_does(checkpoint_of, model_of, scheme):
    folder, ids = checkpoint_of(scheme, **NEAREST), torch.tensor([tiny.sample_ids()])
    theirs, original = (
        AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32)(ids).logits[0].detach()
        for x in (folder, model_of())
    )
    ours = logits(folder)
    assert 0 < (theirs - original).norm() < 0.35 * original.norm()
    # Rounded inputs amplify the order of a sum, so then only the losses can agree.
    if WRITTEN[scheme].inputs:
        assert (ours - original).norm() == pytest.approx((theirs - original).norm(), rel=0.25)
    else:
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", ["w4a16-g32-asym", "w8a16-channel"])
def test_each_weight_is_within_half_a_step(checkpoint_of, model_of, scheme):
    stored, how = read_tensors(checkpoint_of(scheme, **NEAREST)), WRITTEN[scheme].weights
    weight, scale = read_tensors(model_of())[f"{DOWN}.weight"], stored[f"{DOWN}.weight_scale"]
    assert stored[f"{DOWN}.weight_shape"].tolist() == list(weight.shape)
    codes = unpack_from_int32(stored[f"{DOWN}.weight_packed"], how.bits, weight.shape).float()
    codes = codes.unflatten(1, (scale.shape[1], -1))
    if not how.symmetric:
        zeros = stored[f"{DOWN}.weight_zero_point"]
        codes -= unpack_from_int32(zeros, how.bits, scale.shape, packed_dim=0)[..., None]
    assert torch.equal(scale.half().bfloat16(), scale)  # a server holds it in either type
    assert (codes - weight.float().view_as(codes) / scale[..., None]).abs().max() <= 0.5001


def test_a_fused_matrix_shares_its_scales_and_experts_their_inputs(family_of, tmp_path):
    stored = read_tensors(written(family_of("qwen3_moe"), tmp_path / "out", "fp8-tensor-static"))

    def distinct(*parts):
        return len({x.item() for k, x in stored.items() if all(part in k for part in (L, *parts))})

    for suffix in ("weight_scale", "input_scale"):
        assert distinct("self_attn", f"_proj.{suffix}") == 2  # o_proj has its own
    assert distinct("experts.0", "_proj.weight_scale") == 2
    assert distinct("experts", "down_proj.input_scale") == 1
    assert distinct("experts", "_proj.input_scale") == 2


@pytest.mark.parametrize("scheme", few(["w4a16-g32-asym", "int8-static-asym"], "w4a16-g32-asym"))
def test_a_resumed_run_writes_the_same(model_of, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(write, "SHARD_BYTES", 1)
    interrupt(model_of(), tmp_path / "out", at=7, scheme=scheme, **NEAREST)
    assert list(tmp_path.glob("out.partial/*/checkpoint/model-*.safetensors"))
    assert_same_tensors(*(written(model_of(), tmp_path / x, scheme) for x in ("out", "whole")))


@pytest.mark.parametrize("scheme", few(VARIANTS, "w4a16-g32-asym", "fp8-tensor-static"))
def test_repair_copies_a_sound_one_as_it_is(checkpoint_of, tmp_path, scheme):
    folder = checkpoint_of(scheme, **NEAREST)
    report = repair(folder, tmp_path / "out", "sm90")
    assert (report.verdict, report.repair["changed"]) == ("pass", [])
    assert_same_tensors(folder, tmp_path / "out")
    assert read_config(folder) == read_config(tmp_path / "out")


@pytest.mark.parametrize("wrong", [{"group_size": 64}, {"symmetric": True}, {"num_bits": 8}])
def test_repair_takes_the_scheme_from_the_packed_tensors(checkpoint_of, tmp_path, wrong):
    def misstate(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"] |= wrong

    sound = checkpoint_of("w4a16-g32-asym", **NEAREST)
    bad = altered(sound, tmp_path / "bad", config=misstate)
    assert qconvert.verify(bad, static=True).verdict == "fail"
    assert repair(bad, tmp_path / "out", "sm90").verdict == "pass"
    assert_same_tensors(sound, tmp_path / "out")
    assert read_config(sound) == read_config(tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "width", "target"),
    swept(
        [
            ("w4a16-g32-asym", 160, "sm90"),
            ("w4a16-channel-asym", 168, "sm90"),
            ("fp8-tensor-static", 176, "mi300x"),
        ],
        "fp8-tensor-static",
    ),
)
def test_repair_pads_without_changing_the_function(model_of, tmp_path, scheme, width, target):
    narrow = written(model_of(intermediate_size=width), tmp_path / "narrow", scheme, target=target)
    assert repair(narrow, tmp_path / "out", target, tp=2).verdict == "pass"
    widths = [read_config(x)["intermediate_size"] for x in (narrow, tmp_path / "out")]
    assert widths[0] < widths[1]
    torch.testing.assert_close(logits(tmp_path / "out"), logits(narrow), atol=1e-4, rtol=0)


def test_repair_rounds_the_odd_part_of_a_fused_matrix(checkpoint_of, model_of, tmp_path):
    def restore(tensors):
        for name in [x for x in tensors if x.startswith(f"{UP}.weight")]:
            del tensors[name]
        tensors[f"{UP}.weight"] = read_tensors(model_of())[f"{UP}.weight"]

    sound = checkpoint_of("w4a16-g32-asym", **NEAREST)
    bad = altered(sound, tmp_path / "bad", restore)
    assert repair(bad, tmp_path / "out", "sm90").verdict == "pass"
    assert_same_tensors(sound, tmp_path / "out")


@pytest.mark.parametrize(
    "scheme", few(["fp8-tensor-static", "int8-static-asym"], "fp8-tensor-static")
)
def test_repair_calibrates_static_scales(checkpoint_of, tmp_path, scheme):
    def spoil(tensors):
        del tensors[f"{DOWN}.input_scale"]
        tensors[f"{UP}.input_scale"] *= 4

    sound = checkpoint_of(scheme, **NEAREST)
    report = repair(altered(sound, tmp_path / "bad", spoil), tmp_path / "out", "sm90")
    assert report.verdict == "pass" and "fused-scale-mismatch" not in by_code(report)
    before, after = read_tensors(sound), read_tensors(tmp_path / "out")
    for name in (f"{module}.input_scale" for module in (DOWN, UP, GATE)):
        assert after[name].item() == pytest.approx(before[name].item(), rel=0.2)
    assert (
        json.loads((tmp_path / "out" / "qconvert.json").read_text())["options"]["scheme"] == scheme
    )
