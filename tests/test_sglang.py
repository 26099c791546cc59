"""`--server sglang`: planning, writing and verifying by SGLang's rules. No SGLang runs here."""

import json
import re
import shlex
from dataclasses import replace
from functools import cache

import pytest
import tiny
from test_drafts import DRAFTS, make_draft
from tiny import altered, by_code, read_config

import qconvert
from qconvert.batch.jobs import load_jobs
from qconvert.checkpoint.quantization.compressed_tensors import COMPRESSED_TENSORS, build
from qconvert.checkpoint.quantization.dialects import parse_raw
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checks.contents import read_contents
from qconvert.commands.plan import decide
from qconvert.formats import fp8
from qconvert.formats.base import Arguments
from qconvert.formats.schemes import FP8_DYNAMIC, INT8, NVFP4A16, SCHEMES, scheme_for
from qconvert.options import PlanOptions
from qconvert.planning.plan import reassigned
from qconvert.reports.html import render
from qconvert.servers.base import Evidence, Launch, Release
from qconvert.servers.interface import server_of
from qconvert.servers.lookup import default_scheme, serving_kernel
from qconvert.servers.sglang.matching import Refusal, matching_of
from qconvert.servers.sglang.modules import Lookup
from qconvert.servers.support import support
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

NEWEST = parse_server("sglang==1.0.1")
NEAREST = {"method": "nearest", "kv_cache": "none"}
QKV = ("q_proj", "k_proj", "v_proj")
BLOCK = "model.layers.0"


def planned(model, target="h100", server="sglang", **options):
    return decide(PlanOptions(model=str(model), target=target, server=server, **NEAREST | options))


def errors(findings):
    return {x.code: x for x in findings if x.severity == "error"}


def verified(folder, server="sglang", **options):
    return qconvert.verify(folder, static=True, server=server, **{"target": "h100"} | options)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def make(model, server="sglang", target="h100", ignore=(), **options):
        output = tmp_path_factory.mktemp("sglang") / "checkpoint"
        settings = {
            "server": server,
            "target": target,
            "ignore": list(ignore),
            **NEAREST,
            **options,
        }
        qconvert.quantize(model, output=output, no_verify=True, **settings)
        return output

    return make


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("SGLang 1.0", "1.0.0"),
        (" sglang == 0.5.9.post1 ", "0.5.9.post1"),
        ("sglang:v0.5.10rc0", "0.5.10"),
        ("sglang[all]==0.5.2", "0.5.2"),
    ],
)
def test_sglang_as_people_type_it(text, version):
    release = parse_server(text)
    assert (str(release), release.title) == (f"sglang=={version}", f"SGLang {version}")
    assert parse_server(str(release)) == release


def test_the_releases_of_two_servers_are_never_compared():
    assert parse_server("sglang==0.9.1") != Release(0, 9, 1)
    assert parse_server("sglang==0.5.9") < parse_server("sglang==0.5.9.post1") < NEWEST
    for compare in (lambda: NEWEST >= Release(0, 9), lambda: Evidence("any").holds(NEWEST)):  # noqa: SIM300
        with pytest.raises(TypeError):
            compare()


