"""Checkpoints that load, or seem to, and are not the model that the user thinks they are."""

import json
import shutil

import pytest
import tiny
import torch
from tiny import QUICK, TEMPLATE, altered, by_code, foreign, read_tensors

import qconvert
from qconvert.findings import Finding
from qconvert.reports.report import Report, conclude

L = "model.layers.1"
DOWN = f"{L}.mlp.down_proj"
WITH_TOOLS = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "[{{ m.role }}]{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SWAP = "{{ {'user': 'assistant', 'assistant': 'user'}.get(m.role, m.role) }}"


def errors(folder, **options):
    report = qconvert.verify(folder, **({"static": True} | options))
    return {x.code: x for x in report.findings if x.severity == "error"}


def with_template(folder, copy, template):
    (shutil.copytree(folder, copy) / "chat_template.jinja").write_text(template)
    return copy


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("in messages", "in messages if m.role != 'system'", "the system turn"),
        ("in messages", "in messages if m.role != 'tool'", "a tool's result"),
        ("in messages", "in messages[-3:]", "a user's turn"),
        ("in messages", "in messages | reverse", "another order"),
        ("{{ m.role }}", SWAP, "the user's turn as the assistant's"),
        ("{{ m.role }}", "{{ 'assistant' if loop.first else m.role }}", "the other role"),
        ("{{ m.role }}", "{{ 'assistant' if loop.last else m.role }}", "the other role"),
        ("[assistant]", "[assistant]{{ eos_token }}", "ends the prompt with '</s>'"),
        ("{{ bos_token }}", "{{ bos_token * 2 }}", "'<s>' twice"),
        ("{{ bos_token }}", "{{ bos_token }}[system]You are an assistant.", None),
        ("{{ m.role }}", "{{ m.role | replace('system', 'user') }}", "system's turn as the user's"),
        ("{{ m.role }}", "", "does not tell"),
        ("m.content", "m.content[:30]", "a user's turn"),
        ("if tools", "if false", "the tools"),
        ("if m.tool_calls", "if false", "a tool call"),
        ("if add_generation_prompt", "if false", "the generation prompt"),
        ("[assistant]", "[user]", "opens a user's turn"),
        ("{{ eos_token }}", "", "'</s>'"),
        ("{{ bos_token }}", "", "'<s>'"),
        ("{{ bos_token }}", "{{ 'a' * 10**11 }}", "fails on"),
        ("[{{ m.role }}]", "### {{ m.role | title }}:\n", None),
        ("{{ bos_token }}", "{{ bos_token }}[system]It is {{ strftime_now('%Y') }}.", None),
        ("{{ m.content }}", "{% generation %}{{ m.content | trim }}{% endgeneration %}", None),
        ("{{ m.role }}", "{{ m.role | replace('user', 'human') }}", None),
    ],
)
def test_a_template_may_be_reworded_but_must_say_the_same(model_of, tmp_path, old, new, fault):
    original = with_template(model_of(), tmp_path / "original", WITH_TOOLS)
    ours = with_template(original, tmp_path / "ours", WITH_TOOLS.replace(old, new))
    (finding,) = qconvert.verify(ours, reference=original, static=True).findings
    assert (finding.code, finding.severity) == (
        "tokenizer-differs",
        "error" if fault else "warning",
    )
    assert (fault or "worded otherwise") in finding.message


@pytest.mark.parametrize(
    ("code", "verdict"), [("platform-kernel-wrong", "incomplete"), ("loss-large", "pass")]
)
def test_a_doubt_about_the_serving_machine_is_no_pass(code, verdict):
    report = Report(findings=[Finding(code, "warning", "here", "what", "how")])
    assert conclude(report, complete=True, strict=False).verdict == verdict


