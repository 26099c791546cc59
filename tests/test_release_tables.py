"""Each release of either server is held to its own registry, pins and parser."""

import json
import shutil

import pytest
from tiny import altered, by_code, read_tensors

import qconvert
from qconvert.checkpoint.quantization.compressed_tensors import build
from qconvert.formats.schemes import SCHEMES
from qconvert.servers.generated import part
from qconvert.servers.releases.libraries import has_transformers_4, may_have_transformers_4, pin
from qconvert.servers.releases.misread_files import spelled_for
from qconvert.servers.releases.quantization import check_quantization
from qconvert.servers.releases.registry import check_registry, row_of
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.architectures.table import architecture_named
from qconvert.targets.gpus import usable_memory

REFUSED, UNLISTED = ("server-fault", "error"), ("architecture-unlisted", "warning")
NEEDED = ("library-needed", "note")
WEIGHT_ONLY = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}


def where_true(server, test):
    return [run.versions for run in part(server, "pins").runs(test)]


def quantized(scheme):
    return {"quantization_config": build({SCHEMES[scheme]: ["Linear"]}, [], False)}


def of_registry(server, model_type, name, **keys):
    config = {"model_type": model_type, "architectures": [name], **keys}
    return list(check_registry(parse_server(server), config, None))


def severities(server, config):
    return [x.severity for x in check_quantization(parse_server(server), config)]


def test_every_series_from_0_9_was_read():
    assert {x.minor for x in part("vllm", "pins").releases} >= set(range(9, 37))


def test_which_releases_refuse_the_scale_dtype_of_nvfp4():
    config = quantized("nvfp4")

    def refuses(release):
        return any("scale_dtype" in x.where for x in check_quantization(release, config))

    assert (where_true("vllm", refuses), where_true("sglang", refuses)) == (
        [">=0.10.2,<0.14.0"],
        [],
    )
    pins = {pin(x, "compressed-tensors") for x in part("vllm", "pins").releases if refuses(x)}
    assert pins == {"compressed-tensors==0.11.0", "compressed-tensors==0.12.2"}
    assert severities("0.13", spelled_for(config, parse_server("0.13"))) == []


def test_which_releases_have_transformers_4():
    assert where_true("vllm", has_transformers_4) == ["<0.19.1"]
    assert where_true("vllm", may_have_transformers_4) == ["<0.24.0"]
    assert where_true("sglang", may_have_transformers_4) == ["<0.5.10.post1"]


def test_sglangs_pins_accept_every_scheme():
    release = parse_server("sglang==1.0.1")
    pins = [pin(release, library) for library in ("torch", "compressed-tensors")]
    assert pins == ["torch==2.15.0", "compressed-tensors==0.18.0"]
    assert [severities(str(release), quantized(x)) for x in SCHEMES] == [[]] * len(SCHEMES)


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Phi3"])
def test_which_families_go_through_the_transformers_backend(family):
    name = f"{family}ForCausalLM"
    is_backend = [row_of(parse_server(x), name).get("is_backend") for x in ("0.32", "0.35")]
    assert (is_backend, architecture_named((name,)).is_native) == ([None, True], False)
    assert architecture_named((name,)).is_seen


@pytest.mark.parametrize(
    ("server", "model_type", "name", "expected"),
    [
        ("0.9.0", "llama", "LlamaForCausalLM", []),
        ("0.16", "qwen3_5", "Qwen3_5ForConditionalGeneration", [REFUSED]),
        (
            "0.17",
            "qwen3_5",
            "Qwen3_5ForConditionalGeneration",
            [],
        ),  # its own config class
        ("0.17", "qwen3_5_text", "Qwen3_5ForCausalLM", [REFUSED]),
        ("0.10.1", "qwen3_next", "Qwen3NextForCausalLM", [REFUSED]),  # its attention is fixed
        ("0.8.5", "qwen3_next", "Qwen3NextForCausalLM", [REFUSED]),
        ("0.9.1", "glm4_moe", "Glm4MoeForCausalLM", [UNLISTED, NEEDED]),  # it may fall back
        (
            "0.19.0",
            "gemma4",
            "Gemma4ForConditionalGeneration",
            [REFUSED],
        ),  # listed, but on 4
        ("0.19.1", "gemma4", "Gemma4ForConditionalGeneration", [NEEDED]),
        ("0.24", "gemma4", "Gemma4ForConditionalGeneration", []),
        ("0.12", "qwen3", "Qwen3ForSequenceClassification", []),
        ("0.36", "dbrx", "DbrxForCausalLM", [UNLISTED]),
        ("0.36", "acme", "AcmeForCausalLM", [UNLISTED]),
        ("sglang", "llama", "LlamaForCausalLM", []),
        ("sglang", "bloom", "BloomForCausalLM", [REFUSED]),
        ("sglang==1.1", "bloom", "BloomForCausalLM", [UNLISTED]),  # it may have gained it
        ("sglang", "helium", "HeliumForCausalLM", [UNLISTED]),
        ("sglang==0.5.7", "qwen3_5", "Qwen3_5ForConditionalGeneration", [REFUSED]),
    ],
)
def test_an_architecture_fails_only_where_that_is_sure(server, model_type, name, expected):
    assert [(x.code, x.severity) for x in of_registry(server, model_type, name)] == expected