@pytest.mark.parametrize(
    ("scheme", "experts", "statuses"),
    [  # on sm75, sm80, sm86, sm89, sm90, sm100 and gfx942
        ("int8", False, "no native native native native unconfirmed no"),
        ("int8", True, "no no no no no no no"),
        ("fp8-dynamic", False, "no fallback fallback native native native native"),
        ("fp8-dynamic", True, "no no no native native native native"),
        ("fp8-block", False, "no no no native native native native"),
        ("fp8-block", True, "no no no native native native native"),
        *(("nvfp4", x, "no fallback fallback fallback fallback native no") for x in (False, True)),
        *(("nvfp4a16", x, "no native native native native native no") for x in (False, True)),
    ],
)
def test_what_runs_where(scheme, experts, statuses):
    gpus = (TARGETS[x] for x in ("sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "gfx942"))
    assert [support(SCHEMES[scheme], x, NEWEST, experts).status for x in gpus] == statuses.split()


def test_the_formats_that_are_only_read_have_kernels_of_sglangs():
    def runs(scheme, target, experts=False):
        return serving_kernel(scheme, TARGETS[target], NEWEST, experts) is not None

    w4, odd = (scheme_for(Arguments("int", 4, "group", size), None) for size in (64, 16))
    assert runs(w4, "sm80") and runs(w4, "gfx942", experts=True)
    assert not (runs(w4, "sm75") or runs(w4, "gfx942") or runs(odd, "sm90"))
    assert not runs(scheme_for(fp8.PER_BLOCK, None), "sm90")
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
    native = parse_raw(blocks).targets[0][1]
    assert runs(native, "sm80") and not runs(native, "sm80", experts=True)
    modelopt = parse_raw({"quant_method": "modelopt", "quant_algo": "FP8"}).targets[0][1]
    assert runs(modelopt, "sm89") and not runs(modelopt, "sm80")


@pytest.mark.parametrize(
    ("scheme", "target", "server", "reason", "fix"),
    [
        ("auto", "t4", "sglang", "Min capability: 80", "serve the original model"),
        ("fp8-block", "a100", "sglang", "Unsupported weight strategy", "--scheme int8"),
        ("nvfp4a16", "h100", "sglang==0.5.20", "num_bits", "upgrade to SGLang 0.5.22"),
        ("int8", "b200", "sglang==0.5.22", "int8_scaled_mm", "--scheme fp8-dynamic"),
    ],
)
def test_a_refusal_quotes_sglang_and_has_a_remedy(model_of, scheme, target, server, reason, fix):
    found = errors(planned(model_of(), target, server, scheme=scheme).findings)
    assert reason in found["scheme-unsupported"].message and fix in found["scheme-unsupported"].fix


def test_experts_on_an_a100_get_a_scheme_that_it_serves(family_of):
    model = family_of("qwen3_moe")
    plan = planned(model, "a100")
    assert set(plan.schemes.values()) == {NVFP4A16} and not errors(plan.findings)
    assert any("8 bits" in x.message for x in plan.findings if x.code == "scheme-substituted")
    assert planned(model, "a100,h100").scheme == NVFP4A16
    assert planned(model, "a100", "vllm").scheme == default_scheme(TARGETS["sm80"], NEWEST) == INT8
    refusal = errors(planned(model, "a100", scheme="int8").findings)["scheme-unsupported"]
    assert (
        "experts" in refusal.message and "--scheme nvfp4a16; or use --scheme w8a16" in refusal.fix
    )


def test_widths_are_padded_for_sglangs_kernels(model_of, family_of, written):
    model, options = model_of(intermediate_size=272), {"scheme": "fp8-dynamic"}
    plan = planned(model, "a100", **options)
    assert plan.config["intermediate_size"] == 384 and not plan.fits_adapters
    unpadded = written(model, "vllm", **options)
    assert "shape-unsupported" in errors(verified(unpadded, target="a100").findings)
    assert not errors(verified(unpadded, "vllm", target="a100").findings)
    experts = family_of("qwen3_moe", text={"moe_intermediate_size": 128})
    assert planned(experts, scheme="fp8-block", tp=2).config["moe_intermediate_size"] == 256


def test_marlin_needs_128_on_one_side_of_a_matrix(model_of):
    model = model_of(hidden_size=192, num_attention_heads=6)
    found = errors(planned(model, "a100", scheme="fp8-dynamic").findings)
    assert "rows or columns in multiples of 128" in found["shape-unsupported"].message


def answer(lookup, ignore=(), targets=None, release=NEWEST):
    config = COMPRESSED_TENSORS.parse(build(targets or {FP8_DYNAMIC: ["Linear"]}, ignore, False))
    return matching_of(release).answer(config, lookup)


def test_ignore_matches_a_dotted_suffix_and_a_pattern_from_the_start():
    down = Lookup(f"{BLOCK}.mlp.down_proj")
    assert answer(down, ["mlp.down_proj"]) is answer(down, ["re:.*mlp"]) is None
    assert answer(down, ["own_proj"]) == answer(down, ["re:mlp"]) == FP8_DYNAMIC
    fused, router = Lookup(f"{BLOCK}.mlp.gate_up_proj"), [f"{BLOCK}.mlp.gate"]
    assert answer(fused, router) == FP8_DYNAMIC
    assert answer(fused, router, release=parse_server("sglang==0.5.10.post1")) is None


def test_the_usual_fused_matrices_are_split_for_ignore_and_their_parts_must_agree():
    fused = Lookup(f"{BLOCK}.self_attn.qkv_proj")
    assert answer(fused, QKV) is None and isinstance(answer(fused, QKV[:1]), Refusal)
    assert answer(fused, QKV, release=parse_server("sglang==0.5.23")) == FP8_DYNAMIC


def test_the_class_is_tried_before_the_parts_so_the_fused_name_is_listed(model_of):
    fused, parts = Lookup(f"{BLOCK}.self_attn.qkv_proj", parts=QKV), ["re:.*[.][qkv]_proj"]
    assert answer(fused, targets={INT8: parts, FP8_DYNAMIC: ["Linear"]}) == FP8_DYNAMIC
    assert answer(fused, targets={INT8: parts}) == INT8
    plan = planned(model_of(), ignore=[f"{BLOCK}.self_attn.q_proj"])
    ignore, older = plan.config["quantization_config"]["ignore"], parse_server("sglang==0.5.23")
    assert answer(fused._replace(parts=()), ignore, release=older) is None
    mixed = reassigned(plan, {"model.layers.1.self_attn.qkv_proj": INT8})
    targets = mixed.config["quantization_config"]["config_groups"]["group_0"]["targets"]
    assert "model.layers.1.self_attn.qkv_proj" in targets and not errors(mixed.findings)


def test_the_three_matrices_of_the_first_expert_must_agree():
    experts = Lookup(f"{BLOCK}.mlp.experts", "experts")
    assert answer(experts, [r"re:.*experts\.0\."]) is None
    assert answer(experts, [r"re:.*experts\.1\."]) == FP8_DYNAMIC
    assert isinstance(answer(experts, ["re:.*down_proj"]), Refusal)


def test_a_linear_in_neither_list_fails_and_is_repaired(model_of, written, tmp_path):
    def unlist(config):
        declared = config["quantization_config"]
        declared["ignore"] = []
        declared["config_groups"]["group_0"]["targets"] = [
            "re:.*self_attn.*",
            "re:.*(gate|up)_proj",
        ]

    plain = written(model_of(), "vllm", ignore=("*.down_proj",))
    folder = altered(plain, tmp_path / "copy", config=unlist)
    assert not errors(verified(folder, "vllm").findings)
    found = errors(verified(folder).findings)
    assert list(found) == ["entries-misread"]
    assert "Unable to find matching target" in found["entries-misread"].message
    options = {"server": "sglang", "target": "h100", "kv_cache": "none", "no_verify": True}
    report = qconvert.repair(folder, output=tmp_path / "repaired", **options)
    assert report.verdict == "pass" and "`ignore`" in report.repair["changed"][0]


def test_entries_are_written_for_the_names_that_sglang_asks_under(family_of, written):
    """Its Mixtral leaves `model.` out of them."""
    model, ignore = family_of("mixtral"), ("*.o_proj",)
    assert "declared-but-unquantized" in errors(
        verified(written(model, "vllm", "h100", ignore)).findings
    )
    for server in ("sglang", "vllm"):
        assert verified(written(model, "sglang", "h100", ignore), server).verdict == "pass"


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_tower_stays_ignored_under_sglangs_prefix_and_can_be_quantized(family, family_of):
    for quantize_vision in (False, True):
        plan = planned(family_of(family), quantize_vision=quantize_vision)
        declared = parse_raw(plan.config["quantization_config"])
        assert server_of(NEWEST).module_schemes(plan.padded, declared) == plan.schemes
        assert any(map(plan.layout.is_multimodal, plan.schemes)) == quantize_vision
        assert not errors(plan.findings)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("qwen3_5", marks=pytest.mark.sweep)])
