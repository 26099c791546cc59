"""Which attention backend serves an fp8 cache, and what `plan` and `verify` make of that."""

import json
from dataclasses import replace

import pytest
import torch
from tiny import altered, by_code

import qconvert
from qconvert.findings import merge
from qconvert.formats.number_types import E4M3
from qconvert.runtime.weights import Serving, cache_rounding
from qconvert.servers.backends import Case, look_up, misreads_only_ours, table
from qconvert.servers.base import Attention, ServedModel
from qconvert.servers.cache_faults import cache_faults, served_cache, serving_backends
from qconvert.servers.faults import check_faults
from qconvert.servers.generated import part
from qconvert.servers.served_model import attention_of
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

GARBAGE = {("server-fault-kv", "kv_cache_scheme")}
ON_Q = {("server-fault-kv", "q_scale")}
FLASHINFER_GPUS = ("sm80", "sm86", "sm89", "sm100", "sm120")


def served(target, server, size=128, scaled="qkv", cache="fp8_e4m3", strategy="tensor", **traits):
    return ServedModel(
        TARGETS[target],
        parse_server(server),
        traits.pop("model_type", "llama"),
        "compressed-tensors",
        kv_cache_dtype=cache,
        quantization_config={
            "config_groups": {},
            "kv_cache_scheme": strategy and {"strategy": strategy},
        },
        kv_scaled=frozenset(scaled),
        attention=Attention(sizes=(size,), **traits),
    )


def found(*arguments, **keywords):
    return merge(check_faults(served(*arguments, **keywords)))


def errors(*arguments, **keywords):
    return {(x.code, x.where) for x in found(*arguments, **keywords) if x.severity == "error"}


def failing(target, **keywords):
    """For a fault, the first and the last of the unbroken run of releases that have it."""
    releases = table(parse_server("vllm")).releases
    of_backends = {x.version: cache_faults(served(target, x.version, **keywords)) for x in releases}
    each = {
        at: {(x.code, x.where) for x in y if x.severity == "error"} for at, y in of_backends.items()
    }
    return lambda fault: _span([x for x in each if fault <= each[x]], list(each))


def _span(some, versions):
    assert some == versions[versions.index(some[0]) : versions.index(some[-1]) + 1]
    return some[0], some[-1]


def backend(target, server, size=128, **traits):
    layers = Attention(sizes=(size,), **traits)
    chosen = serving_backends(parse_server(server), TARGETS[target], layers)
    return chosen[size].name if chosen else None


@pytest.mark.parametrize("target", FLASHINFER_GPUS)
def test_flashinfer_reads_a_scale_that_the_loader_never_set(target):
    assert backend(target, "0.17") == "FLASHINFER"
    assert failing(target, scaled="kv")(GARBAGE) == ("0.15.0", "0.19.1")
    assert errors(target, "0.17", scaled="") == errors("sm90", "0.17") == set()


def test_the_cure_is_a_release_a_16_bit_cache_or_a_backend_that_runs_there():
    (on_ada,), (on_ampere,) = found("sm89", "0.18"), found("sm80", "0.18")
    assert "upgrade to vLLM 0.20.0 or later" in on_ada.fix and "--kv-cache none" in on_ada.fix
    assert "remove each q_scale and serve with `--attention-backend TRITON_ATTN`" in on_ada.fix
    assert "--attention-backend" not in on_ampere.fix  # Triton has no e4m3 there


def test_a_flag_is_offered_only_where_the_release_heeds_it():
    fixes = [found("sm80", x, 96, scaled="kv")[0].fix for x in ("0.21", "0.22")]
    assert ["--kv-cache-dtype bfloat16" in x for x in fixes] == [False, True]


def test_other_formats_have_a_loader_that_sets_the_scale():
    theirs = replace(served("sm89", "0.18"), quant_method="modelopt", has_common_kv_loader=True)
    assert list(check_faults(theirs)) == []


def test_backends_that_take_no_q_scale():
    on_rocm = {x: errors("gfx942", x) for x in ("0.19.1", "0.20", "0.23", "0.24")}
    assert on_rocm == {"0.19.1": set(), "0.20": ON_Q, "0.23": ON_Q, "0.24": set()}
    assert failing("sm89", size=96)(ON_Q) == ("0.11.0", "0.21.0")
    assert "asserts" in found("sm89", "0.21", 96)[0].message
    assert "garbage" in found("sm89", "0.19", 96)[0].message
    assert errors("sm89", "0.21", 96, scaled="kv") == errors("sm89", "0.19", 96, "kv") == set()