def test_a_lost_template_for_tools_fails(model_of, tmp_path):
    original = with_template(model_of(), tmp_path / "original", TEMPLATE)
    (original / "additional_chat_templates").mkdir()
    (original / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    assert "the tools" in errors(model_of(), reference=original)["tokenizer-differs"].message


@pytest.mark.parametrize(
    ("added", "fails"),
    [
        ({"pad_token": "[PAD]"}, True),
        ({"extra_special_tokens": ["<|tool_call|>"]}, True),
        ({"extra_special_tokens": ["<image_soft_token>"]}, False),  # as Gemma 3 1B has
    ],
)
def test_every_token_needs_a_row(model_of, tmp_path, added, fails):
    original, tokenizer = model_of(vocab_size=259), tiny.make_tokenizer()
    tokenizer.add_special_tokens(added)
    tokenizer.save_pretrained(ours := shutil.copytree(original, tmp_path / "ours"))
    for reference in (None, original, ours):
        assert list(errors(ours, reference=reference)) == ["tokenizer-differs"] * fails


def test_a_token_that_transformers_would_append_needs_a_row_too(model_of, tmp_path):
    path = shutil.copytree(model_of(vocab_size=259), tmp_path / "ours") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": "[PAD]"}))
    assert "'[PAD]' as token 259" in errors(path.parent)["tokenizer-differs"].message


def declare(**declared):
    return lambda config: config.update(quantization_config=declared)


@pytest.fixture(scope="module")
def uncompressed(checkpoint_of, model_of, tmp_path_factory):
    def thaw(tensors):
        tensors |= read_tensors(model_of())
        tensors[f"{DOWN}.weight_zero_point"] = torch.zeros(128, 1, dtype=torch.float8_e4m3fn)

    def say_so(config):
        config["quantization_config"] |= {"format": "dense", "quantization_status": "frozen"}

    return foreign(altered(checkpoint_of(), tmp_path_factory.mktemp("dense") / "it", thaw, say_so))


@pytest.mark.parametrize("method", [None, "bitsandbytes", "gptq", "fp8"])
def test_a_config_over_16_bit_weights_fails_and_is_no_bar_to_quantizing(
    model_of, checkpoint_of, uncompressed, tmp_path, method
):
    stale = declare(quant_method=method, activation_scheme="dynamic")
    source = altered(model_of(), tmp_path / "stale", config=stale) if method else uncompressed
    assert "declared-but-unquantized" in errors(source)
    options = {
        "target": "sm120",
        "kv_cache": "none",
        "no_verify": method != "bitsandbytes",
        **QUICK,
    }
    assert qconvert.quantize(source, output=tmp_path / "out", **options).verdict == "pass"
    for file in ("model.safetensors", "config.json"):
        made, expected = (x / file for x in (tmp_path / "out", checkpoint_of(kv_cache="none")))
        assert made.read_bytes() == expected.read_bytes()


def test_codes_that_were_cast_to_16_bits_are_no_source(checkpoint_of, tmp_path):
    cast = altered(
        checkpoint_of(), tmp_path / "a", lambda t: t.update({k: t[k].bfloat16() for k in t})
    )
    with pytest.raises(qconvert.QconvertError, match="codes that were cast"):
        qconvert.plan(cast, target="sm120")


def test_a_config_of_another_kind_than_the_codes_fails(checkpoint_of, model_of, tmp_path):
    def pack(tensors):
        for name in [x for x in tensors if x.endswith("_proj.weight")]:
            tensors[name.replace(".weight", ".qweight")] = tensors.pop(name).view(torch.int32)

    packed = altered(model_of(), tmp_path / "a", pack)
    assert "quantized-but-undeclared" in errors(packed)
    assert not errors(altered(packed, tmp_path / "b", config=declare(quant_method="gptq-bitblas")))
    other = altered(checkpoint_of(), tmp_path / "c", config=declare(quant_method="gptq"))
    assert "qweight" in errors(other)["config-invalid"].message


def test_a_family_that_is_not_known_may_hold_what_it_likes_but_leftovers(checkpoint_of, tmp_path):
    def add(tensors):
        tensors |= {f"{L}.{x}": torch.ones(1) for x in ("layer_scalar", "fc1_smooth_scale")}

    new = altered(checkpoint_of(), tmp_path / "a", add, lambda c: c.update(model_type="llama9"))
    finding = errors(new)["tensor-unexpected"]
    assert (finding.where, finding.count) == (f"{L}.fc1_smooth_scale", 1)


def test_an_enum_in_a_recipe_is_read_as_its_value_and_no_other_tag_is(model_of, tmp_path):
    def plan(kind):
        path = tmp_path / "recipe.yaml"
        path.write_text(
            "a_stage: {b_modifiers: {QuantizationModifier: {config_groups: {g: {"
            f"weights: {{strategy: channel, type: !!python/object/apply:{kind}}}, "
            "input_activations: {strategy: token, dynamic: true, type: float}}}}}}"
        )
        return qconvert.plan(model_of(), target="h100", method=path)

    enum = "compressed_tensors.quantization.quant_args.QuantizationType"
    assert plan(f"{enum} [float]").plan["scheme"] == "fp8-dynamic"
    for kind in (f"{enum} []", f"os.mkdir ['{tmp_path}/made']"):
        with pytest.raises(qconvert.QconvertError, match="not valid YAML"):
            plan(kind)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("method", "size", "sign"),
    [("nearest", 0.012, "explains the rest"), ("refine", 0.03, "times what nearest")],
)
def test_an_adapter_that_was_never_merged_is_found_below_the_noise(
    model_of, checkpoint_of, tmp_path, method, size, sign
):
    def merge(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in sorted(x for x in tensors if x.endswith("_proj.weight")):
            b, a = (torch.randn(side, 2, generator=generator) for side in tensors[name].shape)
            tensors[name] += size * tensors[name].float().std() * b @ a.T

    tuned = altered(model_of(), tmp_path / "tuned", merge)
    base = altered(checkpoint_of(method=method, kv_cache="none"), tmp_path / "base")
    (finding,) = errors(foreign(base), reference=tuned, static=False, **QUICK).values()
    assert (finding.code, sign in finding.message) == ("weight-damaged", True)


def test_heads_that_are_copies_of_each_other_are_no_adapter(model_of, tmp_path):
    def repeat(tensors):
        for name in (x for x in tensors if x.endswith("q_proj.weight")):
            tensors[name] = tensors[name][:32].repeat(4, 1)

    source = altered(model_of(), tmp_path / "source", repeat)
    report = qconvert.quantize(source, output=tmp_path / "out", target="sm120", **QUICK)
    assert report.verdict == "pass"


@pytest.mark.parametrize("factor", [0.97, 1.04])
def test_the_luck_of_a_kv_scale_under_a_large_key_bias_is_no_damage(model_of, tmp_path, factor):
    def bias(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"][[15, 31, 47, 63]] = 130

    source = altered(model_of(), tmp_path / "source", bias)
    options = {"target": "sm120", "kv_cache": "fp8", "no_verify": True, **QUICK}
    qconvert.quantize(source, output=tmp_path / "out", **options)
    name = "model.layers.0.self_attn.k_scale"
    other = altered(tmp_path / "out", tmp_path / "other", lambda t: t[name].mul_(factor))
    report = qconvert.verify(other, **QUICK)
    (scores,) = (x for x in report.layers if x["kind"] == "scores" and ".0." in x["name"])
    assert scores["error"] == pytest.approx(scores["yardstick"], rel=0.1)
    assert "layer-damaged" not in by_code(report)


@pytest.mark.parametrize(
    ("setting", "fails"),
    [({"temperature": 0.7}, False), ({"temperature": 7}, True), ({"max_new_tokens": 128}, True)],
)
def test_a_new_default_that_ruins_replies_fails(model_of, tmp_path, setting, fails):
    path = shutil.copytree(model_of(), tmp_path / "ours") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    assert list(errors(path.parent, reference=model_of())) == ["generation-changed"] * fails
