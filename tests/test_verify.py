import json
import shutil

import pytest
import tiny
import torch
from tiny import QUICK, altered, by_code

import qconvert
from qconvert.checks import replies
from qconvert.checks.forward import generation
from qconvert.formats import nvfp4
from qconvert.runtime.generation import Replies

L = "model.layers.1"
DOWN = f"{L}.mlp.down_proj"
UP = f"{L}.mlp.up_proj"
EMBED = "model.embed_tokens"
K_SCALE = f"{L}.self_attn.k_scale"


def verify(folder, **options):
    return qconvert.verify(folder, **(QUICK | options))


def set_first(name, value):
    return lambda tensors: tensors[name].view(-1)[:1].fill_(value)


def set_byte(name, value):
    return lambda tensors: tensors[name].view(torch.uint8).view(-1)[-1:].fill_(value)


def times(name, factor):
    return lambda tensors: tensors[name].mul_(factor)


def drop(name):
    return lambda tensors: tensors.pop(name)


def replace(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name]).contiguous()})


def rename(name, new):
    return lambda tensors: tensors.update({new: tensors.pop(name)})


def add(name):
    return lambda tensors: tensors.update({name: torch.ones(1)})


STATIC_FAULTS = [
    ("fp8-dynamic", set_first, f"{DOWN}.weight_scale", torch.nan, "scale-not-finite"),
    ("int8", set_first, f"{DOWN}.weight_scale", torch.inf, "scale-not-finite"),
    ("int8", set_first, f"{DOWN}.weight_scale", 0, "scale-not-positive"),
    ("nvfp4", set_byte, f"{DOWN}.weight_scale", 0x7F, "scale-not-finite"),
    ("nvfp4", set_byte, f"{DOWN}.weight_scale", 0xFF, "scale-not-finite"),
    ("nvfp4", set_byte, f"{DOWN}.weight_scale", 0xB0, "scale-not-positive"),
    ("nvfp4", set_byte, f"{DOWN}.weight_scale", 0, "scale-not-positive"),
    ("nvfp4", set_first, f"{DOWN}.input_global_scale", 0, "scale-not-positive"),
    ("nvfp4", set_first, f"{DOWN}.input_global_scale", 1e20, "scale-implausible"),
    ("nvfp4", times, f"{UP}.weight_global_scale", 0.5, "fused-scale-mismatch"),
    ("int8", set_first, K_SCALE, 0, "scale-not-positive"),
    ("int8", rename, K_SCALE, f"{L}.self_attn.key_scale", "kv-scale-missing"),
    ("int8", replace, K_SCALE, lambda x: x.repeat(2), "tensor-shape"),
    ("int8", drop, f"{DOWN}.weight_scale", None, "scale-missing"),
    ("nvfp4", drop, f"{UP}.input_global_scale", None, "scale-missing"),
    ("fp8-dynamic", replace, f"{DOWN}.weight", lambda x: x.bfloat16(), "declared-but-unquantized"),
    ("fp8-dynamic", replace, f"{DOWN}.weight", lambda x: x.view(torch.int8), "tensor-dtype"),
    ("int8", replace, f"{DOWN}.weight_scale", lambda x: x.T, "tensor-shape"),
    ("int8", replace, f"{DOWN}.weight", lambda x: x[:, :240], "tensor-shape"),
    ("int8", drop, f"{DOWN}.weight", None, "tensor-missing"),
    ("int8", drop, f"{DOWN}.bias", None, "tensor-missing"),
    ("int8", drop, "model.norm.weight", None, "tensor-missing"),
    ("int8", drop, "lm_head.weight", None, "tensor-missing"),
    ("int8", add, f"{DOWN}.input_scale", None, "tensor-unexpected"),
]


@pytest.mark.parametrize(("scheme", "fault", "name", "value", "code"), STATIC_FAULTS)
def test_static_faults_fail_with_the_tensors_name(
    checkpoint_of, tmp_path, scheme, fault, name, value, code
):
    change = fault(name) if value is None else fault(name, value)
    report = verify(altered(checkpoint_of(scheme), tmp_path / "bad", change), static=True)
    assert (report.verdict, report.serve_command) == ("fail", None)
    assert (by_code(report)[code].where, by_code(report)[code].severity) == (name, "error")


