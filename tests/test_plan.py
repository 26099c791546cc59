"""`plan`, on the headers of full-size models: the files are sparse, and hold no data."""

import json
import subprocess
import sys

import pytest
from tiny import by_code

import qconvert
from scripts.bench_plan import DEEPSEEK_V3, QWEN_72B, write_headers


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_headers(tmp_path_factory.mktemp("qwen") / "model", QWEN_72B)


def test_a_72b_model_on_one_rtx_pro_6000(qwen, command):
    result = command("plan", qwen, "--target", "RTX PRO 6000", "--json")
    report = json.loads(result.out)
    plan = report["plan"]
    assert (result.status, plan["fits"], plan["gpu_memory"]) == (0, True, 95 << 30)
    assert plan["output_bytes"] == pytest.approx(75.2e9, rel=0.01)  # as published fp8 copies are
    assert plan["tp_sizes"] == [1, 2, 4, 8, 16, 32, 64]
    room = 0.9 * plan["gpu_memory"] - 2**30 - plan["bytes_per_gpu"]
    assert plan["cache_tokens"] == room // (80 * 2 * 8 * 128)
    assert [(x["name"], x["scheme"], x["kernel"], x["modules"]) for x in plan["groups"]] == [
        ("attention", "fp8-dynamic", "CUTLASS", 320),
        ("MLP", "fp8-dynamic", "CUTLASS", 240),
        ("embeddings and head", "16-bit", None, 2),
    ]
    assert plan["needs"]["disk"] == plan["output_bytes"]


def test_what_does_not_fit_names_what_does_and_stops_quantize(qwen, tmp_path):
    report = qconvert.quantize(qwen, target="sm120", gpu_memory="32GB", output=tmp_path / "out")
    fix = by_code(report)["memory-insufficient"].fix
    assert (report.verdict, list(tmp_path.iterdir())) == ("fail", [])
    assert "--scheme fp8-dynamic --tp 4 or --scheme nvfp4 --tp 2" in fix
    for scheme, tp in (("fp8-dynamic", 4), ("nvfp4", 2)):
        assert qconvert.plan(qwen, target="rtx 5090", scheme=scheme, tp=tp).verdict == "pass"
    assert qconvert.plan(qwen, target="sm120").plan["fits"] is None


@pytest.mark.parametrize("card", ["l40s", "NVIDIA A40", "L20 48GB"])
def test_a_card_holds_less_than_its_nominal_memory(qwen, card):
    settings = {"target": card, "scheme": "nvfp4a16", "kv_cache": "none"}
    assert qconvert.plan(qwen, gpu_memory="48GB", **settings).verdict == "pass"
    assert "memory-insufficient" in by_code(qconvert.plan(qwen, **settings))


def test_padding_says_whether_it_is_needed_or_only_faster(qwen, command):
    needed = command("plan", qwen, "--target", "h100", "--scheme", "fp8-block", "--tp", "4").out
    faster = command("plan", qwen, "--target", "sm120", "--scheme", "nvfp4", "--tp", "8").out
    assert "intermediate_size 29568 to 29696, required" in needed
    assert "intermediate_size 29568 to 29696, for speed" in faster
    assert "tp sizes  2, 4, 8\n" in needed  # 70.3 GiB of weights leave one H100 no cache


def test_deepseek_v3_keeps_its_mtp_layer_and_a_16_bit_cache(tmp_path):
    sizes = DEEPSEEK_V3 | {"num_hidden_layers": 4}
    plan = qconvert.plan(
        write_headers(tmp_path / "model", sizes), target="b200", scheme="nvfp4"
    ).plan
    schemes = {group["name"]: group["scheme"] for group in plan["groups"]}
    assert plan["kv_cache"] == "none"
    assert [name for name in schemes if schemes[name] == "nvfp4"] == [
        *("attention", "MLP", "shared experts", "experts")
    ]
    assert (schemes["routers and gates"], schemes["MTP layers"]) == ("16-bit", "16-bit")
    with pytest.raises(qconvert.QconvertError, match="MLA"):
        qconvert.plan(tmp_path / "model", target="b200", kv_cache="fp8")


def test_a_tower_whose_heads_do_not_divide_needs_a_flag_or_another_tp(family_of):
    qwen = family_of("qwen3_vl", vision={"num_heads": 2})
    assert (
        "--mm-encoder-tp-mode"
        in by_code(qconvert.plan(qwen, target="sm90", tp=4))["tower-unsplit"].fix
    )
    llava = qconvert.plan(
        family_of("llava", vision={"num_attention_heads": 2}), target="sm90", tp=4
    )
    assert (llava.verdict, by_code(llava)["tp-indivisible"].fix) == ("fail", "use --tp 1 or 2")


def test_quantize_vision_needs_a_tower(qwen):
    with pytest.raises(qconvert.QconvertError, match="no vision tower"):
        qconvert.plan(qwen, target="sm90", quantize_vision=True)


def test_plan_imports_no_torch_once_the_layout_is_cached(qwen):
    qconvert.plan(qwen, target="a100")
    line = [sys.executable, "-X", "importtime", "-m", "qconvert", "plan", qwen, "--target", "h200"]
    ended = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "transformers", "PIL"}