def test_qwen3_vls_tower_is_always_in_16_bits(family, family_of, written, tmp_path):
    plan = planned(family_of(family), quantize_vision=True)
    assert not any(map(plan.layout.is_multimodal, plan.schemes))
    assert "SGLang builds" in {x.code: x for x in plan.findings}["scheme-substituted"].message
    folder = written(family_of(family), "vllm", quantize_vision=True)
    assert "layer-not-quantizable" in errors(verified(folder).findings)
    options = {"server": "sglang", "target": "h100", "kv_cache": "none", "no_verify": True}
    assert qconvert.repair(folder, output=tmp_path / "repaired", **options).verdict == "pass"


@pytest.mark.sweep
def test_a_class_that_renames_every_entry_gets_plain_names(model_of, written, tmp_path):
    """The class that wraps transformers' own turns the target `Linear` into `model.Linear`."""

    def rename(config):
        config |= {"architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3"}

    model = altered(model_of(), tmp_path / "model", config=rename)
    assert "entries-misread" in errors(verified(written(model, "vllm")).findings)
    assert not errors(verified(written(model)).findings)


def test_a_layer_that_its_loader_fails_in_a_scheme_takes_another(family_of, written):
    model, module = family_of("deepseek_v3"), f"{BLOCK}.self_attn.q_a_proj"
    plan = planned(model, scheme="nvfp4a16")
    assert plan.schemes[module] == FP8_DYNAMIC and not errors(plan.findings)
    found = errors(verified(written(model, "vllm", scheme="nvfp4a16")).findings)
    assert found["server-cannot-load"].where == module


