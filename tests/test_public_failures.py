"""Five reported failures, on one block of each real family at its real widths.

For each, `quantize` does not produce it, and `verify` explains it in someone else's checkpoint.
"""

import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from tiny import altered, by_code, foreign, read_config, read_tensors

import qconvert

TROUBLESHOOTING = (Path(__file__).parent.parent / "docs/troubleshooting.md").read_text()
FEW = {"samples": 1, "seq_len": 32}
ONE_LAYER = {"num_hidden_layers": 1}
QWEN_2_5_TOWER = {"depth": 1, "hidden_size": 1280, "num_heads": 16, "intermediate_size": 3420}
QWEN_3_TOWER = {"depth": 1, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}
SIGLIP = {**ONE_LAYER, "hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304}


def quantize(source, output, target, **options):
    settings = {"no_verify": True, "kv_cache": "none", **FEW} | options
    return qconvert.quantize(source, output=output, target=target, method="nearest", **settings)


def errors(report):
    return {finding.code: finding for finding in report.findings if finding.severity == "error"}


def test_qwen_2_5_vl_72b_on_sm120_under_vllm_0_9_1(family_of, tmp_path):
    source = family_of("qwen2_5_vl", text={**ONE_LAYER, "intermediate_size": 29568})
    old = {"server": "vllm==0.9.1"}
    for scheme, symptom in (
        ("fp8-dynamic", "Expected a.dtype() == torch::kInt8"),
        ("int8", "!!!!"),
    ):
        refused = quantize(source, tmp_path / scheme, "sm120", scheme=scheme, **old)
        assert (refused.verdict, (tmp_path / scheme).exists()) == ("fail", False)
        assert quantize(source, tmp_path / scheme, "sm90", scheme=scheme).verdict == "pass"
        report = qconvert.verify(foreign(tmp_path / scheme), target="sm120", static=True, **old)
        fault = errors(report)["server-fault"]
        assert (fault.subject, symptom in fault.message) == ("server", True)
        assert ("0.9.2" if scheme == "fp8-dynamic" else "fp8") in fault.fix
        assert symptom in TROUBLESHOOTING
    today = qconvert.verify(tmp_path / "int8", target="sm120", static=True)
    assert "--linear-backend triton" in today.serve_command
    assert qconvert.verify(tmp_path / "fp8-dynamic", target="sm120", static=True).findings == []


def test_qwen_3_vl_32b_in_nvfp4_on_sm120(family_of, tmp_path):
    vision = QWEN_3_TOWER | {"deepstack_visual_indexes": []}
    source = family_of("qwen3_vl", text=ONE_LAYER, vision=vision)
    fc2 = "model.visual.blocks.0.mlp.linear_fc2"
    default = qconvert.plan(source, target="sm120", scheme="nvfp4").plan
    assert {x["scheme"] for x in default["groups"] if "tower" in x["name"]} == {"16-bit"}
    assert default["padding"] == []

    (tmp_path / "text.txt").write_text("Text alone never reaches a tower.")
    options = {"scheme": "nvfp4", "quantize_vision": True, "calibration": tmp_path / "text.txt"}
    report = quantize(source, tmp_path / "ours", "sm120", **options)
    assert (report.verdict, list(by_code(report))) == ("pass", ["calibration-images-added"])
    assert read_config(tmp_path / "ours")["vision_config"]["intermediate_size"] == 4320
    assert 1 < 2688 / read_tensors(tmp_path / "ours")[f"{fc2}.input_global_scale"] < 100

    def uncalibrate(tensors):  # the reported alpha is 1 / (input's global scale x weight's)
        tensors[f"{fc2}.input_global_scale"] = 1 / (9e-23 * tensors[f"{fc2}.weight_global_scale"])

    theirs = foreign(altered(tmp_path / "ours", tmp_path / "theirs", uncalibrate))
    found = errors(qconvert.verify(theirs, target="sm120", static=True, server="vllm==0.11.2"))
    assert found["scale-implausible"].where == f"{fc2}.input_global_scale"
    for code, symptom in (("server-fault", "Error Internal"), ("server-fault-tower", "expected 3")):
        assert symptom in found[code].message and symptom in TROUBLESHOOTING
    mended = qconvert.repair(
        theirs,
        target="sm120",
        output=tmp_path / "mended",
        reference=source,
        kv_cache="none",
        no_verify=True,
    )
    assert mended.verdict == "pass"
    assert torch.equal(*(read_tensors(x)[f"{fc2}.weight"] for x in (source, tmp_path / "mended")))


def test_gemma_3_12b_in_torchao_format_on_sm100(family_of, tmp_path):
    source = family_of("gemma3", vision=SIGLIP)
    theirs = shutil.copytree(source, tmp_path / "theirs", ignore=shutil.ignore_patterns("model.*"))
    (theirs / "pytorch_model.bin").write_bytes(b"never unpickled, so never found to be no pickle")
    kind = {"_type": "Float8DynamicActivationFloat8WeightConfig", "_version": 2, "_data": {}}
    declared = {"quant_method": "torchao", "quant_type": {"default": kind}}
    (theirs / "config.json").write_text(
        json.dumps(read_config(source) | {"quantization_config": declared})
    )
    report = qconvert.verify(theirs, target="sm100")
    risk = by_code(report)["torchao-risk"]
    assert (report.verdict, "1.4.1" in risk.fix) == ("incomplete", True)
    assert "cutlass cannot initialize" in risk.message and "cutlass cannot init" in TROUBLESHOOTING

    assert quantize(source, tmp_path / "ours", "sm100", quantize_vision=True).verdict == "pass"
    assert read_config(tmp_path / "ours")["vision_config"]["intermediate_size"] == 4352
    unpadded = foreign(cut_tower(tmp_path / "ours", tmp_path / "cut", 4304))
    assert "64" in errors(qconvert.verify(unpadded, static=True))["shape-unsupported"].message


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen_vl_with_an_e5m2_cache_on_sm89(family_of, tmp_path, family):
    # Only FlashInfer has an e5m2 cache there, and it takes no smaller heads.
    rope = {"type": "mrope", "mrope_section": [8, 12, 12]}
    source = family_of(family, text={"num_attention_heads": 2, "rope_scaling": rope})
    served = {"kv_cache_dtype": "fp8_e5m2", "dtype": "float16"}
    report = qconvert.verify(source, reference=source, target="sm89", **served, **FEW)
    assert by_code(report)["kv-e5m2-risk"].severity == "warning"
    assert report.metrics["image_kl_mean"] > 1e-4  # the images went through that cache
    assert "fp8_e5m2" in TROUBLESHOOTING

    def brighten(tensors):  # an image's tokens give the first layer larger keys than any text's
        weight = tensors["model.layers.0.self_attn.k_proj.weight"]
        weight[:, 0] = 8
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["visual.merger.mlp.2.bias"][0] = 100

    bright = altered(source, tmp_path / "bright", brighten)
    quantize(bright, tmp_path / "ours", "sm89", kv_cache="auto")
    covered = 448 * read_tensors(tmp_path / "ours")["model.layers.0.self_attn.k_scale"]
    assert covered > 8 * 128**0.5  # which text, whose channel 0 is zero, comes nowhere near


def cut_tower(folder, copy, width):
    """The checkpoint that a tool which does not pad would have written."""

    def cut(tensors):
        for name, tensor in tensors.items():
            if "vis" in name and ".mlp." in name and "merger" not in name:
                is_output = "down_proj" in name or "fc2" in name
                kept = tensor[..., :width] if name.endswith("weight") else tensor
                tensors[name] = (kept if is_output else tensor[:width]).contiguous()

    return altered(folder, copy, cut, lambda c: c["vision_config"].update(intermediate_size=width))


def test_qwen_2_5_vl_7b_on_rocm_at_tp_2(family_of, tmp_path):
    source = family_of("qwen2_5_vl", text=ONE_LAYER, vision=QWEN_2_5_TOWER)
    assert (
        quantize(source, tmp_path / "ours", "gfx942", tp=2, quantize_vision=True).verdict == "pass"
    )
    assert read_config(tmp_path / "ours")["vision_config"]["intermediate_size"] == 3424

    theirs = foreign(cut_tower(tmp_path / "ours", tmp_path / "theirs", 3420))
    fault = errors(qconvert.verify(theirs, target="gfx942", tp=2, static=True))["shape-unsupported"]
    assert "visual.blocks.0.mlp.down_proj" in fault.also and "3424" in fault.fix
    assert "1280x1710" in TROUBLESHOOTING
    assert qconvert.verify(theirs, target="sm90", tp=2, static=True).verdict == "pass"

    options = {"tp": 2, "kv_cache": "none", "no_verify": True}
    mended = qconvert.repair(theirs, target="gfx942", output=tmp_path / "mended", **options)
    assert mended.verdict == "pass" and "3420 to 3424" in mended.repair["changed"][0]
    ours, again = read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "mended")
    assert ours.keys() == again.keys()
    assert all(torch.equal(ours[name].float(), again[name].float()) for name in ours)