def quantization(**changes):
    return lambda config: config["quantization_config"].update(changes)


def weights(**changes):
    return lambda c: c["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (quantization(ignore=["lm_head", DOWN]), "quantized-but-undeclared"),
        (quantization(ignore=[f"{L}.self_attn.qkv_proj"]), "quantized-but-undeclared"),
        (quantization(ignore=["re:.*k_proj$"]), "fused-scheme-mismatch"),
        (lambda config: config.pop("quantization_config"), "quantized-but-undeclared"),
        (lambda config: config.update(intermediate_size=240), "tensor-shape"),
        (lambda config: config.update(num_hidden_layers=3), "tensor-missing"),
        (lambda config: config.update(num_hidden_layers=1), "tensor-unexpected"),
        (lambda config: config.update(vocab_size=300), "tensor-shape"),
        (quantization(ignore=["re:("]), "config-invalid"),
        (quantization(ignore="lm_head"), "config-invalid"),
        (quantization(format="dense"), "config-invalid"),
        (quantization(kv_cache_scheme={"num_bits": 8, "type": "float"}), "config-invalid"),
        (weights(unheard_of=1), "config-invalid"),
        (weights(type="int"), "config-invalid"),
        (weights(strategy="tensor_group", group_size=32), "config-invalid"),
    ],
)
def test_config_faults_fail(checkpoint_of, tmp_path, change, code):
    report = verify(altered(checkpoint_of(), tmp_path / "bad", config=change), static=True)
    assert report.verdict == "fail"
    assert code in by_code(report)


def swap_nibbles(packed):
    return packed << 4 | packed >> 4


@pytest.mark.parametrize(
    ("scheme", "change", "code", "where"),
    [
        ("fp8-dynamic", set_byte(f"{DOWN}.weight", 0x7F), "weight-not-finite", f"{DOWN}.weight"),
        (
            "int8",
            replace("model.norm.weight", lambda x: x[:9]),
            "tensor-shape",
            "model.norm.weight",
        ),
        ("int8", add(f"{DOWN}.output_scale"), "tensor-unexpected", f"{DOWN}.output_scale"),
        ("int8", lambda t: t[f"{EMBED}.weight"][-1].zero_(), "layer-damaged", EMBED),
        ("int8", times(f"{DOWN}.weight_scale", 1.25), "layer-damaged", f"{DOWN}.weight_scale"),
        (
            "nvfp4",
            times(f"{DOWN}.weight_global_scale", 0.5),
            "layer-damaged",
            f"{DOWN}.weight_global_scale",
        ),
        (
            "nvfp4",
            times(f"{DOWN}.input_global_scale", 64),
            "layer-damaged",
            f"{DOWN}.input_global_scale",
        ),
        ("nvfp4a16", replace(f"{UP}.weight_packed", swap_nibbles), "layer-damaged", UP),
        ("int8", times(f"{L}.self_attn.v_scale", 0.01), "layer-damaged", f"{L}.self_attn.v_scale"),
        ("int8", times("model.norm.weight", 0), "layer-damaged", "model.norm.weight"),
        ("int8", times("lm_head.weight", 1.1), "layer-damaged", "lm_head"),
        ("int8", times("model.embed_tokens.weight", 2), "layer-damaged", "model.embed_tokens"),
        ("int8", times("lm_head.weight", 0), "reply-token-zero", "lm_head"),
        ("int8", set_first(f"{UP}.weight_scale", 3e38), "output-not-finite", L),
    ],
)
def test_faults_that_need_a_run_name_the_first_layer(
    checkpoint_of, tmp_path, scheme, change, code, where
):
    report = verify(altered(checkpoint_of(scheme), tmp_path / "bad", change))
    assert report.verdict == "fail"
    assert (by_code(report)[code].where, by_code(report)[code].count > 0) == (where, True)
    if code == "layer-damaged":
        assert by_code(report)[code].count == 1  # later layers are not blamed for it


