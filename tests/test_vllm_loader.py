"""What qconvert writes for vLLM's loaders, and what `verify` makes of anything else.

The names expected here are those that vLLM 0.36's own classes were seen to take.
scripts/server_rules/parts/architectures/check.py asks those classes themselves, for every type.
"""

import re
from functools import cache

import pytest
import torch
from tiny import altered, by_code, read_config, read_tensors

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor
from qconvert.checks.contents import read_contents
from qconvert.commands.plan import decide
from qconvert.options import PlanOptions
from qconvert.planning.source_model import read_original
from qconvert.servers.vllm.architectures.names import Rule, renamed, renamed_entry
from qconvert.servers.vllm.architectures.table import architecture_named
from qconvert.servers.vllm.moe_kernels import EXPERT_KERNELS
from scripts.sweep.build import cached

H100 = {"target": "h100", "scheme": "fp8-dynamic"}
DATA_FREE = H100 | {"kv_cache": "none", "method": "nearest", "no_verify": True}


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    models = tmp_path_factory.mktemp("types")
    return cache(lambda name: cached(name, models).folder)


@pytest.fixture(scope="module")
def output_of(source_of, tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("outputs") / name
        qconvert.quantize(source_of(name), output=folder, **DATA_FREE)
        return folder

    return make


def planned(folder, **options):
    return decide(PlanOptions(model=str(folder), **H100 | options))


def is_ignored(plan, name):
    entries = plan.config["quantization_config"]["ignore"]
    return any(re.match(x[3:], name) if x[:3] == "re:" else x == name for x in entries)


def named(architecture):
    return lambda config: config.update(architectures=[architecture])


def static(folder, **options):
    return qconvert.verify(folder, static=True, target="h100", **options)


@pytest.mark.parametrize(
    ("rule", "entry", "expected"),
    [
        (("prefix", "model.visual.", "visual."), "model.visual.fc", "visual.fc"),
        (("prefix", "model.visual.", "visual."), r"re:^model\.visual\..*", r"re:^visual\..*"),
        (("prefix", "model.visual.", "visual."), "re:.*model.visual.*", "re:.*model.visual.*"),
        (("prefix", "", "model."), r"re:layers\.0", r"re:model\.layers\.0"),
        (("prefix", "", "model."), "Linear", "Linear"),
        (("substr", ".self_attn.", ".attn."), r"re:.*\.self_attn\.q$", r"re:.*\.attn\.q$"),
        (("suffix", ".router", ".gate"), r"re:.*\.router$", r"re:.*\.gate$"),
        (("regex", r"^(h\.)", r"model.\1"), "h.0.mlp", "model.h.0.mlp"),
        (("regex", r"^(h\.)", r"model.\1"), "re:h.0.mlp", "re:h.0.mlp"),
    ],
)
def test_entries_are_renamed_as_vllm_renames_them(rule, entry, expected):
    assert renamed_entry(entry, [[Rule(*rule)]]) == expected


def test_a_mapper_may_drop_a_tensor():
    assert renamed("mtp.fc.weight", [Rule("prefix", "mtp.", None)]) is None


@pytest.mark.parametrize(
    ("name", "is_listed", "runner"),
    [
        ("Qwen3ForCausalLM", True, "generate"),
        ("Qwen3ForSequenceClassification", True, "pooling"),
        ("BertModel", True, "pooling"),
        ("Eagle3LlamaForCausalLM", True, "draft"),
        ("NewForCausalLM", False, "generate"),
    ],
)
def test_architectures_are_found_as_the_registry_finds_them(name, is_listed, runner):
    found = architecture_named((name,))
    assert (found.is_listed, found.runner) == (is_listed, runner)


@pytest.mark.parametrize(
    ("name", "server", "code", "verdict"),
    [
        ("NewForCausalLM", None, "architecture-unlisted", "incomplete"),
        ("DbrxForCausalLM", None, "architecture-unlisted", "incomplete"),
        ("DbrxForCausalLM", "0.34", None, "pass"),
    ],
)
def test_an_unlisted_architecture_gets_no_pass(model_of, tmp_path, name, server, code, verdict):
    source = altered(model_of(), tmp_path / "source", config=named(name))
    report = qconvert.plan(source, server=server, **H100)
    assert report.verdict == verdict
    assert [x for x in by_code(report) if x.startswith("architecture")] == [code] * bool(code)


def test_verify_says_so_too(checkpoint_of, tmp_path):
    report = static(altered(checkpoint_of(), tmp_path / "new", config=named("NewForCausalLM")))
    assert "architecture-unlisted" in by_code(report)
    assert report.verdict == "incomplete"


def test_a_renamed_tower_is_ignored_under_its_name_in_vllm(source_of, output_of, tmp_path):
    source = source_of("lighton_ocr")
    assert "architecture-fallback" in by_code(qconvert.plan(source, **H100))
    published = named("LightOnOCRForConditionalGeneration")
    plan = planned(altered(source, tmp_path / "source", config=published))
    for root in ("vision_tower", "model.vision_encoder"):
        assert is_ignored(plan, f"{root}.transformer.layers.1.attention.qkv_proj")
    assert not is_ignored(plan, "language_model.model.layers.0.self_attn.qkv_proj")

    def as_on_disk(config):
        published(config)
        config["quantization_config"]["ignore"] = [
            "re:.*vision_.*(encoder|projection).*",
            "lm_head",
        ]

    wrong = altered(output_of("lighton_ocr"), tmp_path / "wrong", config=as_on_disk)
    assert "declared-but-unquantized" in by_code(static(wrong))


def test_a_gate_that_vllm_fuses_with_attention_shares_its_scheme(source_of):
    attention = "model.layers.0.self_attn"
    assert f"{attention}.gate_proj" in planned(source_of("beam")).schemes
    plan = planned(source_of("beam"), ignore=(f"{attention}.k_proj",))
    assert f"{attention}.gate_proj" not in plan.schemes
    assert is_ignored(plan, f"{attention}.qkv_gate_proj")
    assert not is_ignored(plan, "model.layers.1.self_attn.qkv_gate_proj")


def test_a_router_is_ignored_under_its_name_in_transformers(source_of):
    assert is_ignored(planned(source_of("phimoe")), "model.layers.0.mlp.router")


@pytest.mark.sweep
def test_a_layer_is_ignored_under_the_number_that_vllm_gives_it(source_of):
    plan = planned(source_of("falcon_h1"), ignore=("model.layers.0.mamba.in_proj",))
    served = architecture_named(plan.layout.architectures).module("model.layers.0.mamba.in_proj")
    assert is_ignored(plan, served.name.replace(".0.", f".{plan.layout.decoder.layers}."))


STORED = {
    "gpt2": {
        "transformer.h.0.mlp.c_fc.weight": (256, 1024),
        "transformer.h.0.mlp.c_fc.weight_scale": (1024, 1),
    },
    "gpt_oss": {
        "model.layers.0.mlp.experts.3.gate_up_proj.weight": (256, 1024),
        "model.layers.0.mlp.experts.3.gate_up_proj.weight_scale": (1, 1024),
        "model.layers.0.mlp.experts.3.gate_up_proj.bias": (1024,),
        "model.layers.0.mlp.experts.3.down_proj.weight": (512, 256),
    },
    "zaya": {
        "model.layers.0.mlp.experts.gate_up_proj": (4, 768, 256),
        "model.layers.0.mlp.experts.down_proj.weight_scale": (4, 256, 1),
    },
}


@pytest.mark.parametrize("name", STORED)
def test_unusual_forms_are_written_and_read_back(source_of, output_of, name):
    folder = output_of(name)
    stored = read_tensors(folder)
    assert {x: tuple(stored[x].shape) for x in STORED[name]} == STORED[name]
    assert "quantization_config" in read_config(folder)["quantization_config"]  # vLLM only
    source, read = (
        read_original(open_checkpoint(source_of(name)))[0],
        read_contents(open_checkpoint(folder)),
    )
    for module in read.schemes:
        codes, scales = (
            read_tensor(read.checkpoint, f"{module}.weight{x}") for x in ("", "_scale")
        )
        original = read_tensor(source, f"{module}.weight").float()
        assert (codes.float() * scales - original).norm() < 0.04 * original.norm()
    assert not [x for x in static(folder).findings if x.severity == "error"]


def test_gpt_oss_keeps_its_interleaved_rows_and_gets_int8_experts(source_of, output_of):
    experts = "model.layers.0.mlp.experts"
    original, stored = read_tensors(source_of("gpt_oss")), read_tensors(output_of("gpt_oss"))
    codes, scales = (stored[f"{experts}.2.gate_up_proj.weight{x}"] for x in ("", "_scale"))
    assert codes.dtype == torch.int8
    expected = original[f"{experts}.gate_up_proj"][2].float()
    assert (codes * scales - expected).norm() < 0.02 * expected.norm()
    assert stored[f"{experts}.2.gate_up_proj.bias"].equal(
        original[f"{experts}.gate_up_proj_bias"][2]
    )


def test_experts_in_a_form_that_vllm_does_not_load_fail(output_of, tmp_path):
    def one_by_one(tensors):
        view = read_contents(open_checkpoint(output_of("zaya"))).checkpoint
        tensors.clear()
        tensors.update({name: read_tensor(view, name).clone() for name in view.specs})

    report = static(altered(output_of("zaya"), tmp_path / "split", tensors=one_by_one))
    assert by_code(report)["server-cannot-load"].where == "model.layers.0.mlp.experts"


@pytest.mark.sweep
def test_a_scheme_that_the_loader_breaks_gives_way(source_of):
    plan = planned(source_of("llama4_text"), scheme="fp8-block")
    schemes = {x: plan.schemes[f"model.layers.0.self_attn.{x}_proj"].name for x in "qo"}
    assert schemes == {"q": "fp8-dynamic", "o": "fp8-block"}


def test_a_class_that_takes_no_compressed_tensors_is_refused(model_of, checkpoint_of, tmp_path):
    muse = named("MuseSparkForConditionalGeneration")
    plan = qconvert.plan(altered(model_of(), tmp_path / "source", config=muse), **H100)
    for report in (plan, static(altered(checkpoint_of(), tmp_path / "output", config=muse))):
        assert (report.verdict, by_code(report)["server-cannot-load"].where) == (
            "fail",
            "architectures",
        )


def test_kv_scales_go_where_the_loader_finds_them(source_of, output_of, tmp_path):
    assert "transformer.h.0.attn.attn.k_scale" in planned(source_of("gpt2")).kv_scales
    usual = {"transformer.h.0.attn.k_scale": torch.ones(1)}
    wrong = altered(output_of("gpt2"), tmp_path / "wrong", tensors=lambda x: x.update(usual))
    assert by_code(static(wrong))["server-cannot-load"].where in usual


def test_a_class_without_kv_scales_gets_none(source_of):
    assert planned(source_of("lfm2")).kv_scales == {}
    with pytest.raises(qconvert.QconvertError, match="loads no KV scales for Lfm2ForCausalLM"):
        planned(source_of("lfm2"), kv_cache="fp8")


def test_a_decoder_without_its_prefix_fails(family_of, tmp_path):
    def unprefixed(tensors):
        tensors.update({x.removeprefix("model."): tensors.pop(x) for x in list(tensors)})

    source = altered(family_of("mixtral"), tmp_path / "source", tensors=unprefixed)
    assert by_code(qconvert.plan(source, **H100))["server-cannot-load"].where == "layers"


@pytest.mark.parametrize(
    ("name", "code", "root"),
    [
        ("llava", "tower-unchecked", "vision_tower.vision_model.encoder.layers."),
        pytest.param(
            "glmasr", "names-unpublished", "language_model.model.layers.", marks=pytest.mark.sweep
        ),
    ],
)
def test_names_that_only_transformers_writes_are_put_right(folder_of, tmp_path, name, code, root):
    source, output = folder_of(name), tmp_path / "out"
    assert by_code(qconvert.verify(source, static=True))[code].severity == "warning"
    qconvert.quantize(source, output=output, target="h100", kv_cache="none", no_verify=True)
    report = qconvert.verify(output, reference=source, static=True)
    assert report.verdict == "pass" and code not in by_code(report)
    assert any(x.startswith(root) for x in read_tensors(output))


@pytest.mark.sweep
def test_a_layer_that_shares_a_cache_needs_the_same_scales(source_of, tmp_path):
    sound, options = (
        tmp_path / "sound",
        DATA_FREE | {"kv_cache": "fp8", "samples": 1, "without_audio": True},
    )
    qconvert.quantize(source_of("gemma4_text"), output=sound, **options)
    assert "kv-scale-unshared" not in by_code(static(sound))
    name = "model.layers.3.self_attn.k_scale"
    wrong = altered(sound, tmp_path / "wrong", tensors=lambda x: x[name].mul_(1.37))
    assert by_code(static(wrong))["kv-scale-unshared"].where == name


@pytest.mark.usefixtures("fresh_kernels")
def test_experts_that_no_kernel_of_the_target_takes_are_warned_of(source_of, monkeypatch):
    monkeypatch.setitem(EXPERT_KERNELS, "int8", ())
    plan = planned(source_of("gpt_oss"))
    assert not any(".experts." in module for module in plan.schemes)
    assert by_code(plan)["little-quantized"].severity == "warning"
