"""Every expert gets sound scales, and every expert is verified."""

import json
from dataclasses import replace

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from tiny import QUICK, altered, by_code, read_config, read_tensors
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.servers.vllm.loader import read_layout, split_experts
from qconvert.servers.vllm.modules import needs_no_entry

MLP = "model.layers.1.mlp"
IDLE = f"{MLP}.experts.10"


@pytest.fixture(scope="module")
def idle(family_of, tmp_path_factory):
    """DeepSeek-V3 with an expert that no token is ever routed to, and its NVFP4 checkpoint."""
    folder = tmp_path_factory.mktemp("idle")
    bias = f"{MLP}.gate.e_score_correction_bias"
    source = altered(family_of("deepseek_v3"), folder / "model", lambda t: t[bias][10].fill_(-9))
    options = {"scheme": "nvfp4", "target": "sm120", **QUICK}
    return qconvert.quantize(source, output=folder / "out", **options), folder / "out"


@pytest.mark.sweep
def test_an_expert_without_tokens_takes_its_scales_from_all(idle):
    report, folder = idle
    note = by_code(report)["expert-rarely-routed"]
    assert (report.verdict, IDLE in (note.where, *note.also)) == ("pass", True)
    tensors = read_tensors(folder)
    shared = tensors[f"{MLP}.shared_experts.gate_proj.input_global_scale"]  # it sees every token
    assert tensors[f"{IDLE}.gate_proj.input_global_scale"] == shared
    others = [tensors[f"{MLP}.experts.{e}.down_proj.input_global_scale"] for e in range(10)]
    assert min(others) / 2 < tensors[f"{IDLE}.down_proj.input_global_scale"] < max(others) * 2
    assert read_config(folder)["quantization_config"]["kv_cache_scheme"] is None  # MLA


@pytest.mark.parametrize(
    ("suffix", "change", "code"),
    [
        ("down_proj.weight_packed", torch.Tensor.zero_, "layer-damaged"),
        ("down_proj.weight_global_scale", lambda x: x.mul_(2), "layer-damaged"),
        ("down_proj.input_global_scale", lambda x: x.mul_(256), "layer-damaged"),
        ("up_proj.weight_global_scale", lambda x: x.mul_(2), "fused-scale-mismatch"),
        ("down_proj.input_global_scale", lambda x: x.fill_(torch.inf), "scale-not-finite"),
    ],
)
def test_a_fault_in_an_expert_that_no_probe_reaches_is_named(idle, tmp_path, suffix, change, code):
    bad = altered(idle[1], tmp_path / "bad", lambda tensors: change(tensors[f"{IDLE}.{suffix}"]))
    finding = by_code(qconvert.verify(bad, **QUICK))[code]
    assert (finding.where.startswith(IDLE), finding.count) == (True, 1)


def test_a_lost_expert_is_named(idle, tmp_path):
    def lose(tensors):
        for name in [name for name in tensors if name.startswith(IDLE)]:
            del tensors[name]

    report = qconvert.verify(altered(idle[1], tmp_path / "bad", lose), static=True)
    assert by_code(report)["tensor-missing"].where == f"{IDLE}.gate_proj.weight"
    assert by_code(report)["tensor-missing"].count == 3


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("width", [64, 128])  # which makes one of the two tensors square
def test_stacked_experts_are_split_the_right_way_round(family_of, family, width):
    folder = family_of(family, text={"moe_intermediate_size": width})
    view, experts = (
        split_experts(open_checkpoint(folder)),
        "model.language_model.layers.0.mlp.experts",
    )
    stored = read_tensors(folder)
    gate_up, down = (stored[f"{experts}.{name}_proj"][10] for name in ("gate_up", "down"))
    gate_up, down = (gate_up.T, down.T) if family == "qwen3_vl_moe" else (gate_up, down)
    for name, expected in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
        assert torch.equal(read_tensor(view, f"{experts}.10.{name}_proj.weight"), expected)


