"""Draft models for speculative decoding, as tiny ones in their published forms."""

import json
import shlex

import pytest
import torch
from safetensors.torch import save_file
from tiny import SIZES, altered, by_code, read_config, read_tensors

import qconvert

HIDDEN, WIDTH, VOCABULARY = (SIZES[x] for x in ("hidden_size", "intermediate_size", "vocab_size"))
LAYER = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "torch_dtype": "bfloat16"}
LLAMA = LAYER | {"architectures": ["LlamaForCausalLM"]}
SPECULATORS = {
    "architectures": ["Eagle3Speculator"],
    "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
    "draft_vocab_size": 64,
    "speculators_model_type": "eagle3",
    "speculators_config": {
        "proposal_methods": [{"speculative_tokens": 5}],
        "verifier": {"name_or_path": "org/target"},
    },
    "transformer_layer_config": LAYER,
}
DFLASH = LAYER | {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "block_size": 16}
DFLASH |= {"num_hidden_layers": 2, "dflash_config": {"target_layer_ids": [0, 1]}}


def layer(name, inputs, *norms):
    shapes = {"q": (HIDDEN, inputs), "k": (64, inputs), "v": (64, inputs), "o": (HIDDEN, HIDDEN)}
    found = {f"{name}.self_attn.{k}_proj": x for k, x in shapes.items()}
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    found |= {f"{name}.mlp.{k}_proj": x for k, x in shapes.items()}
    return found | {f"{name}.{x}": (HIDDEN,) for x in ("post_attention_layernorm", *norms)}


def eagle3(name):
    rest = {"fc": (HIDDEN, 3 * HIDDEN), "norm": (HIDDEN,), "lm_head": (64, HIDDEN)}
    return layer(name, 2 * HIDDEN, "hidden_norm", "input_layernorm") | rest


EAGLE = {"fc": (HIDDEN, 2 * HIDDEN), "embed_tokens": (VOCABULARY, HIDDEN)}
DRAFTS = {
    "eagle": (LLAMA, layer("layers.0", HIDDEN) | EAGLE),
    "eagle3": (LLAMA | {"draft_vocab_size": 64}, eagle3("midlayer")),
    "speculators": (SPECULATORS, eagle3("layers.0") | {"embed_tokens": (VOCABULARY, HIDDEN)}),
    "dflash": (
        DFLASH,
        layer("layers.0", HIDDEN, "input_layernorm")
        | layer("layers.1", HIDDEN, "input_layernorm")
        | {"fc": (HIDDEN, 2 * HIDDEN), "hidden_norm": (HIDDEN,), "norm": (HIDDEN,)},
    ),
}
AS_THEY_ARE = {
    "medusa": ({"model_type": "medusa"}, {"blocks.0.layers.0": (HIDDEN, HIDDEN)}),
    "mlp": ({"model_type": "mlp_speculator"}, {"proj.0": (HIDDEN, HIDDEN)}),
    "mtp": (LLAMA, layer("model.layers.61", HIDDEN) | {"model.layers.61.eh_proj": EAGLE["fc"]}),
    "eagle of qwen2": (LLAMA | {"architectures": ["Qwen2ForCausalLM"]}, DRAFTS["eagle"][1]),
}


def make_draft(folder, config, shapes):
    folder.mkdir()
    torch.manual_seed(0)
    tensors = {
        f"{k}.weight": torch.randn(x).bfloat16() / 20 + (len(x) == 1) for k, x in shapes.items()
    }
    if "lm_head" in shapes:
        tensors |= {"d2t": torch.arange(64), "t2d": torch.arange(VOCABULARY) % 2 == 0}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    source = make_draft(tmp_path_factory.mktemp("draft") / "source", *DRAFTS["eagle3"])
    qconvert.quantize(source, target="sm120", output=source.parent / "out", no_verify=True)
    return source.parent / "out"


@pytest.mark.parametrize(
    ("kind", "options", "served"),
    [
        ("eagle", {"target": "a100"}, ("TARGET_MODEL", "eagle", 3)),
        ("eagle3", {"target": "sm120", "scheme": "nvfp4a16"}, ("TARGET_MODEL", "eagle3", 3)),
        ("speculators", {"target": "h100", "scheme": "fp8-block"}, ("org/target", "eagle3", 5)),
        ("dflash", {"target": "h100", "tp": 2}, ("TARGET_MODEL", "dflash", 15)),
    ],
)
def test_a_drafts_layers_are_quantized_and_the_rest_is_kept(kind, options, served, tmp_path):
    source = make_draft(tmp_path / "source", *DRAFTS[kind])
    report = qconvert.quantize(source, output=tmp_path / "out", **options)
    assert report.verdict == "pass" and any("accept" in x for x in report.skipped)
    assert [x for x in report.findings if x.severity != "note"] == []
    words = shlex.split(report.serve_command)
    settings = json.loads(words[words.index("--speculative-config") + 1])
    card = (tmp_path / "out/README.md").read_text()
    assert f"vllm serve {served[0]} " in card and '"model": "out"' in card
    named = words[words.index("serve") + 1], settings["method"], settings["num_speculative_tokens"]
    assert named == served
    written = read_tensors(tmp_path / "out")
    for name, tensor in read_tensors(source).items():
        assert f"{name}_scale" in written if "_proj" in name else written[name].equal(tensor)
    assert qconvert.verify(source, static=True).verdict == "pass"


@pytest.mark.parametrize(
    "name", ["midlayer.self_attn.k_proj.weight_scale", "fc.weight", "d2t", "norm.weight"]
)
def test_a_doubled_tensor_of_a_draft_fails(name, output, tmp_path):
    report = qconvert.verify(altered(output, tmp_path / "bad", lambda x: x[name].mul_(2)))
    assert report.verdict == "fail" and name.startswith(by_code(report)["weight-damaged"].where)


def test_a_draft_is_matched_under_vllms_names(output, tmp_path):
    def named(*entries):
        return lambda config: config["quantization_config"].update(ignore=list(entries))

    assert "fc" not in read_config(output)["quantization_config"]["ignore"]
    for entry, verdict in (("fc", "fail"), ("model.fc", "pass")):
        changed = altered(output, tmp_path / entry, config=named(entry))
        assert qconvert.verify(changed, static=True).verdict == verdict


@pytest.mark.parametrize("section", [{"target_layer_ids": [1, 0]}, {}, None])
def test_a_draft_that_reads_other_states_fails(section, tmp_path):
    source = make_draft(tmp_path / "source", *DRAFTS["dflash"])
    changed = altered(source, tmp_path / "bad", config=lambda x: x.update(dflash_config=section))
    report = qconvert.verify(changed, reference=source, static=True)
    assert report.verdict == "fail"
    assert by_code(report)["config-changed"].where == "dflash_config.target_layer_ids"


def test_a_draft_passes_only_against_its_reference_and_on_a_known_release(output):
    assert qconvert.verify(output, no_reference=True).verdict == "incomplete"
    report = qconvert.verify(output, server="vllm==0.11.0")
    assert report.verdict == "incomplete" and "draft-unconfirmed" in by_code(report)


@pytest.mark.parametrize("kind", AS_THEY_ARE)
def test_other_drafts_are_to_be_served_as_they_are(kind, tmp_path):
    source = make_draft(tmp_path / "source", *AS_THEY_ARE[kind])
    with pytest.raises(qconvert.QconvertError, match="serve it as it is"):
        qconvert.plan(source, target="sm120")
    assert qconvert.verify(source, no_reference=True).verdict == "incomplete"