@pytest.mark.sweep
def test_shared_experts_in_another_scheme_are_kept_apart(family_of):
    plan = planned(family_of("deepseek_v3"))
    flags = server_of(NEWEST).scheme_flags
    mixed = {k: INT8 if "shared_experts" in k else x for k, x in plan.schemes.items()}
    assert flags(plan.layout, mixed) == ("--disable-shared-experts-fusion",)
    assert flags(plan.layout, plan.schemes) == ()


def test_weight_only_nvfp4_needs_equal_global_scales(model_of, written, tmp_path):
    def nudge(tensors):
        tensors[f"{BLOCK}.mlp.up_proj.weight_global_scale"] *= 1.001

    folder = altered(written(model_of(), scheme="nvfp4a16"), tmp_path / "copy", nudge)
    assert errors(verified(folder).findings)["server-fault"].where == "weight_global_scale"
    assert verified(folder, "vllm").verdict == "pass"


@pytest.mark.parametrize(
    ("config", "target", "dtype"),
    [
        ({"dtype": "bfloat16"}, "sm90", "bfloat16"),
        ({"dtype": "bfloat16", "model_type": "gemma2"}, "sm75", "float16"),
        ({"torch_dtype": "float32"}, "sm90", "float16"),
        ({}, "sm90", "float16"),
        ({"model_type": "gemma3_text"}, "sm90", "bfloat16"),
    ],
)
def test_the_type_that_it_computes_in(config, target, dtype):
    assert server_of(NEWEST).dtype(config, TARGETS[target]) == dtype
    assert not server_of(NEWEST).refuses_float16(config)


def test_the_launch_command(model_of, written):
    folder = written(model_of(), tp=2)
    words = shlex.split(qconvert.verify(folder, static=True, dtype="float16").serve_command)
    flags = ["--model-path", str(folder), "--tp-size", "2", "--dtype", "float16"]
    assert words == ["sglang", "serve", *flags]
    contents = read_contents(open_checkpoint(folder))
    launch = Launch(contents.checkpoint, contents.layout)

    def command(server=NEWEST, **changes):
        return server_of(server).serve_command(replace(launch, **changes))

    assert command(parse_server("sglang==0.5.2")).startswith("python -m sglang.launch_server --m")
    assert command(kv_cache_dtype="fp8").endswith("--kv-cache-dtype fp8_e4m3")
    assert command(without_audio=True).endswith("""--limit-mm-data-per-request '{"audio": 0}'""")
    assert "--kv-cache-dtype" not in command(kv_cache_dtype="float16")


def test_an_embedder_and_a_draft_have_flags_of_their_own(model_of, written, tmp_path):
    def as_classifier(config):
        config["architectures"] = ["LlamaForSequenceClassification"]

    def rename_head(tensors):
        tensors["score.weight"] = tensors.pop("lm_head.weight")[:2].clone()

    def command(folder):
        contents = read_contents(open_checkpoint(folder), NEWEST)
        return server_of(NEWEST).serve_command(Launch(contents.checkpoint, contents.layout))

    scorer = altered(model_of(), tmp_path / "scorer", rename_head, as_classifier)
    assert command(scorer).endswith("--is-embedding")
    draft = written(make_draft(tmp_path / "draft", *DRAFTS["eagle3"]))
    assert f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {draft}" in command(
        draft
    )
    assert verified(draft).verdict == "incomplete" and "draft-unconfirmed" in by_code(
        verified(draft)
    )