@pytest.mark.parametrize("target", ["sm80", "sm86"])
def test_ampere_has_an_fp8_cache_only_for_flashinfers_heads(target):
    unserved = {("kv-cache-unsupported", "head_dim")}
    for server in ("0.12", "0.21", "0.22", "0.35", "0.36"):
        sizes = [x for x in range(1, 700) if backend(target, server, x)]
        assert sizes == [64, 128, 256, *([512] * (parse_server(server).minor >= 22))]
        assert errors(target, server, 96, scaled="") == unserved
    assert "upgrade to vLLM 0.22.0" in found(target, "0.21", 512)[0].fix


@pytest.mark.parametrize("target", ["sm80", "sm86"])
def test_ampere_has_no_fp8_cache_for_gemma_3_with_its_tower(target):
    span = failing(target, size=256, model_type="gemma3")
    assert span({("kv-cache-unsupported", "vision_config")}) == ("0.13.0", "0.34.0")
    assert errors(target, "0.34", 256, model_type="gemma3_text") == set()


@pytest.mark.parametrize(
    ("target", "server", "traits", "where"),
    [
        ("sm80", "0.35", {"has_sinks": True}, "sinks"),
        ("sm80", "0.35", {"architectures": ("Gemma4ForCausalLM",)}, "architectures"),
        ("sm80", "0.35", {"is_latent": True, "size": 576}, "kv_lora_rank"),
        ("sm89", "0.35", {"is_latent": True, "is_sparse": True, "size": 576}, "index_topk"),
        ("sm120", "0.35", {"size": 16}, "head_dim"),
        ("sm100", "0.35", {"cache": "fp8_e5m2", "strategy": None}, "kv_cache_dtype"),
        ("sm100", "0.26", {"strategy": "attn_head"}, "sm100"),
        ("sm89", "0.35", {"strategy": "attn_head", "cache": "bfloat16"}, "sm89"),
        ("sm75", "0.35", {}, "sm75"),
        ("cpu", "0.20", {}, "cpu"),
        ("sm80", "sglang==1.0.1", {"size": 96}, "head_dim"),
        ("sm80", "sglang==1.0.1", {"architectures": ("GptOssForCausalLM",)}, "architectures"),
    ],
)
def test_a_refusal_is_blamed_on_its_cause(target, server, traits, where):
    assert errors(target, server, **traits) == {("kv-cache-unsupported", where)}
    assert errors("sm90", server, **traits) == set()


def test_what_is_not_confirmed_only_warns():
    for each in (found("cpu", "0.32"), found("sm80", "0.35", 512, is_latent=True)):
        assert [(x.severity, "unconfirmed" in x.message) for x in each] == [("warning", True)]


def test_a_preview_build_may_still_have_the_fault():
    assert [x.severity for x in found("sm89", "0.20.0rc1")] == ["warning"]
    assert found("sm89", "0.20.0") == []


def test_what_a_kv_cache_scheme_does_to_the_flag():
    def cache(server, asked):
        return served_cache(served("sm90", server, cache=asked))

    servers = ("0.14.1", "0.15", "0.21", "0.22")
    assert [cache(x, "bfloat16") for x in servers] == ["bfloat16", *["fp8_e4m3"] * 2, "bfloat16"]
    refused = [bool(errors("sm90", x, cache="fp8_e5m2")) for x in servers]
    assert (refused, cache("0.21", "fp8_e5m2")) == ([True, False, False, True], "fp8_e4m3")
    assert served_cache(served("gfx942", "sglang", cache="fp8_e5m2")) == "fp8_e4m3"


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_every_release_has_an_answer_for_every_gpu(server):
    newest = parse_server(server)
    assert table(newest).releases == part(server, "loaders").releases
    for release in table(newest).releases:
        answers = [look_up(release, x, Case("fp8_e4m3"), 128) for x in TARGETS.values()]
        assert all(x.name or x.refusal for x in answers)