def cure(finding, output):
    """The command that the finding's fix names."""
    _, *words = shlex.split(finding.fix.split("`")[1])
    return *words, "-o", output, "--no-verify", "--samples", 1, "--seq-len", 32


@pytest.mark.parametrize("server", ["vllm==0.9.1", "vllm"])
def test_qwen_2_5_vl_7b_in_16_bits_with_the_flag_on_rocm(command, family_of, tmp_path, server):
    source = family_of("qwen2_5_vl", text=ONE_LAYER, vision=QWEN_2_5_TOWER)
    served = {"target": "mi300x", "tp": 2, "server": server}
    verify = partial(qconvert.verify, quantization="fp8", static=True)
    for report in (qconvert.plan(source, quantization="fp8", **served), verify(source, **served)):
        fault = errors(report)["shape-unsupported"]
        assert "mat2 shape (1280x1710)" in fault.message
        assert "visual.blocks.0.mlp.down_proj" in fault.also
    assert "shape-unsupported" not in errors(verify(source, **served | {"target": "h100"}))
    assert "shape-unsupported" not in errors(qconvert.verify(source, static=True, **served))

    assert command(*cure(fault, tmp_path / "cured")).status == 0
    cured = verify(tmp_path / "cured")
    assert (cured.verdict, "--quantization fp8" in cured.serve_command) == ("pass", True)
    config = read_config(tmp_path / "cured")
    assert config["vision_config"]["intermediate_size"] == 3424
    assert "quantization_config" not in config
    bare = qconvert.plan(source, scheme="none", **served).plan
    assert (bare["kv_cache"], bare["padding"][0]["padded_width"]) == ("none", 3424)