def test_stacked_experts_that_a_converter_skipped_fail(family_of, tmp_path):
    source = family_of("qwen3_vl_moe")
    qconvert.quantize(
        source, output=tmp_path / "out", target="sm90", kv_cache="none", no_verify=True
    )

    def skip(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors.update({k: v for k, v in read_tensors(source).items() if ".experts." in k})

    report = qconvert.verify(altered(tmp_path / "out", tmp_path / "bad", skip), static=True)
    assert ".experts.0." in by_code(report)["declared-but-unquantized"].where


def test_ignoring_one_expert_ignores_those_of_its_layer(family_of, tmp_path):
    options = {"kv_cache": "none", "no_verify": True, "ignore": "*.1.*.experts.3.w2"}
    report = qconvert.quantize(
        family_of("mixtral"), output=tmp_path / "out", target="sm90", **options
    )
    types = {
        k: v.dtype for k, v in read_tensors(tmp_path / "out").items() if k.endswith("w1.weight")
    }
    assert report.verdict == "pass"
    assert {(name.split(".")[2], dtype) for name, dtype in types.items()} == {
        ("0", torch.float8_e4m3fn),
        ("1", torch.bfloat16),
    }


@pytest.mark.parametrize(
    ("family", "router", "code"),
    [
        ("qwen3_moe", "model.layers.0.mlp.gate", "layer-sensitive"),
        ("mixtral", "model.layers.0.block_sparse_moe.gate", "layer-not-quantizable"),
    ],
)
def test_a_quantized_router_warns_or_fails_as_vllm_treats_it(
    family_of, tmp_path, family, router, code
):
    out = tmp_path / "out"
    qconvert.quantize(family_of(family), output=out, target="sm90", kv_cache="none", no_verify=True)

    def quantize_router(tensors):
        tensors[f"{router}.weight"] = (tensors[f"{router}.weight"] * 256).to(torch.float8_e4m3fn)
        tensors[f"{router}.weight_scale"] = torch.full((12, 1), 1 / 256)

    def declare(config):
        config["quantization_config"]["ignore"] = ["lm_head", router.replace(".0.", ".1.")]

    report = qconvert.verify(altered(out, tmp_path / "theirs", quantize_router, declare), **QUICK)
    assert [(x.code, x.where) for x in report.findings] == [(code, router)]
    assert report.verdict == ("pass" if family == "qwen3_moe" else "fail")


@pytest.mark.parametrize(
    ("family", "scheme", "ignore", "loads"),
    [
        ("qwen3_moe", "nvfp4a16", [], False),
        ("qwen3_moe", "nvfp4a16", ["*.experts.*"], False),
        ("qwen3_vl_moe", "fp8-dynamic", [], False),
        ("qwen3_moe", "fp8-dynamic", ["*.1.mlp.experts.*"], True),
    ],
)
def test_transformers_loads_experts_rightly_or_not_at_all(
    family_of, tmp_path, family, scheme, ignore, loads
):
    def error():
        ours, theirs = (loader.from_pretrained(x).state_dict() for x in (out, source))
        pairs = [(ours[k].float(), v.float()) for k, v in theirs.items() if ".experts." in k]
        return max((x - y).norm() / y.norm() for x, y in pairs)

    source, out = family_of(family), tmp_path / "out"
    loader = AutoModelForImageTextToText if "vl" in family else AutoModelForCausalLM
    options = {"kv_cache": "none", "method": "nearest", "no_verify": True, "ignore": ignore}
    report = qconvert.quantize(source, output=out, target="sm90", scheme=scheme, **options)
    assert (report.verdict, "vllm-only" in by_code(report)) == ("pass", not loads)
    if not loads:
        with pytest.raises(ValueError, match="only vLLM loads these experts"):
            error()
        config = read_config(out)
        assert QuantizationConfig.model_validate(config["quantization_config"]).config_groups
        del config["quantization_config"]["quantization_config"]
        (out / "config.json").write_text(json.dumps(config))
    assert error() < 0.05 if loads else not error() < 1  # so the refusal is needed


def test_the_weights_of_a_sparse_attentions_indexer_need_no_entry_in_ignore(family_of):
    stored, indexer = open_checkpoint(family_of("deepseek_v3")), "model.layers.0.self_attn.indexer"
    layout = replace(read_layout(stored), architectures=("DeepseekV32ForCausalLM",))
    modules = f"{indexer}.weights_proj", f"{indexer}.wq_b"
    assert [needs_no_entry(layout, module) for module in modules] == [True, False]