def test_a_changed_rope_base_is_caught(checkpoint_of, tmp_path):
    def change(config):
        config["rope_parameters"]["rope_theta"] = 50

    report = verify(altered(checkpoint_of(), tmp_path / "bad", config=change))
    assert by_code(report)["config-changed"].where == "rope_theta"


def test_fp16_overflow_fails_only_where_fp16_is_served(checkpoint_of, tmp_path):
    def rebalance(tensors):  # the same function, with a huge activation in the middle
        tensors[f"{UP}.weight_scale"] *= 2.0**20
        tensors[f"{UP}.bias"] *= 2.0**20
        tensors[f"{DOWN}.weight_scale"] /= 2.0**20

    folder = altered(checkpoint_of("int8", "sm80", kv_cache="none"), tmp_path / "wide", rebalance)
    assert verify(folder).verdict == "pass"
    for options in ({"dtype": "float16"}, {"target": "sm75", "no_reference": True}):
        finding = by_code(verify(folder, **options))["output-not-finite"]
        assert (finding.where, "bfloat16" in finding.fix) == (L, True)


def test_the_servers_choice_of_global_scale_is_the_one_that_runs(checkpoint_of, tmp_path):
    """Decoded alone, each tensor would give the same result as before."""
    name = f"{UP}.input_global_scale"
    report = verify(altered(checkpoint_of("nvfp4"), tmp_path / "bad", times(name, 2.0**-12)))
    assert report.metrics == verify(checkpoint_of("nvfp4")).metrics
    assert by_code(report)["fused-scale-mismatch"].severity == "warning"


def test_each_setting_of_the_server_changes_the_arithmetic(checkpoint_of):
    def kl(**options):
        return verify(checkpoint_of(), dtype="float32", **options).metrics["kl_mean"]

    sixteen_bit_cache = kl(kv_cache_dtype="bfloat16")
    assert kl(kv_cache_dtype="bfloat16", target="sm80") < sixteen_bit_cache  # weights only
    assert sixteen_bit_cache < kl(target="gfx942") < kl()  # the cache, then queries too
    assert kl(kv_cache_dtype="bfloat16", tp=2) != sixteen_bit_cache


def test_an_unquantized_model_equals_itself_until_its_cache_is_fp8(model_of):
    def check(**options):
        return verify(model_of(), reference=model_of(), **options)

    same = check()
    assert (same.verdict, same.metrics["kl_mean"], same.metrics["top1_agreement"]) == ("pass", 0, 1)
    e4m3, e5m2 = (check(kv_cache_dtype=kind) for kind in ("fp8", "fp8_e5m2"))
    assert 0 < e4m3.metrics["kl_mean"] < e5m2.metrics["kl_mean"]
    assert "kv-scale-uncalibrated" in by_code(e4m3)


def test_metrics_equal_a_direct_computation(model_of, tmp_path):
    from transformers import AutoModelForCausalLM

    other = altered(model_of(), tmp_path / "other", times(f"{DOWN}.weight", 1.5))
    text = "More than one chunk of positions. " * 6
    (tmp_path / "data.json").write_text(f'["{text}"]')
    options = {"data": tmp_path / "data.json", "dtype": "float32", "seq_len": 512}
    metrics = verify(other, reference=model_of(), **options).metrics

    ids = torch.tensor([tiny.make_tokenizer().encode(text)])
    p, q = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids, labels=ids)
        for folder in (model_of(), other)
    )
    distributions = [torch.distributions.Categorical(logits=x.logits) for x in (p, q)]
    expected = {
        "kl_mean": torch.distributions.kl_divergence(*distributions).mean(),
        "top1_agreement": (p.logits.argmax(2) == q.logits.argmax(2)).float().mean(),
        "perplexity": q.loss.exp(),
        "reference_perplexity": p.loss.exp(),
        "tokens": torch.tensor(len(text)),
    }
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(value.item(), rel=1e-4)


