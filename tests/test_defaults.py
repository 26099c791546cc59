"""What `--method auto` and `--kv-cache auto` choose, so that the default is safe to serve."""

import json
import shlex
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
import yaml

import qconvert
from qconvert.calibration.key_noise import noise_share
from qconvert.commands.plan import decide
from qconvert.formats.fp8 import through_cache
from qconvert.formats.schemes import FP8_DYNAMIC, INT8
from qconvert.options import PlanOptions
from qconvert.planning.int8_fallback import costly_units, with_finer
from scripts import lora

FACTS = [(tiny.sample_ids(6, at), tiny.sample_ids(4, 50 + at)) for at in range(6)]
MLP = "model.layers.1.mlp"


@cache
def adapter_of(model):
    adapter = lora.train(model, FACTS, steps=30, rate=2e-2, on="up_proj")
    assert lora.known(lora.load(model), FACTS) == 0
    assert lora.known(lora.attach(lora.load(model), adapter), FACTS) == len(FACTS)
    return adapter


def facts_kept(model, output):
    return lora.known(lora.attach(lora.load(output), adapter_of(model)), FACTS)


def quantize(model, output, **options):
    return qconvert.quantize(model, output=output, **(tiny.QUICK | options))


def dtypes_in(folder):
    tensors = tiny.read_tensors(folder)
    return {k: x.dtype for k, x in tensors.items() if k.endswith("_proj.weight")}


@pytest.fixture(scope="module")
def spiky(model_of, tmp_path_factory):
    """The same function, but one MLP's input has a channel that dwarfs the rest."""

    def spike(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][5] *= 256
        for name in ("gate_proj", "up_proj"):
            tensors[f"{MLP}.{name}.weight"][:, 5] /= 256

    return tiny.altered(model_of("qwen3"), tmp_path_factory.mktemp("spiky") / "model", spike)


@pytest.mark.parametrize("scheme", ["int8", "fp8-dynamic", "fp8-block", "nvfp4", "nvfp4a16"])
def test_an_adapter_of_the_original_keeps_its_effect(scheme, model_of, tmp_path):
    model, output = model_of("qwen3", intermediate_size=200), tmp_path / "out"
    report = quantize(model, output, target="sm100", scheme=scheme, kv_cache="none", no_verify=True)
    assert report.plan["fits_adapters"] and report.plan["padding"]
    assert facts_kept(model, output) == len(FACTS)
    written, original = tiny.read_tensors(output), tiny.read_tensors(model)
    assert all(written[name].equal(x) for name, x in original.items() if "norm" in name)


def test_refine_by_name_still_balances_and_says_so(model_of, tmp_path):
    model, output = model_of("qwen3", intermediate_size=200), tmp_path / "out"
    settings = {"target": "sm100", "scheme": "nvfp4", "kv_cache": "none", "no_verify": True}
    report = quantize(model, output, method="refine", **settings)
    assert report.plan["fits_adapters"] is False and report.refine is None
    assert facts_kept(model, output) < len(FACTS)


def test_a_mix_within_a_size_keeps_the_channels_too(model_of, tmp_path):
    model, output = model_of("qwen3"), tmp_path / "out"
    report = quantize(model, output, target="sm120", max_size="480kB", no_verify=True)
    written, original = tiny.read_tensors(output), tiny.read_tensors(model)
    assert report.plan["fits_adapters"] and len(report.plan["shares"]) > 1
    assert all(written[name].equal(x) for name, x in original.items() if "norm" in name)


@pytest.mark.parametrize("scheme", ["int8", "nvfp4", "fp8-block"])
def test_a_fused_gate_and_up_is_not_padded_by_default(scheme, model_of, tmp_path):
    model, output = model_of("phi3", intermediate_size=200), tmp_path / "out"
    report = quantize(model, output, target="sm100", scheme=scheme, kv_cache="none", no_verify=True)
    assert report.verdict == "pass" and report.plan["fits_adapters"]
    assert tiny.read_config(output)["intermediate_size"] == 200
    assert facts_kept(model, output) == len(FACTS)


def test_a_named_method_pads_it_and_says_what_that_costs(model_of, tmp_path):
    model, output = model_of("phi3", intermediate_size=200), tmp_path / "out"
    settings = {"target": "sm100", "method": "nearest", "kv_cache": "none"}
    assert not qconvert.plan(model, scheme="int8", **settings).plan["padding"]  # only for speed
    report = quantize(model, output, scheme="fp8-block", no_verify=True, **settings)
    assert report.plan["padding"] and report.plan["fits_adapters"] is False
    assert facts_kept(model, output) < len(FACTS)


