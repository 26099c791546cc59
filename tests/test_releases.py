"""What is written for a release of vLLM loads in it, and `verify` fails what does not."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from tiny import QUICK, altered, but_for_loops, by_code, make_tokenizer, read_config, read_tensors
from transformers import AutoConfig, AutoTokenizer

import qconvert
from qconvert.batch.jobs import load_jobs
from qconvert.checkpoint.rope import with_old_rope
from qconvert.checkpoint.tokenizer_config import respell_tokenizer
from qconvert.formats.schemes import SCHEMES
from qconvert.servers.base import Evidence, Release
from qconvert.servers.deployment import Deployment
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.linear_kernels import DENSE_KERNELS
from qconvert.servers.vllm.workarounds import fp8_cache_fault, kv_scale_kinds
from qconvert.targets.gpus import TARGETS

SETTINGS = "tokenizer_config.json"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


def errors(folder, server, target="sm90", **options):
    report = qconvert.verify(folder, static=True, target=target, server=server, **options)
    return {
        (x.code, at) for x in report.findings for at in (x.where, *x.also) if x.severity == "error"
    }


def with_settings(folder, copy, **changes):
    altered(folder, copy)
    (copy / SETTINGS).write_text(json.dumps(json.loads((copy / SETTINGS).read_text()) | changes))
    return copy


def kv_kinds(folder):
    return {x[-7] for x in read_tensors(folder) if x.endswith(("q_scale", "k_scale", "v_scale"))}


@pytest.fixture(scope="module")
def source(model_of):
    return model_of(head_dim=64)


@pytest.fixture(scope="module")
def default(source, tmp_path_factory):
    """As it is written when no server is named, with scales for q, k and v."""
    folder = tmp_path_factory.mktemp("default") / "out"
    return qconvert.quantize(source, output=folder, target="sm89", **QUICK), folder


@pytest.mark.parametrize(
    ("family", "head", "target", "expected"),
    [
        ("llama", 128, "sm90", {"0.9.1": "kv", "0.14.1": "kv", "0.15": "qkv", "0.19.1": "qkv"}),
        ("llama", 128, "sm80", {"0.10.2": "", "0.14.1": "kv", "0.15": "", "0.20": "qkv"}),
        ("llama", 128, "sm100", {"0.17": "", "0.19.1": "", "0.20": "qkv"}),
        ("llama", 128, "gfx942", {"0.19.1": "qkv", "0.20": "kv", "0.23": "kv", "0.24": "qkv"}),
        ("qwen3", 128, "sm90", {"0.12": "kv", "0.13": "qkv"}),
        ("qwen3_moe", 128, "sm90", {"0.9.1": "", "0.17.1": "", "0.18": "qkv"}),
        ("qwen3_next", 256, "sm90", {"0.12": "", "0.13": "", "0.14": "qkv"}),
        ("gemma", 256, "sm90", {"0.24": "", "0.25": "qkv"}),
        ("phi3", 96, "sm86", {"0.12": "", "0.35": ""}),
        ("phi3", 96, "sm89", {"0.18": "kv", "0.20": "kv", "0.21": "kv", "0.22": "qkv"}),
        ("llama", 512, "sm80", {"0.21": "", "0.22": "qkv"}),
        ("gemma3", 256, "sm80", {"0.12": "kv", "0.13": "", "0.34": "", "0.35": "qkv"}),
        ("gemma3", 256, "sm90", {"0.15": "kv", "0.21": "kv", "0.22": "qkv"}),
        ("gemma3_text", 256, "sm80", {"0.34": "qkv"}),
    ],
)
def test_the_scales_that_each_release_gets(family, head, target, expected):
    def kinds(server):
        config = {"model_type": family, "head_dim": head}
        deployment = Deployment(TARGETS[target], parse_server(server), 1, True)
        is_faulty = fp8_cache_fault(config, None, deployment)
        return "" if is_faulty else "".join(kv_scale_kinds(config, None, deployment))

    assert {server: kinds(server) for server in expected} == expected


@pytest.mark.parametrize(
    ("target", "server", "kinds"), [("sm90", "0.12", "kv"), ("sm89", "0.18", "")]
)
def test_quantize_and_repair_write_what_the_release_loads(
    source, default, tmp_path, target, server, kinds
):
    options = {"target": target, "server": server, **QUICK}
    assert errors(default[1], server, target)
    made = qconvert.quantize(source, output=tmp_path / "made", **options)
    mended = qconvert.repair(default[1], output=tmp_path / "mended", no_verify=True, **options)
    assert (made.verdict, mended.verdict) == ("pass", "pass")
    assert kv_kinds(tmp_path / "made") == kv_kinds(tmp_path / "mended") == set(kinds)
    assert ("--kv-cache-dtype fp8" in made.serve_command) == bool(kinds)


def test_an_fp8_cache_that_would_not_work_fails_the_plan(source, model_of):
    garbage = qconvert.plan(source, target="sm120", server="0.17.1", kv_cache="fp8")
    assert (garbage.verdict, "garbage" in garbage.findings[0].message) == ("fail", True)
    unserved = qconvert.plan(model_of(), target="a100", kv_cache="fp8")
    assert by_code(unserved)["kv-cache-unsupported"].where == "head_dim"
    assert qconvert.plan(model_of(), target="a100").verdict == "pass"


def test_scales_are_misread_whatever_the_flag_but_only_if_they_are_not_one(default, tmp_path):
    def ones(tensors):
        for name in tensors:
            if name.endswith(("q_scale", "k_scale", "v_scale")):
                tensors[name].fill_(1)

    folder, misread = default[1], {("server-fault-kv", "kv_cache_scheme")}
    assert errors(folder, "0.16", "sm89") == misread
    assert errors(folder, "0.16", "sm89", kv_cache_dtype="bfloat16") == misread  # it is overridden
    assert errors(altered(folder, tmp_path / "ones", ones), "0.17", "sm89") == set()


def test_a_cache_that_the_release_forces_on_is_the_one_that_is_judged(default):
    options = {"static": True, "target": "sm90", "kv_cache_dtype": "bfloat16"}
    caches = [qconvert.verify(default[1], server=x, **options) for x in ("0.21", "0.22")]
    assert [report.kv_cache_dtype for report in caches] == ["fp8_e4m3", "bfloat16"]


def test_the_report_the_screen_and_the_card_state_the_oldest_release(default, command):
    report, folder = default
    assert report.to_dict()["oldest_server"] == "vllm==0.20.0"
    assert "vLLM 0.20.0" in (folder / "README.md").read_text().replace("\\", "")
    assert "with vLLM 0.20.0 or later" in command("verify", folder, "--static").out
    assert qconvert.verify(folder, static=True, target="sm90").oldest_server == "vllm==0.15.0"
    assert qconvert.verify(folder, static=True, target="sm75").oldest_server is None


@pytest.mark.parametrize(
    ("scheme", "target", "oldest"),
    [
        ("fp8-dynamic", "sm90", "0.9.1"),
        ("fp8-dynamic", "sm120", "0.9.2"),
        ("nvfp4", "sm100", "0.14.0"),
    ],
)
def test_no_release_after_the_oldest_fails(checkpoint_of, scheme, target, oldest):
    folder = checkpoint_of(scheme, kv_cache="none", method="nearest")
    assert qconvert.verify(folder, static=True, target=target).oldest_server == f"vllm=={oldest}"


def test_scale_dtype_is_left_out_where_it_is_refused(model_of, checkpoint_of, tmp_path):
    newest = checkpoint_of("nvfp4a16", kv_cache="none", method="nearest")
    refused = {("config-too-new", "config_groups.group_0.weights.scale_dtype")}
    found = [errors(newest, server) for server in ("0.10.1", "0.10.2", "0.13", "0.14")]
    assert found == [set(), refused, refused, set()]
    options = {"target": "sm90", "server": "0.13", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(
        model_of(), output=tmp_path / "made", scheme="nvfp4a16", method="nearest", **options
    )
    qconvert.repair(newest, output=tmp_path / "mended", **options)
    for name in ("made", "mended"):
        assert "scale_dtype" not in (tmp_path / name / "config.json").read_text()


def test_rope_is_written_as_transformers_4_reads_it(model_of, tmp_path):
    def new_spelling(config):
        config["rope_parameters"] = YARN | {"rope_theta": 1e6}
        config.pop("rope_theta", None), config.pop("rope_scaling", None)

    source = altered(model_of(), tmp_path / "source", config=new_spelling)
    options = {"target": "sm90", "server": "0.11.2", "kv_cache": "none", **QUICK}
    report = qconvert.quantize(source, output=tmp_path / "out", **options)
    assert [x for x in but_for_loops(report) if x.severity != "note"] == []
    written = read_config(tmp_path / "out")
    assert (report.verdict, written["rope_theta"]) == ("pass", 1e6)
    assert written["rope_scaling"].items() >= YARN.items()

    theirs = altered(tmp_path / "out", tmp_path / "theirs", config=new_spelling)
    overlooked = {("config-too-new", "rope_parameters")}
    assert errors(theirs, "0.11.2") == errors(theirs, "0.19.0", reference=source) == overlooked
    assert errors(theirs, "0.19.1") == set()
    assert qconvert.verify(theirs, static=True, server="0.24", strict=True).verdict == "pass"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_theta": 5e5}),
        ("qwen3_next", {"rope_theta": 1e7, "partial_rotary_factor": 0.5}),
        ("phi3", {"rope_scaling": LONG, "max_position_embeddings": 8192}),
        ("gemma3_text", {"rope_local_base_freq": 2e4}),
        ("gemma3", {"text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}),
        ("qwen2_5_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}),
    ],
)
def test_the_old_spelling_means_the_same_to_transformers_5(tmp_path, family, settings):
    def meaning():
        found = AutoConfig.from_pretrained(tmp_path).get_text_config().rope_parameters
        sets = found if "full_attention" in found else {"": found}
        return {(at, k): v for at, x in sets.items() for k, v in x.items() if k != "type"}

    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    before, old = meaning(), with_old_rope(read_config(tmp_path), any_family=False)
    (tmp_path / "config.json").write_text(json.dumps(old))
    assert "rope_parameters" not in old.get("text_config", old)
    assert meaning() == before


@pytest.mark.parametrize(
    ("key", "value"),
    [("extra_special_tokens", ["<s>", "</s>"]), ("tokenizer_class", "TokenizersBackend")],
)
def test_tokenizer_settings_that_transformers_4_stops_on(checkpoint_of, tmp_path, key, value):
    theirs = with_settings(checkpoint_of(kv_cache="none"), tmp_path / "theirs", **{key: value})
    assert errors(theirs, "0.15.1") == {("tokenizer-too-new", f"{SETTINGS}: {key}")}
    either = qconvert.verify(theirs, static=True, server="0.23")
    assert by_code(either)["tokenizer-too-new"].severity == "warning"
    assert qconvert.verify(theirs, static=True, target="sm90").oldest_server == "vllm==0.19.1"
    out = tmp_path / "out"
    report = qconvert.repair(theirs, target="sm90", server="0.15.1", output=out, no_verify=True)
    assert (report.verdict, key in str(report.repair["changed"])) == ("pass", True)


def test_a_respelled_tokenizer_is_the_same_to_transformers_5(tmp_path):
    def facts():
        loaded = AutoTokenizer.from_pretrained(tmp_path)
        return loaded.encode("a<tool>b<img>"), sorted(loaded.all_special_tokens), loaded.image_token

    plain = make_tokenizer()
    tokens = {"extra_special_tokens": ["<tool>"], "image_token": "<img>"}
    type(plain)(tokenizer_object=plain.backend_tokenizer, **tokens).save_pretrained(tmp_path)
    before = facts()
    assert respell_tokenizer(tmp_path) == ["tokenizer_class", "extra_special_tokens"]
    assert (facts(), respell_tokenizer(tmp_path)) == (before, [])
    written = json.loads((tmp_path / SETTINGS).read_text())
    assert written["additional_special_tokens"] == ["<tool>"]
    assert written["extra_special_tokens"] == {"image_token": "<img>"}


def test_transformers_4_is_told_not_to_add_a_token_that_5_does_not(model_of, tmp_path):
    folder = with_settings(model_of(), tmp_path / "model", tokenizer_class="LlamaTokenizer")
    assert respell_tokenizer(folder) == ["add_bos_token"]
    assert json.loads((folder / SETTINGS).read_text())["add_bos_token"] is False


@pytest.mark.parametrize(
    ("kind", "server", "severity"),
    [
        ("LlamaTokenizerFast", "vllm==0.17.0", "error"),
        ("LlamaTokenizerFast", None, "warning"),
        ("PreTrainedTokenizerFast", "vllm==0.17.0", "warning"),
    ],
)
def test_a_changed_flag_fails_where_prompts_gain_a_token(
    checkpoint_of, model_of, tmp_path, kind, server, severity
):
    original, ours = (
        with_settings(folder, tmp_path / str(adds), tokenizer_class=kind, add_bos_token=adds)
        for folder, adds in ((model_of(), False), (checkpoint_of(kv_cache="none"), True))
    )
    settings = {"reference": original, "target": "sm120", "server": server}
    found = by_code(qconvert.verify(ours, static=True, **settings))
    assert found["tokenizer-differs"].severity == severity
    mended = qconvert.repair(ours, output=tmp_path / "out", no_verify=True, **settings)
    assert mended.verdict == "pass"
    flag = json.loads((tmp_path / "out" / SETTINGS).read_text())["add_bos_token"]
    assert flag == (severity == "warning")


@pytest.mark.parametrize(("family", "severity"), [("llama", "error"), ("qwen3", "warning")])
def test_a_tied_modelopt_head_on_0_24(model_of, tmp_path, family, severity):
    def to_fp8(tensors):
        for name in [x for x in tensors if x.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] * 256).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor(1 / 256)
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.05)

    def declare(config):
        declared = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
        config["quantization_config"] = declared

    tied = altered(model_of(family, tie_word_embeddings=True), tmp_path / "tied", to_fp8, declare)
    found = [
        [(x.where, x.severity) for x in report.findings if x.code == "server-fault"]
        for server in ("0.23", "0.24.0", "0.25")
        for report in [qconvert.verify(tied, static=True, target="sm90", server=server)]
    ]
    assert found == [[], [("tie_word_embeddings", severity)], []]


@pytest.mark.parametrize(
    ("file", "fails", "passes"),
    [
        ("consolidated.safetensors", "0.35", "0.11.2"),
        ("original/consolidated-00001.safetensors", "0.12", "0.11.2"),
        ("params.json", "0.15.1", "0.16"),
    ],
)
def test_mistrals_files_that_take_the_checkpoints_place(
    checkpoint_of, tmp_path, file, fails, passes
):
    folder = altered(checkpoint_of(kv_cache="none"), tmp_path / "both")
    index = {"weight_map": dict.fromkeys(read_tensors(folder), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / file).parent.mkdir(exist_ok=True)
    shutil.copy(folder / "model.safetensors", folder / file)
    assert (errors(folder, fails), errors(folder, passes)) == ({("file-stray", file)}, set())


def test_a_family_or_a_mix_of_experts_that_the_release_predates(family_of):
    def faults(family, server, **options):
        report = qconvert.plan(family_of(family), target="sm90", server=server, **options)
        return [x.where for x in report.findings if x.severity == "error"]

    assert (faults("qwen3_5", "0.16"), faults("qwen3_5", "0.17")) == (["architectures"], [])
    apart = {"ignore": "*.1.mlp.experts.*"}
    assert faults("qwen3_moe", "0.11.2", **apart) == ["experts"]
    assert faults("qwen3_moe", "0.12", **apart) == faults("qwen3_moe", "0.11.2") == []


@pytest.mark.parametrize(
    ("server", "gemm"), [("0.24", "fp8-block"), ("0.35", "fp8-block-weight-only")]
)
def test_the_run_has_the_arithmetic_of_the_named_release(checkpoint_of, monkeypatch, server, gemm):
    """On sm89, fp8-block went from Triton, which rounds the inputs, to Marlin, which does not."""
    self_tested = []

    def check_ahead(contents, serving, *rest):
        self_tested.append(serving.gemm(SCHEMES["fp8-block"]))

    monkeypatch.setattr("qconvert.commands.self_test.check_ahead", check_ahead)
    report = qconvert.verify(checkpoint_of("fp8-block"), target="sm89", server=server, **QUICK)
    assert gemm in re.findall(r"[\w-]+", report.execution["kernels"])
    assert self_tested == [gemm]


@pytest.mark.parametrize(("server", "smallest"), [("0.11.2", "nvfp4a16"), ("0.12", "nvfp4")])
def test_a_size_is_met_with_a_scheme_that_the_named_release_runs(source, server, smallest):
    report = qconvert.plan(source, target="sm120", server=server, max_size="420kB")
    assert (report.verdict, report.schemes) == ("pass", [smallest])


@pytest.mark.usefixtures("fresh_kernels")
def test_the_default_scheme_is_that_of_the_named_release(source, monkeypatch, tmp_path):
    """No real release changes it, so one that never was is given only a weight-only kernel."""
    rows = DENSE_KERNELS["fp8-dynamic"]
    only = Evidence("a test", Release(0, 30, 7), Release(0, 30, 8))
    added = replace(rows[-1], targets="sm90", evidence=only)
    monkeypatch.setitem(DENSE_KERNELS, "fp8-dynamic", (added, *rows))
    for server, scheme in (("0.30.7", "int8"), ("0.30.8", "fp8-dynamic")):
        assert qconvert.plan(source, target="sm90", server=server).schemes == [scheme]
        recipe = tmp_path / "recipe.yaml"
        recipe.write_text(f"{{name: m, model: {source}, target: sm90, server: {server}}}")
        assert [job.name for job in load_jobs([recipe])] == [f"m-{scheme}-sm90"]