def test_a_model_with_its_own_code_needs_nothing_of_transformers():
    own = {"auto_map": {"AutoModel": "a.B"}}
    found = of_registry("0.16", "qwen3_5", "Qwen3_5ForConditionalGeneration", **own)
    assert [x.code for x in found] == ["architecture-unlisted"]


def test_the_remedy_names_the_release_or_the_plugin():
    assert "0.10.2 or later" in of_registry("0.9.2", "qwen3_next", "Qwen3NextForCausalLM")[0].fix
    assert "with vLLM 0.34.0" in of_registry("0.36", "dbrx", "DbrxForCausalLM")[0].fix
    assert "bart-plugin" in of_registry("0.36", "bart", "BartForConditionalGeneration")[0].fix


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (quantized("nvfp4a16")["quantization_config"], {"0.9.0": ["error"], "0.9.1": []}),
        ({"quant_method": "mxfp4"}, {"0.10.0": ["error"], "0.10.1": [], "sglang": []}),
        ({"quant_method": "bitsandbytes"}, {"0.27": [], "0.28": ["warning"]}),
        ({"quant_method": "Compressed_Tensors"}, {"0.36": []}),
        (
            WEIGHT_ONLY,
            {"0.20.2": ["error"], "0.21": []},
        ),
        (WEIGHT_ONLY, {"0.20.9": ["warning"]}),
    ],
)
def test_methods_and_strategies_that_a_release_lacks(declared, expected):
    config = {"quantization_config": declared}
    assert {server: severities(server, config) for server in expected} == expected


def test_a_plan_fails_on_what_the_releases_parser_refuses(model_of):
    options = {"target": "sm90", "scheme": "nvfp4a16", "kv_cache": "none"}
    report = qconvert.plan(model_of(), server="0.9.0", **options)
    assert "strategy tensor_group" in by_code(report)["config-too-new"].message
    assert report.verdict == "fail"


@pytest.mark.parametrize(
    ("server", "fails"), [("sglang==0.5.11", 0), ("sglang==0.5.14", 1), ("sglang", 0), ("0.99", 1)]
)
def test_where_mistrals_weights_take_the_place_of_one_file(checkpoint_of, tmp_path, server, fails):
    folder = altered(checkpoint_of(kv_cache="none"), tmp_path / "both")
    index = {"weight_map": dict.fromkeys(read_tensors(folder), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    report = qconvert.verify(folder, static=True, target="sm90", server=server)
    assert [x.code for x in report.findings if x.severity == "error"] == ["file-stray"] * fails


def test_sglang_with_transformers_4_fails_on_a_new_tokenizer(checkpoint_of, tmp_path):
    folder = altered(checkpoint_of(kv_cache="none"), tmp_path / "new")
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"extra_special_tokens": ["<s>"]}))
    report = qconvert.verify(folder, static=True, target="sm90", server="sglang==0.5.9")
    assert by_code(report)["tokenizer-too-new"].severity == "error"
    newest = qconvert.verify(folder, static=True, target="sm90", server="sglang")
    assert newest.oldest_server == "sglang==0.5.10.post1"


@pytest.mark.parametrize(
    ("model_type", "name", "oldest"),
    [("arcee", "ArceeForCausalLM", "vllm==0.10.0"), ("llama", "AcmeForCausalLM", None)],
)
def test_any_family_has_an_oldest_release(checkpoint_of, tmp_path, model_type, name, oldest):
    def ungated(tensors):
        for key in [x for x in tensors if "gate_proj" in x and model_type == "arcee"]:
            del tensors[key]

    def rename(config):
        config.update(model_type=model_type, architectures=[name])

    folder = altered(checkpoint_of(kv_cache="none"), tmp_path / "other", ungated, rename)
    assert qconvert.verify(folder, static=True, target="sm90").oldest_server == oldest


def test_a_tensor_that_an_inner_module_drops_is_passed_over():
    gemma = architecture_named(("Gemma3ForConditionalGeneration",))
    assert gemma.drops("vision_tower.vision_model.head.probe")
    assert not gemma.drops("language_model.model.head.probe")


@pytest.mark.parametrize(
    ("cards", "gib"),
    [
        *(("T4", 15), ("L4,A10G", 22), ("RTX 3090", 23.7), ("RTX 4090", 23.5), ("RTX 5090", 31.4)),
        *(("L40,L40S", 44.4), ("A100,H100", 79.2), ("RTX PRO 6000", 95), ("B300", 267.7)),
    ],
)
def test_the_memory_that_a_card_really_has(cards, gib):
    assert {usable_memory(card) for card in cards.split(",")} == {int(gib * 2**30)}
