import json
from itertools import product

import pytest
import tiny
import torch
from marks import swept
from tiny import QUICK, by_code, read_config, read_tensors
from transformers import AutoModelForCausalLM, DynamicCache

import qconvert
from qconvert.calibration import ranges
from qconvert.checkpoint.output import write

L = "model.layers.1"
SCHEMES = ["int8", "fp8-dynamic", "nvfp4", "nvfp4a16"]


def quantize(source, output, target="sm120", **options):
    return qconvert.quantize(source, output=output, target=target, **(QUICK | options))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [  # without --sweep, each family gets one scheme, in turn
        pytest.param(family, x, marks=[pytest.mark.sweep] * (x != SCHEMES[at % len(SCHEMES)]))
        for (at, family), x in product(enumerate(tiny.FAMILIES), SCHEMES)
    ],
)
def test_every_family_passes_in_every_scheme_padded_for_two_ranks(
    model_of, tmp_path, family, scheme
):
    source = model_of(family, intermediate_size=200)
    method = "refine" if family == "phi3" else "auto"  # which would not pad its fused MLP
    report = quantize(source, tmp_path / "out", "sm100", scheme=scheme, tp=2, method=method)
    assert report.verdict == "pass", report.findings
    assert 0 < report.metrics["kl_mean"] < (0.1 if "nvfp4" in scheme else 0.01)
    assert read_config(tmp_path / "out")["intermediate_size"] == (256 if "nvfp4" in scheme else 224)
    assert "--tensor-parallel-size 2" in report.serve_command


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int8", {"weight": (torch.int8, 128, 256), "weight_scale": (torch.float32, 128, 1)}),
        (
            "fp8-dynamic",
            {"weight": (torch.float8_e4m3fn, 128, 256), "weight_scale": (torch.float32, 128, 1)},
        ),
        (
            "nvfp4",
            {
                "weight_packed": (torch.uint8, 128, 128),
                "weight_scale": (torch.float8_e4m3fn, 128, 16),
                "weight_global_scale": (torch.float32, 1),
                "input_global_scale": (torch.float32, 1),
            },
        ),
    ],
)
def test_tensors_on_disk(checkpoint_of, scheme, expected):
    prefix = f"{L}.mlp.down_proj."
    tensors = read_tensors(checkpoint_of(scheme)).items()
    found = {
        k.removeprefix(prefix): (v.dtype, *v.shape) for k, v in tensors if k.startswith(prefix)
    }
    assert found == expected | {"bias": (torch.bfloat16, 128)}


def test_a_fused_group_shares_its_global_scales(model_of, checkpoint_of):
    source, refined = read_tensors(model_of()), read_tensors(checkpoint_of("nvfp4"))
    tensors = read_tensors(checkpoint_of("nvfp4", method="nearest"))
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        amax = max(source[f"{L}.{part}_proj.weight"].abs().max().item() for part in group)
        for part in group:
            assert tensors[f"{L}.{part}_proj.weight_global_scale"] == pytest.approx(2688 / amax)
        for made, kind in product((tensors, refined), ("input", "weight")):
            assert len({made[f"{L}.{x}_proj.{kind}_global_scale"].item() for x in group}) == 1


