"""All that a server reads besides the quantized tensors, alone and against the reference."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny import QUICK, altered, by_code, read_tensors

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.reference.config import check_config
from qconvert.models.config_limits import check_limits
from qconvert.options import listed

ROOT = Path(__file__).parents[1]
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NORM = "model.norm.weight"
CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
IMAGES = "preprocessor_config.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
GONE = object()


def edit(file, path, value):
    def change(folder):
        owner = content = json.loads((folder / file).read_text())
        *parents, key = path.split("/")
        for parent in parents:
            owner = owner[parent]
        owner.pop(key) if value is GONE else owner.update({key: value})
        (folder / file).write_text(json.dumps(content))

    return change


def write(file, text):
    return lambda folder: (folder / file).write_text(text)


def remove(file):
    return lambda folder: (folder / file).unlink()


def copy(file, to):
    return lambda folder: shutil.copy(folder / file, folder / to)


def tensors(new_name):
    """Renames each tensor, or drops it for None."""

    def change(folder):
        kept = {new_name(name): x.clone() for name, x in read_tensors(folder).items()}
        kept.pop(None, None)
        save_file(kept, folder / "model.safetensors")

    return change


def shard(folder):
    stored = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    (folder / "model.safetensors").unlink()
    places = {name: SHARDS["layers.0" not in name] for name in stored}
    for file in SHARDS:
        save_file({name: stored[name] for name in stored if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def changed(folder, to, changes):
    shutil.copytree(folder, to)
    for change in changes:
        change(to)
    return to


def found(folder, reference=None, **options):
    report = qconvert.verify(folder, reference=reference, **({"static": True} | options))
    return {f"{x.severity} {x.code}" for x in report.findings}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ([write("model.safetensors", POINTER)], "git-lfs pointer"),
        ([shard, remove(INDEX), remove(SHARDS[0])], f"lacks {SHARDS[0]}"),
        ([shard, copy(SHARDS[0], SHARDS[1])], "is in both"),
        ([shard, edit(INDEX, f"weight_map/{NORM}", "a/../../b.safetensors")], "outside its folder"),
        ([edit(CONFIG, "deep", json.loads("[" * 99 + "]" * 99))], "levels deep"),
        ([write(CONFIG, "[" * 10**6)], "not valid JSON"),
        ([write(CONFIG, " " * (17 << 20))], "over 16 MiB"),
    ],
)
def test_weights_or_a_config_that_cannot_be_read_stop_the_run(model_of, tmp_path, changes, cause):
    with pytest.raises(qconvert.QconvertError, match=cause):
        found(changed(model_of(), tmp_path / "bad", changes))


CODE = edit(CONFIG, "auto_map", {"AutoModelForCausalLM": "modeling.Model"})
CUT = {"direction": "Right", "max_length": 512, "strategy": "LongestFirst", "stride": 0}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([shard], None),
        ([shard, edit(INDEX, f"weight_map/{NORM}", f"./{SHARDS[1]}")], None),
        ([shard, edit(INDEX, f"weight_map/{NORM}", SHARDS[0])], "warning index-mismatch"),
        ([shard, edit(INDEX, f"weight_map/{NORM}", GONE)], "warning index-mismatch"),
        ([shard, edit(INDEX, "weight_map/model.lost.weight", SHARDS[0])], "error index-mismatch"),
        ([shard, remove(INDEX)], "warning file-missing"),
        ([shard, copy(SHARDS[0], "model.safetensors")], "warning file-stray"),
        ([copy("model.safetensors", SHARDS[0])], "error file-stray"),
        ([write(GENERATION, "{")], "error file-damaged"),
        ([write(TOKENIZER, POINTER)], "error file-damaged"),
        ([edit(TOKENIZER, "model", GONE)], "error file-damaged"),
        ([write(TEMPLATE, "{% for m in messages %}")], "error file-damaged"),
        ([write(TEMPLATE, "{% generation %}a{%- endgeneration %}")], None),
        ([edit(TOKENIZER, "truncation", CUT)], "warning tokenizer-setting"),
        ([edit(GENERATION, "top_p", 95)], "error config-invalid"),
        ([CODE], "warning file-missing"),
        ([CODE, write("modeling.py", "from .layers import Block")], "warning file-missing"),
        ([CODE, write("modeling.py", "")], None),
        ([CODE, edit(CONFIG, "model_type", "custom")], "error file-missing"),
        ([edit(CONFIG, "num_nextn_predict_layers", 1)], "warning mtp-missing"),
        ([edit(CONFIG, "num_attention_heads", 10**12)], "error config-invalid"),
        ([edit(CONFIG, "rope_parameters/rope_theta", -1)], "error config-invalid"),
        (
            [edit(CONFIG, "quantization_config/config_groups/group_0/weights/zp_dtype", None)],
            "warning config-too-new",
        ),
    ],
)
def test_faults_that_show_without_a_reference(checkpoint_of, tmp_path, changes, expected):
    assert found(changed(checkpoint_of(), tmp_path / "bad", changes)) == {expected} - {None}


BOS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}
CHANGED, DOUBTED = "error config-changed", "warning config-changed"
TWICE_THE_HEADS = [
    edit(CONFIG, key, value)
    for key, value in {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}.items()
]


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", [edit(CONFIG, "rms_norm_eps", GONE), edit(CONFIG, "use_cache", False)], None),
        ("llama", [edit(CONFIG, "rms_norm_eps", 1e-5)], CHANGED),
        ("llama", [edit(CONFIG, "hidden_act", "gelu")], CHANGED),
        ("llama", [edit(CONFIG, "rope_scaling", {"type": "linear", "factor": 2})], CHANGED),
        ("llama", [edit(CONFIG, "sliding_window", 64)], CHANGED),
        ("llama", [edit(CONFIG, "tie_word_embeddings", True)], CHANGED),
        ("llama", [edit(CONFIG, "model_type", "mistral")], CHANGED),
        ("llama", TWICE_THE_HEADS, CHANGED),
        ("llama", [edit(CONFIG, "max_position_embeddings", 128)], DOUBTED),
        ("llama", [edit(CONFIG, "dtype", "float16")], DOUBTED),
        ("qwen2", [edit(CONFIG, "tie_word_embeddings", GONE)], (CHANGED, "error tensor-missing")),
        ("gemma2", [edit(CONFIG, "final_logit_softcapping", GONE)], CHANGED),
        ("mixtral", [edit(CONFIG, "num_experts_per_tok", 1)], CHANGED),
        ("qwen3_vl", [edit(CONFIG, "text_config/rope_theta", GONE)], CHANGED),
        ("qwen3_vl", [edit(CONFIG, "text_config/rope_scaling/mrope_section", GONE)], CHANGED),
        ("gemma3", [edit(CONFIG, "text_config/sliding_window_pattern", GONE)], CHANGED),
        ("gemma3", [edit(CONFIG, "image_token_index", 7)], CHANGED),
        ("llama", [edit(GENERATION, "eos_token_id", [2, 40])], "error generation-changed"),
        ("llama", [edit(GENERATION, "eos_token_id", 0)], "warning generation-changed"),
        ("llama", [edit(GENERATION, "temperature", 0.5)], "warning generation-changed"),
        ("llama", [remove(GENERATION)], "note file-missing"),
        ("llama", [edit(SETTINGS, "pad_token", "</s>")], None),
        ("llama", [edit(SETTINGS, "eos_token", "<pad>")], "error tokenizer-differs"),
        ("llama", [edit(TOKENIZER, "post_processor", BOS)], "error tokenizer-differs"),
        ("llama", [edit(TOKENIZER, "model/vocab/~", GONE)], "error tokenizer-differs"),
        ("llama", [write(TEMPLATE, "{{ messages }}")], "error tokenizer-differs"),
        ("llama", [remove(TEMPLATE)], "error file-missing"),
        ("llama", [remove(TOKENIZER)], "error file-missing"),
        ("gemma3", [edit(IMAGES, "image_std", [1, 1, 1])], "error processor-changed"),
        ("gemma3", [remove("processor_config.json")], "error file-missing"),
        ("qwen3_vl", [edit(IMAGES, "max_pixels", 9999)], "warning processor-changed"),
        ("qwen3_vl", [remove(f"video_{IMAGES}")], "warning file-missing"),
        ("qwen3_next", [tensors(lambda x: None if "mtp." in x else x)], "warning mtp-missing"),
        ("deepseek_v3", [tensors(lambda x: None if "layers.2" in x else x)], "warning mtp-missing"),
        ("qwen3_next", [tensors(lambda x: None if "A_log" in x else x)], "error tensor-missing"),
        ("qwen2", [tensors(lambda x: None if ".bias" in x else x)], "error tensor-missing"),
    ],
)
def test_faults_that_the_reference_shows(model_of, family_of, tmp_path, family, changes, expected):
    original = (model_of if family in ("llama", "qwen2", "gemma2") else family_of)(family)
    assert found(changed(original, tmp_path / "bad", changes), original) == set(listed(expected))


def test_losing_the_token_that_ends_a_turn_fails(model_of, tmp_path):
    chat = [edit(GENERATION, "eos_token_id", [0, 2]), write(TEMPLATE, "{{ messages }}<pad>")]
    original = changed(model_of(), tmp_path / "chat", chat)
    bad = changed(original, tmp_path / "bad", [remove(GENERATION)])
    assert found(bad, original) == {"error generation-changed", "warning file-missing"}


def test_a_renamed_tower_is_one_finding_that_gives_both_names(family_of, tmp_path):
    original = family_of("qwen3_vl")
    moved = tensors(lambda x: x.replace("model.visual", "model.language_model.visual"))
    bad = changed(original, tmp_path / "bad", [moved])
    lost = by_code(qconvert.verify(bad, reference=original, static=True))["tensor-missing"]
    assert (lost.where, "model.language_model.visual" in lost.message) == ("model.visual", True)
    assert "error tensor-unexpected" in found(bad)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "gemma3", "deepseek_v3", "qwen3_next"])
def test_saving_through_transformers_at_most_moves_rope(family_of, tmp_path, family):
    original = family_of(family)
    for kind in (transformers.AutoConfig, transformers.AutoProcessor):
        kind.from_pretrained(original).save_pretrained(tmp_path)
    shutil.copy(original / "model.safetensors", tmp_path)
    moved = family not in ("qwen2_vl", "deepseek_v3")  # theirs is the default
    assert found(tmp_path, original) == ({"warning config-too-new"} if moved else set())


@pytest.mark.parametrize(
    ("key", "value", "is_refused"),
    [
        *(("n_layers", 1024, False), ("n_layers", 1025, True), ("num_labels", 10**9, True)),
        *(("audio_config", {"encoder_layers": 10**9}, True), ("moe_num_groups", 10**9, True)),
        *(("num_experts", -1, False), ("intermediate_size", [256, None, -1], False)),
    ],
)
def test_any_absurd_count_is_refused_and_none_is_no_count(key, value, is_refused):
    assert any(check_limits({key: value}, allows_none=True)) == is_refused


def test_a_width_may_grow_under_any_name(model_of):
    narrow, wide = (model_of("opt", ffn_dim=x, word_embed_proj_dim=128) for x in (200, 256))
    assert not list(check_config(open_checkpoint(wide), open_checkpoint(narrow)))
    (finding,) = check_config(open_checkpoint(narrow), open_checkpoint(wide))
    assert (finding.where, finding.severity) == ("ffn_dim", "error")


def test_a_damaged_config_is_not_excused_as_another_model(checkpoint_of, model_of, tmp_path):
    shorter = edit(CONFIG, "num_hidden_layers", 1)
    assert CHANGED in found(changed(checkpoint_of(), tmp_path / "a", [shorter]), model_of())
    cut = [shorter, tensors(lambda x: None if "layers.1" in x else x)]
    assert CHANGED in found(changed(checkpoint_of(), tmp_path / "b", cut), model_of())
    with pytest.raises(qconvert.QconvertError, match="another model"):
        found(checkpoint_of(), model_of("gemma2"))


def test_a_checkpoint_that_is_hardly_quantized_warns(checkpoint_of):
    report = qconvert.verify(checkpoint_of(ignore="re:.*mlp"), static=True)
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("little-quantized", "warning")
    assert "only 33%" in finding.message and "model.layers.*.mlp" in finding.message


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        (edit(CONFIG, "hidden_act", "none"), {"no_reference": True}, "error config-invalid"),
        (edit(CONFIG, "attention_dropout", "some"), {}, "error config-invalid"),
        (edit(SETTINGS, "unk_token", 5), {}, "error file-damaged"),
        (write(TEMPLATE, "{{ messages[0].content }}"), {}, "error tokenizer-differs"),
        (write(TEMPLATE, "{{ a.b.c }}"), {}, "error tokenizer-differs"),
        (edit(TOKENIZER, "decoder", None), {}, "error tokenizer-differs"),
    ],
)
def test_what_transformers_refuses_fails(checkpoint_of, tmp_path, change, options, expected):
    bad = changed(checkpoint_of(), tmp_path / "bad", [change])
    assert expected in found(bad, static=False, **QUICK, **options)


def test_a_family_that_transformers_lacks_is_not_the_checkpoints_fault(checkpoint_of, tmp_path):
    new = changed(checkpoint_of(), tmp_path / "new", [edit(CONFIG, "model_type", "llama9")])
    report = qconvert.verify(new, no_reference=True)
    assert report.verdict == "incomplete"
    assert "llama9" in next(x.message for x in report.findings if x.code == "model-unbuilt")
    assert not [x for x in report.findings if x.severity == "error"]


@pytest.mark.parametrize(
    "patterns",
    [
        [f"re:(.*?)(.*?)(.*?)(.*?)\\1\\2\\3\\4[#-%]{{0,{at}}}[!?]" for at in range(3000)],
        ["re:((a{999}){999}){999}"],
        ["re:" + "(" * 5000 + ")" * 5000],
    ],
    ids=["slow together", "huge", "deep"],
)
def test_costly_patterns_fail_soon(checkpoint_of, tmp_path, patterns, monkeypatch):
    monkeypatch.setattr("qconvert.checkpoint.quantization.declared._ALL_PATTERNS_SECONDS", 0.2)
    change = edit(CONFIG, "quantization_config/ignore", patterns)
    bad, start = changed(checkpoint_of(), tmp_path / "bad", [change]), time.process_time()
    assert found(bad) == {"error config-invalid"}
    assert time.process_time() - start < 2


def test_a_static_comparison_loads_neither_torch_nor_transformers(checkpoint_of, model_of):
    code = (
        "import sys, qconvert; qconvert.verify(sys.argv[1], reference=sys.argv[2], static=True);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, checkpoint_of(), model_of()], check=True)


def test_stacked_codes_that_no_server_reads_fail(family_of, tmp_path):
    def pack(stored):
        for name in [x for x in stored if x.endswith("experts.gate_up_proj")]:
            stored[f"{name}_packed"] = stored.pop(name).view(torch.uint8)

    assert "error tensor-unexpected" in found(
        altered(family_of("qwen3_5_moe"), tmp_path / "a", pack)
    )


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("preprocessor_config.json", {"do_rescale": False}),
        ("generation_config.json", {"max_new_tokens": 1}),
    ],
)
def test_a_harmful_setting_fails_though_the_reference_leaves_it_out(
    family_of, tmp_path, file, setting
):
    path = shutil.copytree(family_of("llava"), tmp_path / "copy") / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | setting))
    report = qconvert.verify(path.parent, reference=family_of("llava"), static=True)
    assert (report.verdict, report.findings[0].where) == ("fail", f"{file}: {next(iter(setting))}")
