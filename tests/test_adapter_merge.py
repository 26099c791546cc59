"""`--adapter`: the merge is peft's, what cannot be merged is refused, and the record keeps it."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import peft_adapters as peft
import pytest
import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM, GPT2Config

import qconvert
from qconvert import QconvertError
from qconvert.checkpoint.digests import content
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.tensors import read_tensor

PLAIN = {"target": "sm120", "scheme": "fp8-dynamic", "kv_cache": "none"}
Q = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
sweep = pytest.mark.sweep


@pytest.fixture(scope="module")
def adapter(model_of, tmp_path_factory):
    peft.trained(model_of(), folder := tmp_path_factory.mktemp("private") / "tuned")
    return folder


def in_fp32(folder, copy):
    def widen(tensors):
        tensors.update({k: x.float() for k, x in tensors.items() if x.is_floating_point()})

    return tiny.altered(folder, copy, widen)


def assert_merges_as_peft(base, tmp_path, **settings):
    model = peft.trained(base, tmp_path / "adapter", **settings)
    ours = peft.load(peft.saved(peft.merged_view(base, tmp_path / "adapter"), tmp_path / "merged"))
    theirs, before = model.merge_and_unload().state_dict(), peft.load(base).state_dict()
    torch.testing.assert_close(ours.state_dict(), theirs, rtol=1e-5, atol=1e-6)
    assert not all(x.equal(before[name]) for name, x in theirs.items())


@pytest.mark.parametrize(
    "settings",
    [
        {
            "use_rslora": True,
            "rank_pattern": {r"1\.mlp.up_proj": 6},
            "alpha_pattern": {"v_proj": 3},
        },
        {"use_dora": True, "target_modules": [*peft.LINEARS, "embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "input_layernorm"], "bias": "all", "lora_bias": True},
        {"vocabulary": 280, "trainable_token_indices": [5, 275, 279]},
        pytest.param(
            {"vocabulary": 280, "target_modules": ["embed_tokens", "lm_head"]}, marks=sweep
        ),
        pytest.param({"bias": "all", "modules_to_save": ["layers.0.mlp"]}, marks=sweep),
        pytest.param({"bias": "lora_only", "layers_to_transform": [0]}, marks=sweep),
        pytest.param({"target_modules": r".*0\.mlp\.\w+_proj"}, marks=sweep),
        pytest.param({"target_modules": "all-linear", "exclude_modules": ".*1.*"}, marks=sweep),
        pytest.param({"target_modules": [], "target_parameters": ["o_proj.weight"]}, marks=sweep),
        pytest.param({"init_lora_weights": "orthogonal"}, marks=sweep),
    ],
)
def test_the_merge_is_pefts(settings, model_of, tmp_path):
    assert_merges_as_peft(model_of(dtype=torch.float32), tmp_path, **settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", EXPERTS),
        pytest.param("qwen3_moe", {}, marks=sweep),
        pytest.param("qwen3_vl_moe", EXPERTS, marks=sweep),
        pytest.param("qwen3_5_moe", EXPERTS | {"rank_pattern": {"down_proj": 2}}, marks=sweep),
        pytest.param("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}, marks=sweep),
        pytest.param("deepseek_v3", {"target_modules": "all-linear"}, marks=sweep),
        pytest.param("qwen2_vl", {"target_modules": ["proj", "v_proj"]}, marks=sweep),
        pytest.param("gemma3", {"target_modules": "all-linear"}, marks=sweep),
        pytest.param(
            "llava", {"target_modules": ["patch_embedding", "fc1"], "use_dora": True}, marks=sweep
        ),
        pytest.param("llava", {"modules_to_save": ["multi_modal_projector"]}, marks=sweep),
    ],
)
def test_experts_and_towers_merge_under_their_stored_names(family, settings, family_of, tmp_path):
    assert_merges_as_peft(in_fp32(family_of(family), tmp_path / "base"), tmp_path, **settings)


@sweep
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", EXPERTS),
        ("llama4_text", EXPERTS),
        ("granitemoe", EXPERTS),
        ("gpt_neox", {"target_modules": ["query_key_value", "embed_out", "lm_head"]}),
    ],
)
def test_other_forms_of_storage(kind, settings, folder_of, tmp_path):
    assert_merges_as_peft(in_fp32(folder_of(kind), tmp_path / "base"), tmp_path, **settings)


def test_a_conv1d_is_known_by_its_class_and_not_by_the_flag(tmp_path):
    config = GPT2Config(
        n_embd=32, n_layer=1, n_head=2, vocab_size=64, bos_token_id=1, eos_token_id=2
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    assert_merges_as_peft(base, tmp_path, target_modules=["c_attn", "c_proj"], use_dora=True)
    other = peft.altered(tmp_path / "adapter", tmp_path / "other", fan_in_fan_out=False)
    again = peft.saved(peft.merged_view(base, other), tmp_path / "again")
    torch.testing.assert_close(*map(tiny.read_tensors, (again, tmp_path / "merged")))


@sweep
def test_the_names_of_transformers_4_are_found(family_of, tmp_path):
    base = family_of("qwen2_vl")
    peft.trained(base, new := tmp_path / "new", target_modules=["qkv", "v_proj"])

    def respell(tensors):
        pairs = ((k.replace("model.visual", "visual", 1), x) for k, x in tensors.items())
        return {k.replace("model.language_model", "model"): x for k, x in pairs}

    old = peft.altered(new, tmp_path / "old", respell)
    views = [peft.merged_view(base, x) for x in (new, old)]
    assert views[0].derived.keys() == views[1].derived.keys()
    assert all(np.array_equal(*(x.read(name) for x in views)) for name in views[0].derived)


@sweep
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_an_adapter_of_single_experts_merges_whatever_the_storage(family, family_of, tmp_path):
    base = in_fp32(family_of(family), tmp_path / "base")
    peft.trained(base, tmp_path / "first", target_modules=["q_proj"])
    before = peft.load(base).state_dict()
    name = next(x for x in before if x.endswith("experts.gate_up_proj"))
    width, hidden = before[name].shape[1] // 2, before[name].shape[2]
    a, b = torch.randn(4, hidden), torch.randn(width, 4)
    module = f"base_model.model.{name.removesuffix('gate_up_proj')}3.up_proj"
    added = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    targets = {"target_modules": ["3.up_proj"]}
    single = peft.altered(tmp_path / "first", tmp_path / "single", lambda _: added, **targets)
    after = peft.load(peft.saved(peft.merged_view(base, single), tmp_path / "merged")).state_dict()
    before[name][3, width:] += 3 * b @ a
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"trainable_token_indices": [4, 9]}, True),
        pytest.param({"target_modules": ["embed_tokens"]}, False, marks=sweep),
        pytest.param({"modules_to_save": ["lm_head"], "vocabulary": 280}, False, marks=sweep),
        pytest.param({"vocabulary": 280}, True, marks=sweep),
        pytest.param(
            {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [7]}}, False, marks=sweep
        ),
        pytest.param(
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True, marks=sweep
        ),
        pytest.param(
            {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, True, marks=sweep
        ),
    ],
)
def test_a_tied_model_computes_what_was_trained(settings, stays_tied, model_of, tmp_path):
    base = model_of("qwen2", dtype=torch.float32)
    model = peft.trained(base, tmp_path / "adapter", **settings)
    view = peft.merged_view(base, tmp_path / "adapter")
    ours = peft.load(peft.saved(view, tmp_path / "merged"))
    torch.testing.assert_close(peft.logits(ours), peft.logits(model), rtol=1e-4, atol=1e-4)
    assert view.config["tie_word_embeddings"] == stays_tied == ("lm_head.weight" not in view.specs)


def test_any_part_of_a_tensor_is_that_of_the_whole(model_of, adapter, monkeypatch):
    view, name = peft.merged_view(model_of(), adapter), "model.layers.1.mlp.up_proj.weight"
    whole = view.read(name)
    monkeypatch.setattr("qconvert.adapters.sums._VALUES_AT_ONCE", 1000)
    view = peft.merged_view(model_of(), adapter)
    assert np.array_equal(view.read(name), whole) and not view.largest_derived
    assert np.array_equal(view.read(name, 700, 9000), whole[700:9700])
    assert np.array_equal(view.read_rows(name, np.array([9, 2])), whole.reshape(256, -1)[[9, 2]])


def test_it_is_quantized_as_pefts_merged_model_and_verified_by_its_record(
    model_of, adapter, tmp_path
):
    base, output, theirs = model_of(), tmp_path / "out", tmp_path / "theirs"
    shutil.copytree(base, theirs)
    peft.attached(peft.load(base), adapter).merge_and_unload().bfloat16().save_pretrained(theirs)
    own = shutil.copytree(adapter, tmp_path / "private" / "tuned")
    report = qconvert.quantize(base, adapter=own, output=output, **PLAIN)
    assert report.verdict == "pass" and "adapter-merged" in tiny.by_code(report)
    view = peft.merged_view(base, own)
    for name, wanted in tiny.read_tensors(theirs).items():
        torch.testing.assert_close(read_tensor(view, name), wanted, rtol=2**-7, atol=1e-7)
        assert (read_tensor(view, name) != wanted).float().mean() < 1e-3
    card, record = (output / "README.md").read_text(), (output / "qconvert.json").read_text()
    assert "adapter: tuned" in card and "private" not in card + record

    def is_merged(**given):
        found = qconvert.verify(
            output, static=True, reference=given.pop("reference", base), **given
        )
        return found.reference is not None

    assert is_merged()
    own.rename(tmp_path / "gone")
    assert not is_merged() and is_merged(adapter=tmp_path / "gone")
    lost = qconvert.verify(output, samples=1, seq_len=16)
    assert lost.verdict == "incomplete" and "pass --adapter" in " ".join(lost.skipped)


@sweep
def test_verify_merges_into_the_reference_once(model_of, adapter, tmp_path):
    base, output, theirs = model_of(), tmp_path / "out", tmp_path / "theirs"
    shutil.copytree(base, theirs)
    peft.attached(peft.load(base), adapter).merge_and_unload().bfloat16().save_pretrained(theirs)
    qconvert.quantize(base, adapter=adapter, output=output, no_verify=True, **PLAIN)
    for reference in (None, in_fp32(base, tmp_path / "wide"), theirs):
        report = qconvert.verify(output, reference=reference)
        assert report.verdict == "pass"
        assert ("adapter-merged" in tiny.by_code(report)) == (reference != theirs)
    repaired = tmp_path / "repaired"
    assert qconvert.repair(output, target="sm120", tp=2, reference=base, output=repaired).reference
    assert qconvert.verify(repaired).verdict == "pass"
    (output / "qconvert.json").unlink()
    given = {"reference": base, "target": "sm120"}
    assert qconvert.verify(output, adapter=adapter, **given).verdict == "pass"
    assert qconvert.verify(output, **given).verdict == "fail"


@sweep
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "int8", "method": "refine"},
        {"scheme": "nvfp4", "kv_cache": "fp8"},
        {"scheme": "w4a16", "method": "gptq"},
        {"scheme": "none"},
    ],
)
def test_every_method_sees_the_untied_and_resized_model(options, model_of, tmp_path):
    base, output = model_of("qwen2"), tmp_path / "out"
    peft.trained(base, tmp_path / "a", 280, modules_to_save=["embed_tokens", "lm_head"])
    given = {"target": "sm120", **tiny.QUICK, **options}
    report = qconvert.quantize(base, adapter=tmp_path / "a", output=output, **given)
    assert report.verdict == "pass" and report.reference
    assert report.metrics["top1_agreement"] > 0.3  # a reference with a tied head would give 0
    assert tiny.read_tensors(output)["lm_head.weight"].shape == (280, 128)


@sweep
def test_a_source_in_fp8_is_decoded_first(checkpoint_of, adapter, tmp_path):
    source = checkpoint_of("fp8-block", kv_cache="none")
    report = qconvert.quantize(source, adapter=adapter, output=tmp_path / "out", **PLAIN)
    assert report.verdict == "pass"
    assert {"adapter-merged", "source-quantized"} <= tiny.by_code(report).keys()


@sweep
def test_merging_imports_no_torch(model_of, adapter, tmp_path):
    qconvert.plan(model_of(), **PLAIN)
    given = PLAIN | {"adapter": str(adapter), "output": str(tmp_path / "out"), "no_verify": True}
    code = f"import qconvert, sys; qconvert.quantize({str(model_of())!r}, **{given})"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_the_adapters_own_template_is_taken(model_of, adapter, tmp_path):
    own, output = peft.altered(adapter, tmp_path / "own"), tmp_path / "out"
    tiny.make_tokenizer(template := f"Note. {tiny.TEMPLATE}").save_pretrained(own)
    qconvert.quantize(model_of(), adapter=own, output=output, no_verify=True, **PLAIN)
    assert (output / "chat_template.jinja").read_text() == template
    assert qconvert.verify(output, static=True, reference=model_of()).verdict == "pass"
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"word{x}" for x in range(40)])
    tokenizer.save_pretrained(own)
    with pytest.raises(QconvertError, match="past the embedding"):
        qconvert.plan(model_of(), adapter=own, **PLAIN)


def without(end):
    return lambda tensors: {k: x for k, x in tensors.items() if not re.search(end, k)}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"r": 8}, "has the rank 4"),
        ({"r": "4"}, "no rank"),
        ({"alpha_pattern": {"(": 2}}, "pattern"),
        ({"use_dora": True}, "use_dora"),
        ({"target_modules": ["q_proj"]}, "target_modules leaves out"),
        ({"tensors": without(r"0.self_attn.q_proj.lora_B")}, "lacks its tensor for lora_B"),
        ({"tensors": without(r"layers\.1\.")}, "another base.*layers.1"),
        ({"tensors": lambda x: x | {f"{Q}.lora_E": torch.ones(4)}}, "q_proj.lora_E has no place"),
        ({"tensors": lambda x: x | {f"{Q}.lora_A.weight": torch.ones(4, 96)}}, "another base.*96"),
        (
            {"tensors": lambda x: x | {f"{Q}.lora_A.weight": torch.ones(4, 128) / 0}},
            "tuned holds NaN",
        ),
    ],
)
def test_what_cannot_be_merged_is_refused_by_its_key(change, said, model_of, adapter, tmp_path):
    broken = peft.altered(adapter, tmp_path / "tuned", **change)
    with pytest.raises(QconvertError, match=said):
        qconvert.quantize(model_of(), adapter=broken, output=tmp_path / "out", **PLAIN)
    assert [x.name for x in tmp_path.iterdir()] == ["tuned"]


def test_a_pickle_is_never_read(model_of, adapter, tmp_path):
    old = peft.altered(adapter, tmp_path / "old")
    (old / "adapter_model.safetensors").rename(old / "adapter_model.bin")
    with pytest.raises(QconvertError, match="never unpickles"):
        qconvert.plan(model_of(), adapter=old, **PLAIN)


def test_the_base_is_told_by_its_weights_and_not_by_its_name(model_of, adapter, tmp_path):
    def tune(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.05

    copy = in_fp32(model_of(), tmp_path / "renamed")
    assert "adapter-base-unconfirmed" not in tiny.by_code(
        qconvert.plan(copy, adapter=adapter, **PLAIN)
    )
    with pytest.raises(QconvertError, match=r"another base model.*weights are not these"):
        qconvert.plan(tiny.altered(model_of(), tmp_path / "model", tune), adapter=adapter, **PLAIN)
    moved = peft.altered(adapter, tmp_path / "moved", base_model_name_or_path="/no/such/base")
    report = qconvert.plan(copy, adapter=moved, **PLAIN)
    assert report.verdict == "pass" and "adapter-base-unconfirmed" in tiny.by_code(report)


def test_an_adapter_given_as_the_model_says_what_to_type(model_of, adapter, command, tmp_path):
    with_config = peft.altered(adapter, tmp_path / "with config")
    shutil.copy(model_of() / "config.json", with_config)
    for folder, word in ((adapter, adapter), (with_config, f"'{with_config}'")):
        result = command("quantize", folder, "--target", "h100")
        assert result.status == 2
        assert f"qconvert quantize {model_of()} --adapter {word}" in result.err


def test_work_and_the_cache_are_known_by_the_adapters_content(model_of, adapter, tmp_path):
    same, other = (peft.altered(adapter, tmp_path / f"{x}", lora_alpha=x) for x in (12, 13))
    copy = shutil.copytree(same, tmp_path / "copy")
    keys = [content(peft.merged_view(model_of(), x)) for x in (same, copy, other)]
    assert keys[0] == keys[1] != keys[2] != content(open_checkpoint(model_of()))


@sweep
def test_a_recipe_builds_anew_only_when_its_adapter_changes(model_of, adapter, tmp_path):
    own, runs = peft.altered(adapter, tmp_path / "own"), tmp_path / "runs"
    keys = {"format": 1, "model": str(model_of()), "adapter": "own", **PLAIN}
    (recipe := tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump(keys | {"target": ["sm120", "sm90"]})
    )

    def steps():
        qconvert.run(recipe, output=runs)
        jobs = json.loads((runs / "summary.json").read_text())["jobs"]
        assert all(x["report"]["verdict"] == "pass" for x in jobs)
        return [step for x in jobs for step in x["steps"] if step != "verify"]

    assert steps() == ["quantize", "copy"] and steps() == []
    config = own / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 6}))
    assert steps() == ["quantize", "copy"]