def test_kv_scales_cover_the_cache_with_headroom_and_never_see_padding(tmp_path):
    source = tiny.make_model(tmp_path / "model", "qwen3", torch.float32)
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.enable_padding(length=64)  # as some tokenizer.json files do
    tokenizer.backend_tokenizer.save(str(source / "tokenizer.json"))
    texts = ["hi", "a much longer row"]
    (tmp_path / "rows.json").write_text(json.dumps(texts))
    quantize(source, tmp_path / "out", calibration=tmp_path / "rows.json", no_verify=True)

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    caches = [DynamicCache() for _ in texts]
    for text, cache in zip(texts, caches, strict=True):
        model(torch.tensor([tiny.make_tokenizer().encode(text)]), past_key_values=cache)
    tensors = read_tensors(tmp_path / "out")
    for name, stored in (("k_scale", "keys"), ("v_scale", "values")):
        amax = max(getattr(cache.layers[1], stored).abs().max().item() for cache in caches)
        covered = tensors[f"{L}.self_attn.{name}"].item() * 448
        assert covered == pytest.approx(amax * ranges.KV_HEADROOM, rel=0.02)
    assert tensors[f"{L}.self_attn.q_scale"].shape == (1,)
    assert ranges.KV_HEADROOM >= 1.5


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma2"])
def test_padding_alone_leaves_the_logits_unchanged(model_of, tmp_path, family):
    source = model_of(family, intermediate_size=203)
    ignore = ["*.mlp.*"]  # so the MLPs are padded for the split, and nothing else
    settings = {"method": "nearest", "kv_cache": "none", "no_verify": True}
    quantize(source, tmp_path / "out", tp=4, ignore=ignore, **settings)
    padded = {k: v for k, v in read_tensors(tmp_path / "out").items() if ".mlp." in k}
    both = tiny.altered(
        source,
        tmp_path / "padded",
        lambda tensors: tensors.update(padded),
        lambda config: config.update(intermediate_size=204),
    )
    ids = torch.tensor([tiny.sample_ids()])
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)(ids).logits
        for folder in (source, both)
    )
    torch.testing.assert_close(after, before, atol=1e-6, rtol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zero_rows_blocks_and_inputs_get_sound_scales(model_of, tmp_path, scheme):
    def zero(tensors):
        tensors[f"{L}.input_layernorm.weight"].zero_()  # so q, k and v see and give only zeros
        for part in ("q", "k", "v"):
            tensors[f"{L}.self_attn.{part}_proj.bias"].zero_()
        tensors[f"{L}.mlp.down_proj.weight"].zero_()
        tensors[f"{L}.mlp.up_proj.weight"][3] = 0
        tensors[f"{L}.mlp.up_proj.weight"][:, :16] = 0

    source = tiny.altered(model_of(), tmp_path / "model", zero)
    assert quantize(source, tmp_path / "out", scheme=scheme).verdict == "pass"
    scales = [v.float() for k, v in read_tensors(tmp_path / "out").items() if k.endswith("scale")]
    assert scales and all(scale.isfinite().all() and (scale > 0).all() for scale in scales)


@pytest.mark.parametrize("kv_cache", ["fp8", "none"])
@pytest.mark.parametrize(
    "name", [f"{L}.mlp.up_proj.weight", "model.norm.weight", "model.embed_tokens.weight"]
)
@pytest.mark.parametrize("row", [0, 104])  # of the embeddings, calibration reads only the second
def test_a_source_with_nan_is_refused_by_name(model_of, tmp_path, name, kv_cache, row):
    source = tiny.altered(model_of(), tmp_path / "model", lambda t: t[name][row].fill_(torch.nan))
    with pytest.raises(qconvert.QconvertError, match=name):
        quantize(source, tmp_path / "out", kv_cache=kv_cache)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("dtype", swept([torch.float16, torch.float32], torch.float32))
def test_shards_in_and_out_in_other_types(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(write, "SHARD_BYTES", 100_000)
    source = tiny.make_model(tmp_path / "model", dtype=dtype, shard_size="100KB")
    report = quantize(source, tmp_path / "out", scheme="nvfp4")
    assert report.verdict == "pass"
    assert report.dtype == ("float16" if dtype == torch.float16 else "bfloat16")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["weight_map"].keys() == read_tensors(tmp_path / "out").keys()
    assert index["metadata"]["total_size"] == report.sizes["checkpoint"]


def test_everything_else_is_carried_over_unchanged(model_of, tmp_path):
    mtp = torch.randn(8, 16, dtype=torch.bfloat16)
    source = tiny.altered(
        model_of(), tmp_path / "model", lambda t: t.update({"mtp.fc.weight": mtp})
    )
    (tmp_path / "licence").write_bytes(b"terms\r\n")
    (source / "LICENSE").symlink_to(tmp_path / "licence")
    (source / "pytorch_model.bin").write_bytes(b"a second copy of the weights")
    before = tiny.snapshot(source)
    assert quantize(source, tmp_path / "out", server="sglang").verdict == "pass"
    assert tiny.snapshot(source) == before

    written = {path.name: content for path, content in tiny.snapshot(tmp_path / "out").items()}
    original = {path.name: content for path, content in before.items()}
    assert written.keys() == original.keys() - {"pytorch_model.bin"} | {
        "qconvert.json",
        "README.md",
    }
    changed = {name for name in written if written[name] != original.get(name)}
    rewritten = {"config.json", "tokenizer_config.json", "model.safetensors"}
    assert changed == rewritten | {"qconvert.json", "README.md"}
    respelled = {"tokenizer_class": "PreTrainedTokenizerFast"}  # for transformers 4
    theirs, ours = (json.loads(x["tokenizer_config.json"]) for x in (original, written))
    assert ours == theirs | respelled
    config = read_config(tmp_path / "out")
    assert config.pop("quantization_config")["ignore"] == ["lm_head", "mtp.fc"]
    assert config == read_config(source)
    assert torch.equal(read_tensors(tmp_path / "out")["mtp.fc.weight"], mtp)

    # vLLM's Llama stops at MTP layers.
    assert "server-cannot-load" in by_code(qconvert.verify(source, static=True))
    assert quantize(source, tmp_path / "plain", no_verify=True).verdict == "pass"
    assert "mtp.fc.weight" not in read_tensors(tmp_path / "plain")


@pytest.mark.parametrize(
    "pattern", [f"{L}.self_attn.k_proj", "*.1.*.k_proj", r"re:.*\.1\..*k_proj$"]
)
def test_ignoring_one_projection_ignores_its_fused_group(model_of, tmp_path, pattern):
    assert quantize(model_of(), tmp_path / "out", ignore=[pattern, "lm_head"]).verdict == "pass"
    group = [f"{L}.self_attn.{part}_proj" for part in "qkv"]
    assert read_config(tmp_path / "out")["quantization_config"]["ignore"] == [*group, "lm_head"]
    assert read_tensors(tmp_path / "out")[f"{group[0]}.weight"].dtype == torch.bfloat16


def test_the_record_says_how_it_was_made_and_how_it_fared(model_of, tmp_path):
    report = quantize(model_of(), tmp_path / "out", "h100", max_kl=0)
    assert (report.verdict, report.serve_command) == ("fail", None)
    assert "kl-above-limit" in by_code(report)
    record = json.loads((tmp_path / "out/qconvert.json").read_text())
    assert (record["format"], record["verdict"]) == (1, "fail")
    assert record["source"] == {"model": model_of().name, "revision": None}
    assert (record["options"]["target"], record["options"]["scheme"]) == ("sm90", "fp8-dynamic")


def test_a_crash_of_the_verifier_keeps_the_checkpoint(model_of, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("qconvert.commands.verify_forward.run_checks", lambda *_: 1 / 0)
        report = quantize(model_of(), tmp_path / "out")
    assert (report.verdict, list(by_code(report))) == ("incomplete", ["verifier-crashed"])
    assert qconvert.verify(tmp_path / "out", **QUICK).verdict == "pass"


def test_the_same_run_gives_the_same_bytes(model_of, checkpoint_of, tmp_path):
    quantize(model_of(), tmp_path / "out", scheme="nvfp4", no_verify=True)
    first, second = (x / "model.safetensors" for x in (checkpoint_of("nvfp4"), tmp_path / "out"))
    assert first.read_bytes() == second.read_bytes()


def test_leftovers_of_training_and_of_an_earlier_save_do_no_harm(model_of, tmp_path):
    flags = {"output_hidden_states": True, "return_dict": False}
    source = tiny.altered(
        model_of(), tmp_path / "model", config=lambda config: config.update(flags)
    )
    (source / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "gone.safetensors"}}'
    )
    (source / ".env").write_text("SECRET=1")
    assert quantize(source, tmp_path / "out", samples=999, seq_len=8).verdict == "pass"
    assert not (tmp_path / "out/.env").exists()
    assert json.loads((tmp_path / "out/qconvert.json").read_text())["options"]["samples"] == 84


def test_gemma_3_has_no_type_that_sm75_serves(model_of, tmp_path):
    report = quantize(model_of("gemma3_text"), tmp_path / "out", "sm75")
    assert (report.verdict, list(by_code(report))) == ("fail", ["dtype-unsupported"])


def test_a_classifier_without_its_head_is_refused(model_of, tmp_path):
    classes = {"architectures": ["LlamaForSequenceClassification"]}
    source = tiny.altered(model_of(), tmp_path / "model", config=lambda c: c.update(classes))
    with pytest.raises(qconvert.QconvertError, match=r"score\.weight is missing"):
        quantize(source, tmp_path / "out")