def test_sglang_turns_the_cache_on_and_passes_over_scales_for_each_head(checkpoint_of, tmp_path):
    def each_head(tensors):
        for name in [x for x in tensors if x.endswith((".q_scale", ".k_scale", ".v_scale"))]:
            tensors[name] = tensors[name].repeat(4 if ".q_" in name else 2, 1, 1)

    def declare(config):
        config["quantization_config"]["kv_cache_scheme"]["strategy"] = "attn_head"

    options = {"static": True, "target": "sm90", "server": "sglang==1.0.1"}
    assert qconvert.verify(checkpoint_of(), **options).kv_cache_dtype == "fp8_e4m3"
    folder = altered(checkpoint_of(), tmp_path / "heads", each_head, declare)
    report, asked = (qconvert.verify(folder, kv_cache_dtype=x, **options) for x in ("auto", "fp8"))
    assert report.kv_cache_dtype == "bfloat16"
    assert [by_code(x)["server-fault-kv"].severity for x in (report, asked)] == ["warning", "error"]


@pytest.mark.parametrize(
    ("target", "server", "backends"),
    [
        ("sm90", "0.35", {"sm90": ["FLASH_ATTN"]}),
        ("sm89,sm90", "0.35", {"sm89": ["TRITON_ATTN"], "sm90": ["FLASH_ATTN"]}),
        ("gfx942", "0.35", {"gfx942": ["ROCM_ATTN"]}),
        ("sm80", "0.35", {}),
        ("sm90", "sglang==1.0.1", {"sm90": ["fa3"]}),
        ("sm80", "sglang==1.0.1", {}),
        ("sm90", "sglang==0.5.18", {}),
        ("sm90", "sglang==0.5.19", {"sm90": ["fa3"]}),
    ],
)
def test_the_plan_chooses_the_cache_and_names_the_backend(model_of, target, server, backends):
    plan = qconvert.plan(model_of(), target=target, server=server).plan
    assert (plan["attention_backends"], plan["kv_cache"] == "fp8") == (backends, bool(backends))


def test_a_models_traits_come_from_its_layout(folder_of):
    def traits(family):
        return attention_of(json.loads((folder_of(family) / "config.json").read_text()), None)

    assert (traits("gpt_oss").has_sinks, traits("llama").has_sinks) == (True, False)
    assert (traits("deepseek_v3").is_latent, traits("llama").is_latent) == (True, False)


@pytest.mark.parametrize(
    ("target", "server", "size", "q_scale"),
    [
        ("sm90", "0.35", 128, 0.5),
        ("sm120", "0.35", 128, None),
        ("sm120", "0.35", 96, 0.5),
        ("gfx942", "0.35", 128, None),
        ("sm90", "sglang==1.0.1", 128, 1.0),
        ("sm120", "sglang==1.0.1", 128, None),
    ],
)
def test_queries_are_rounded_where_the_backend_rounds_them(target, server, size, q_scale):
    layers = Attention(sizes=(size,))
    serving = Serving(TARGETS[target], parse_server(server), 1, E4M3, attention=layers)
    scales = cache_rounding(serving, lambda kind: torch.tensor([0.5])).scales
    assert {kind: x.item() for kind, x in scales.items()}.get("q") == q_scale


def test_targets_shows_the_backends(command):
    shown = command("targets", "--target", "a100", "--server", "0.35").out
    assert "plain 64 128 256 512 FLASHINFER plain 80 96 192 none" in " ".join(shown.split())
    (described,) = json.loads(command("targets", "--target", "h100", "--json").out)["targets"]
    assert (described["kv_cache"]["backend"], described["kv_cache"]["scheme"]) == (
        "FLASH_ATTN",
        "optional",
    )


def test_an_upgrade_passes_over_releases_that_bring_another_error():
    """0.15 takes Llama's q_scale, but up to 0.19.1 FlashInfer misreads the other two."""
    fixes = [found(x, "0.14.1")[0].fix for x in ("sm90", "sm89")]
    assert [x.partition(" or later")[0][-6:] for x in fixes] == ["0.15.0", "0.20.0"]


def test_the_releases_that_read_only_modelopts_scales_rightly():
    versions = [x.version for x in table(parse_server("vllm")).releases]
    chosen = [x for x in versions if misreads_only_ours(parse_server(x))]
    assert _span(chosen, versions) == ("0.15.0", "0.19.1")


def test_sglang_is_offered_no_flag_for_a_float16_cache():
    fixes = [found(x, "sglang", 96)[0].fix for x in ("sm75", "sm80")]
    assert ["--kv-cache-dtype" in x for x in fixes] == [False, True]