@pytest.mark.sweep
def test_a_tower_that_cannot_be_split_is_served_whole(family_of):
    plan = planned(family_of("qwen2_5_vl", vision={"num_heads": 1}), tp=2)
    assert "--mm-enable-dp-encoder" in {x.code: x for x in plan.findings}["tower-unsplit"].fix


def test_memory_is_what_its_default_fraction_leaves(model_of):
    assert server_of(NEWEST).static_bytes(80 << 30, 1) == (80 * 1024 - 13952) << 20
    plan = planned(model_of(max_position_embeddings=10**9))
    assert "--context-length" in {x.code: x for x in plan.findings}["memory-tight"].fix
    found = errors(planned(model_of(), gpu_memory="3GB").findings)
    assert "--mem-fraction-static" in found["memory-insufficient"].fix


def test_it_reads_no_limit_on_replies_from_the_checkpoint(model_of, written, tmp_path):
    folder = altered(written(model_of()), tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 0}))
    assert "config-invalid" in errors(verified(folder, "vllm").findings)
    assert verified(folder).verdict == "pass"


def test_nothing_that_it_prints_or_writes_names_vllm(family_of, model_of, command, tmp_path):
    output, options = tmp_path / "output", ("--server", "sglang", "--target", "a100")
    sizes = [x for key, value in tiny.QUICK.items() for x in (f"--{key.replace('_', '-')}", value)]
    results = [
        command("plan", family_of("qwen3_moe"), *options, "--verbose"),
        command("plan", model_of(), "--server", "sglang", "--target", "t4"),
        command("quantize", model_of(), "-o", output, *options, *sizes, "--no-verify"),
        command("verify", output, "--static", "--verbose"),
        command("targets", *options),
    ]
    assert [x.status for x in results] == [0, 1, 0, 0, 0]
    texts = [x.out + x.err for x in results] + [
        render({"output": qconvert.verify(output, static=True)})
    ]
    texts += [(output / name).read_text() for name in ("README.md", "qconvert.json", "config.json")]
    assert not re.findall(r"(?i).{30}vllm(?!-only).{30}", "".join(texts).replace(str(tmp_path), ""))
    assert "for SGLang on" in texts[-3] and "sglang serve" in results[3].out
    assert json.loads(texts[-2])["options"]["server"] == str(parse_server("sglang"))
    assert "quantization_config" in read_config(output)


def test_a_recipe_names_the_server(model_of, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {model_of()}\ntarget: a100\nserver: SGLang 1.0.1\n")
    (job,) = load_jobs([recipe])
    assert parse_server(job.quantize["server"]) == NEWEST and job.suffix == "-auto-sm80"


@pytest.mark.parametrize("server", ["sglang", "sglang==0.5.4"])
def test_the_card_gives_its_command_and_the_scheme(model_of, tmp_path, server):
    given = {"target": "h100", "server": server, "samples": 1, "seq_len": 16}
    report = qconvert.quantize(model_of(), output=tmp_path / "out", **NEAREST | given)
    card = (tmp_path / "out/README.md").read_text()
    assert report.serve_command.replace(str(tmp_path / "out"), "out") in card
    assert "fp8-dynamic with a 16-bit KV cache, for SGLang" in card
    assert "- compressed-tensors\n- sglang\n" in card


def test_the_scheme_that_a_plan_already_has_is_not_urged_for_speed(folder_of):
    """DeepSeek's latent projections do not load in NVFP4, so they get weight-only fp8."""
    report = qconvert.plan(folder_of("deepseek_v3"), target="a100", server="sglang")
    fallbacks = {x.severity for x in report.findings if x.code == "scheme-fallback"}
    assert ("nvfp4a16" in report.schemes, fallbacks) == (True, {"note"})


def test_experts_that_its_loader_passes_over_fail_the_plan(folder_of):
    """Without a tower, Llama 4 gets Llama's loader, which knows no experts."""
    report = qconvert.plan(folder_of("llama4_text"), target="h100", server="sglang")
    assert report.verdict == "fail" and ".experts." in by_code(report)["server-cannot-load"].where


def test_a_class_that_was_not_built_in_the_scheme_gets_no_pass(folder_of):
    model = folder_of("glm4_moe")
    doubted = qconvert.plan(model, target="a100", server="sglang")
    assert doubted.verdict == "incomplete" and "server-fault-build" in by_code(doubted)
    assert qconvert.plan(model, target="h100", server="sglang").verdict == "pass"