def test_one_fault_in_every_layer_is_one_finding(checkpoint_of, tmp_path):
    def change(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            del tensors[name]

    (finding,) = verify(altered(checkpoint_of(), tmp_path / "bad", change)).findings
    assert (finding.code, finding.count, len(finding.also)) == ("scale-missing", 14, 13)


def test_harmless_oddities_pass(checkpoint_of, tmp_path):
    def change(tensors):
        tensors[f"{DOWN}.weight_packed"][0, :8] = nvfp4.pack(torch.zeros(1, 16))
        tensors[f"{DOWN}.weight_scale"].view(torch.uint8)[0, 0] = 0
        rename(K_SCALE, f"{L}.self_attn.k_proj.k_scale")(tensors)

    report = verify(altered(checkpoint_of("nvfp4"), tmp_path / "odd", change), static=True)
    assert (report.verdict, report.findings) == ("pass", [])


def test_warnings_fail_only_under_strict(checkpoint_of, tmp_path):
    folder = altered(checkpoint_of(), tmp_path / "odd", config=quantization(kv_cache_scheme=None))
    assert list(by_code(verify(folder, static=True))) == ["kv-scale-unused"]
    assert [verify(folder, static=True, strict=x).verdict for x in (False, True)] == [
        "pass",
        "fail",
    ]


def test_what_was_not_checked_is_incomplete_unless_asked_for(checkpoint_of, tmp_path):
    foreign = shutil.copytree(checkpoint_of(), tmp_path / "foreign")
    (foreign / "qconvert.json").unlink()
    report = verify(foreign)
    assert (report.verdict, report.serve_command) == ("incomplete", None)
    assert "--reference" in report.skipped[0]
    assert (report.targets["sm90"], report.targets["gfx90a"]) == ("runs", "will not run")
    assert verify(foreign, no_reference=True).verdict == "pass"

    unknown = quantization(quant_method="a-later-format")
    cases = (unknown, ["server-fault"]), (weights(symmetric=False), [])  # vLLM lacks the first too
    for number, (change, also) in enumerate(cases):
        report = verify(altered(checkpoint_of(), tmp_path / str(number), config=change))
        assert (report.verdict, list(by_code(report))) == ("incomplete", ["format-unknown", *also])


def test_a_lost_tokenizer_fails(checkpoint_of, tmp_path):
    folder = shutil.copytree(
        checkpoint_of(), tmp_path / "bare", ignore=shutil.ignore_patterns("tok*")
    )
    assert ("file-missing", "error") in {(x.code, x.severity) for x in verify(folder).findings}
    assert by_code(verify(folder, static=True))["file-missing"].severity == "warning"


def test_another_model_is_not_taken_for_the_reference(checkpoint_of, model_of):
    with pytest.raises(qconvert.QconvertError, match="another model"):
        verify(checkpoint_of(), reference=model_of(num_hidden_layers=1))
    with pytest.raises(qconvert.QconvertError, match="already quantized"):
        verify(checkpoint_of(), reference=checkpoint_of())


SOUND = list(range(5, 5 + replies.REPLY_TOKENS))
LOOP = [9, 8, *[3, 4] * (replies.REPLY_TOKENS // 2 - 1)]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([SOUND] * 6, None, []),
        ([LOOP] * 6, [LOOP] * 6, [("reference-degenerate", "warning")]),
        ([LOOP] + [SOUND] * 5, [SOUND] * 6, [("reply-loop", "warning")]),
        ([LOOP] * 6, [SOUND] * 6, [("reply-loop", "error")]),
        ([[]] * 6, [SOUND] * 6, [("reply-empty", "error")]),
        ([[7, 0, 0, 0, 0]] * 6, [SOUND] * 6, [("reply-token-zero", "error")]),
    ],
)
def test_replies_count_only_where_the_reference_behaves(
    checkpoint_of, monkeypatch, ours, theirs, expected
):
    monkeypatch.setenv("QCONVERT_CACHE_GB", "0")
    monkeypatch.setattr("qconvert.thresholds.SMALL_KL", 0)
    scripted = iter([ours, theirs or ours])
    monkeypatch.setattr(generation, "generate", lambda *_: Replies(next(scripted), None))
    assert [(x.code, x.severity) for x in verify(checkpoint_of()).findings] == expected


def test_loops_do_not_fail_what_predicts_as_the_reference_does(checkpoint_of, monkeypatch):
    monkeypatch.setenv("QCONVERT_CACHE_GB", "0")
    scripted = iter([[LOOP] * 6, [SOUND] * 6])
    monkeypatch.setattr(generation, "generate", lambda *_: Replies(next(scripted), None))
    found = [(x.code, x.severity) for x in verify(checkpoint_of()).findings]
    assert found == [("reply-loop", "warning")]


@pytest.mark.parametrize(("skill", "severity"), [("good", "error"), ("chance", "warning")])
def test_one_run_of_token_zero_fails_a_trained_model(skill, severity):
    ours = [[7, 0, 0, 0, 0], SOUND, SOUND]
    (finding,) = replies.check_replies("abc", ours, [SOUND] * 3, None, skill)
    assert (finding.code, finding.severity) == ("reply-token-zero", severity)


def test_loops_fail_without_a_reference_only_if_the_model_also_predicts_poorly():
    def severities(skill):
        return {x.severity for x in replies.check_replies("abc", [LOOP] * 3, None, None, skill)}

    assert [severities(skill) for skill in ("good", "poor")] == [{"warning"}, {"error"}]


@pytest.mark.parametrize("factor", [0, 8])
def test_flat_or_confidently_wrong_logits_fail_without_a_reference(checkpoint_of, tmp_path, factor):
    bad = altered(checkpoint_of(), tmp_path / "bad", times("model.norm.weight", factor))
    assert "output-collapse" in by_code(verify(bad, no_reference=True))


def test_a_stored_head_is_used_even_if_the_config_ties_it(model_of, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = torch.zeros_like(tensors["model.embed_tokens.weight"])

    bad = altered(model_of("qwen2"), tmp_path / "bad", add_head)
    assert by_code(verify(bad, reference=model_of("qwen2")))["layer-damaged"].where == "lm_head"


def test_a_wrong_tokenizer_and_a_lost_template_fail(checkpoint_of, tmp_path):
    bad = shutil.copytree(checkpoint_of(), tmp_path / "bad")
    (bad / "chat_template.jinja").unlink()
    content = json.loads((bad / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    (bad / "tokenizer.json").write_text(json.dumps(content))
    errors = {x.code for x in verify(bad).findings if x.severity == "error"}
    assert errors == {"file-missing", "tokenizer-differs"}


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {"dtype": "float16"}), ("llama", {"dtype": "bfloat16", "target": "t4"})],
)
def test_types_that_vllm_refuses_fail(model_of, family, options):
    assert list(by_code(verify(model_of(family), static=True, **options))) == ["dtype-unsupported"]


def test_scales_for_each_head_run_only_where_vllm_takes_them(checkpoint_of, tmp_path):
    def per_head(tensors):
        for name in tensors:
            if name.endswith((".q_scale", ".k_scale", ".v_scale")):
                tensors[name] = tensors[name].repeat(4 if ".q_" in name else 2, 1, 1)

    def declare(config):
        config["quantization_config"]["kv_cache_scheme"]["strategy"] = "attn_head"

    folder = altered(checkpoint_of(), tmp_path / "heads", per_head, declare)
    assert verify(folder, target="sm90").metrics == verify(checkpoint_of(), target="sm90").metrics
    assert list(by_code(verify(folder))) == ["kv-cache-unsupported"]


def test_a_tokenizer_with_code_of_its_own_needs_consent_and_is_not_damaged(checkpoint_of, tmp_path):
    custom = altered(checkpoint_of(), tmp_path / "custom")
    (custom / "own.py").write_text("raise SystemExit('it was run')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (custom / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(qconvert.QconvertError, match="pass --trust-remote-code"):
        qconvert.verify(custom, no_reference=True)