def test_a_fused_width_that_no_rank_can_take_names_the_way_out(model_of):
    model = model_of("phi3", intermediate_size=203)
    refused = tiny.by_code(qconvert.plan(model, target="sm120", tp=4))["tp-indivisible"]
    assert "--method nearest" in refused.fix and "adapters" in refused.fix
    assert qconvert.plan(model, target="sm120", tp=4, method="nearest").verdict == "pass"


@pytest.mark.parametrize(("tp", "is_padded"), [(1, False), (2, True)])
def test_stacked_experts_are_padded_only_where_the_server_splits_adapters(tp, is_padded, family_of):
    model = family_of("qwen3_vl_moe", text={"moe_intermediate_size": 96})
    facts = qconvert.plan(model, target="sm120", scheme="nvfp4", tp=tp).plan
    assert ("moe_intermediate_size" in [x["key"] for x in facts["padding"]]) == is_padded
    assert facts["fits_adapters"]


@pytest.mark.parametrize(
    ("target", "finer", "dtype"),
    [("a100", "fp8-dynamic", torch.float8_e4m3fn), ("mi250", "16-bit", torch.bfloat16)],
)
def test_only_what_int8_would_damage_leaves_it(target, finer, dtype, spiky, tmp_path):
    settings = {"target": target, "kv_cache": "none"}
    quantize(spiky, tmp_path / "plain", method="nearest", no_verify=True, **settings)
    made = quantize(spiky, tmp_path / "mixed", no_verify=True, **settings)
    mixed, plain = (qconvert.verify(tmp_path / x, **tiny.QUICK) for x in ("mixed", "plain"))
    assert {x.severity for x in mixed.findings if x.code != "reply-loop"} <= {"note"}
    assert mixed.verdict == "pass" and mixed.metrics["kl_mean"] < plain.metrics["kl_mean"] / 10
    moved = {k: x for k, x in dtypes_in(tmp_path / "mixed").items() if x != torch.int8}
    assert moved == {f"{MLP}.gate_proj.weight": dtype, f"{MLP}.up_proj.weight": dtype}
    share = 2 * 256 / (2 * (3 * 256 + 2 * 256 + 2 * 128))
    assert made.plan["shares"] == pytest.approx({"int8": 1 - share, finer: share})
    assert tiny.by_code(made)["scheme-mixed"].where == f"{MLP}.gate_up_proj"


def test_a_size_takes_fp8_for_the_same_matrices(spiky, tmp_path):
    settings = {"target": "a100", "scheme": "int8", "kv_cache": "none", "no_verify": True}
    least = qconvert.plan(spiky, target="a100", scheme="int8", max_size="1kB").plan["max_size"]
    quantize(spiky, tmp_path / "out", max_size=f"{least['least_bytes'] / 1000}kB", **settings)
    assert dtypes_in(tmp_path / "out")[f"{MLP}.up_proj.weight"] == torch.float8_e4m3fn


def test_a_model_that_int8_suits_stays_in_it(checkpoint_of):
    assert set(dtypes_in(checkpoint_of("int8", "a100")).values()) == {torch.int8}


def test_the_last_screen_gives_the_share_and_a_command_that_works(spiky, command, tmp_path):
    line = "--target", "a100", "--kv-cache", "none", "--samples", 4, "--seq-len", 64, "-o", "out"
    shown = command("quantize", spiky, *line).out.splitlines()
    assert any(x.startswith("size") and "% fp8-dynamic" in x for x in shown)
    (place,) = (i for i, x in enumerate(shown) if x.startswith("  qconvert quantize"))
    assert "need `qconvert adapt`" in shown[place - 2] and "runs faster" in shown[place - 2]
    assert "% fp8" in (tmp_path / "out/README.md").read_text()
    assert command(*shlex.split(shown[place])[1:], "--no-verify").status == 0
    assert set(dtypes_in(tmp_path / "out-refine").values()) == {torch.int8}


def test_the_card_reproduces_what_auto_made(checkpoint_of):
    card = (checkpoint_of("nvfp4") / "README.md").read_text()
    recipe = yaml.safe_load(card.split("```yaml")[1].split("```")[0])
    assert recipe["method"] == "auto" and "from_auto" not in recipe