def test_qwen_vl_in_16_bits_with_an_e5m2_cache_under_vllm_0_19_0(command, family_of, tmp_path):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}  # of 128, which FlashInfer takes
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    source = family_of("qwen2_5_vl", text=ONE_LAYER | heads | rope)
    served = {"target": "sm89", "server": "vllm==0.19.0"}
    report = qconvert.verify(source, kv_cache_dtype="fp8_e5m2", static=True, **served)
    assert "fp8_e5m2" not in (report.serve_command or "")

    assert command(*cure(by_code(report)["kv-e5m2-risk"], tmp_path / "cured")).status == 0
    cured = qconvert.verify(tmp_path / "cured", **FEW)
    assert (cured.verdict, cured.kv_cache_dtype, cured.schemes) == ("pass", "fp8_e4m3", [])
    # That release's FlashInfer would read the scales of compressed-tensors as 1.0.
    assert read_config(tmp_path / "cured")["quantization_config"]["quant_method"] == "modelopt"
    ours, theirs = read_tensors(tmp_path / "cured"), read_tensors(source)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert ours["model.layers.0.self_attn.k_scale"] != 1
    assert (
        qconvert.verify(tmp_path / "cured", kv_cache_dtype="fp8_e5m2", static=True).verdict
        == "fail"
    )