@pytest.fixture(scope="module")
def biased(model_of, tmp_path_factory):
    """As Qwen2's first layer: a large bias in the keys' slowest RoPE pairs."""

    def bias(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"].view(2, 32)[:, [14, 15, 30, 31]] = 130

    return tiny.altered(model_of("qwen2"), tmp_path_factory.mktemp("biased") / "model", bias)


@pytest.mark.parametrize(
    "options",
    [{}, {"scheme": "nvfp4"}, {"scheme": "int8"}, {"method": "gptq"}, {"max_size": "400kB"}],
)
def test_a_large_key_bias_keeps_the_cache_in_16_bits(options, biased, tmp_path):
    output = tmp_path / "out"
    report = quantize(biased, output, target="sm120", no_verify=bool(options), **options)
    assert report.verdict == "pass" and report.kv_cache_dtype == "bfloat16"
    assert tiny.by_code(report)["kv-cache-kept"].where == "model.layers.0.self_attn"
    assert not tiny.read_config(output)["quantization_config"].get("kv_cache_scheme")
    assert not [name for name in tiny.read_tensors(output) if name.endswith("k_scale")]
    record = json.loads((output / "qconvert.json").read_text())
    assert record["options"]["kv_cache"] == report.plan["kv_cache"] == "none"


def test_the_fp8_cache_stays_where_it_is_sound_or_asked_for(biased, model_of, tmp_path):
    settings = {"target": "sm120", "no_verify": True}
    assert quantize(model_of("qwen2"), tmp_path / "a", **settings).plan["kv_cache"] == "fp8"
    assert quantize(biased, tmp_path / "b", kv_cache="fp8", **settings).plan["kv_cache"] == "fp8"


@pytest.mark.parametrize(("asked", "cache"), [("auto", "bfloat16"), ("fp8", "fp8_e4m3")])
def test_repair_sees_the_bias_when_it_calibrates(asked, cache, biased, tmp_path):
    settings = {"target": "sm120", "no_verify": True, **tiny.QUICK}
    quantize(biased, tmp_path / "made", kv_cache="fp8", **settings)
    name = "model.layers.1.self_attn.k_scale"
    lost = tiny.altered(tmp_path / "made", tmp_path / "lost", lambda tensors: tensors.pop(name))
    report = qconvert.repair(lost, output=tmp_path / "out", kv_cache=asked, **settings)
    assert (report.verdict, report.kv_cache_dtype) == ("pass", cache)
    assert ("kv-cache-kept" in tiny.by_code(report)) == (asked == "auto")
    assert (name in tiny.read_tensors(tmp_path / "out")) == (asked == "fp8")


@pytest.mark.parametrize("bias", [0, 4])
def test_the_expected_noise_is_what_rounding_does(bias):
    generator = torch.Generator().manual_seed(0)
    queries, keys = (torch.randn(heads, 64, 32, generator=generator) for heads in (4, 2))
    keys += bias * torch.randn(2, 1, 32, generator=generator)

    def scores(of):
        of = of.repeat_interleave(2, dim=0)
        return queries @ (of - of.mean(1, keepdim=True)).mT

    rounded = through_cache(keys, keys.abs().max() / 224)
    found = (scores(rounded) - scores(keys)).norm() / scores(keys).norm()
    assert noise_share(queries, keys).item() == pytest.approx(found.item(), rel=0.1)


def test_experts_stay_in_int8_where_the_release_takes_one_scheme_for_all(family_of):
    def costly(server):
        made = decide(
            PlanOptions(family_of("mixtral"), target="a100", server=server, kv_cache="none")
        )
        units = {made.layout.linears[name].unit for name in made.schemes}
        losses = {x: {INT8: 1.0 if "experts" in x else 0.0, FP8_DYNAMIC: 0.0} for x in units}
        return set(costly_units(made, losses).values())

    assert costly(None) == {FP8_DYNAMIC} and costly("vllm==0.11.2") == set()


def test_16_bits_are_taken_only_while_the_card_has_room(model_of):
    made = decide(PlanOptions(model_of(), target="mi250", kv_cache="none"))
    losses = {made.layout.linears[x].unit: {INT8: 1.0, FP8_DYNAMIC: 0.0} for x in made.schemes}
    assert len(costly_units(made, losses)) == len(losses)
    needed = made.load.on_each_rank(1) + 2**30 + 2048 * 512
    tight = replace(made.deployment, memory=int((needed + 40_000) / 0.9))
    taken = with_finer(made, costly_units(replace(made, deployment=tight), losses))
    assert 0 < taken.output_bytes - made.output_bytes <= 40_000


@pytest.mark.parametrize(("method", "fits"), [("refine", False), ("auto", True)])
def test_the_card_tells_of_adapters_after_a_repair_too(method, fits, checkpoint_of, tmp_path):
    made = checkpoint_of("nvfp4", method=method)
    qconvert.repair(made, target="sm120", output=tmp_path / "out", no_verify=True)
    for folder in (made, tmp_path / "out"):
        assert ("LoRA" not in (folder / "README.md").read_text()) == fits
