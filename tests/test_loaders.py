"""What each release's loader takes, drops or dies on, in plans and in checkpoints."""

import json

import pytest
import torch
from tiny import QUICK, altered, by_code, read_tensors

import qconvert
from qconvert.checkpoint.read import open_checkpoint
from qconvert.commands.plan import decide
from qconvert.options import PlanOptions
from qconvert.planning.source_model import read_original
from qconvert.servers.generated import part
from qconvert.servers.loaders.names import COMPRESSED_TENSORS, SPELLINGS, Fate, in_block
from qconvert.servers.vllm.architectures.table import architecture_named, table_release

SGLANG = "sglang==1.0.1"
KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
QKV, KV = ("q_scale", "k_scale", "v_scale"), ("k_scale", "v_scale")
OF_PROJECTIONS = ("k_proj.k_scale", "v_proj.v_scale")
OF_LOADERS = ("server-fault-kv", "server-cannot-load")


def planned(source, server, **options):
    return decide(PlanOptions(model=str(source), target="h100", server=server, **options))


def written(source, server, **options):
    scales = planned(source, server, **options).kv_scales
    return {name.removeprefix(f"{module}.") for name, (module, _) in scales.items()}


def with_spare(source, copy, spellings, value=0.5):
    """The 16-bit model with these tensors in each attention module, and a kv_cache_scheme."""
    modules = read_original(open_checkpoint(source))[1].attention_modules
    added = {f"{x}.{y}": torch.full((1,), value) for x in modules for y in spellings}
    declared = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    declared = {"quantization_config": declared | {"kv_cache_scheme": KV_SCHEME}}
    return altered(source, copy, lambda x: x.update(added), lambda x: x.update(declared))


def faults(folder, server, **options):
    report = qconvert.verify(folder, static=True, target="h100", server=server, **options)
    return [x for x in report.findings if x.code in OF_LOADERS]


def told(folder, server, **options):
    """How the first error ends, and which scales the errors are about."""
    ends = {"KeyError": "KeyError", "ValueError": "ValueError", "assertion": "assertion"}
    ends["1.0 for all"] = "dropped"
    errors = [x for x in faults(folder, server, **options) if x.severity == "error"]
    places = {x.rpartition(".")[2] for error in errors for x in (error.where, *error.also)}
    return places | {short for x in errors[:1] for text, short in ends.items() if text in x.message}


BOTH = {"q_scale", "k_scale"}
DIES_ON_Q, DIES, DROPS = {"q_scale", "KeyError"}, {*BOTH, "KeyError"}, {"k_scale", "dropped"}
sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    ("name", "server", "errors", "scales"),
    [
        ("llama", "0.9.0", DIES_ON_Q, KV),
        ("llama", "0.14.1", DIES_ON_Q, KV),
        ("llama", "0.15", set(), QKV),
        *((x, "0.14.1", DIES_ON_Q, KV) for x in ("mistral", "phi3", "gemma2", "gemma3_text")),
        ("mixtral", "0.14.1", DIES_ON_Q, KV),
        *((x, "0.12", DIES_ON_Q, KV) for x in ("qwen2", "qwen3")),
        *((x, "0.13", set(), QKV) for x in ("qwen2", "qwen3")),
        ("qwen3_moe", "0.9.1", DIES, ()),
        ("qwen3_moe", "0.17.1", DIES, ()),
        ("qwen3_moe", "0.18", set(), QKV),
        pytest.param("qwen3_vl_moe", "0.17.1", DIES, (), marks=sweep),
        ("gemma", "0.24", DIES, ()),
        ("gemma", "0.25", set(), QKV),
        # The Transformers backend kept its attention where no loader looks.
        ("olmo2", "0.28", {*BOTH, "ValueError"}, ()),
        ("olmo2", "0.30", set(), QKV),
        *((x, SGLANG, set(), KV) for x in ("llama", "mistral", "phi3")),
        pytest.param("qwen3_5", SGLANG, set(), KV, marks=sweep),
        *((x, SGLANG, DIES_ON_Q, KV) for x in ("gemma2", "gemma3_text", "gemma3")),
        ("gemma", SGLANG, DIES, ()),
        pytest.param("qwen2_vl", SGLANG, DIES, (), marks=sweep),
        ("qwen3_next", SGLANG, {*BOTH, "assertion"}, OF_PROJECTIONS),
        *((x, SGLANG, DROPS, ()) for x in ("qwen2", "mixtral", "qwen3", "qwen3_moe")),
        ("qwen3_vl", SGLANG, DROPS, ()),
        *(pytest.param(x, SGLANG, DROPS, (), marks=sweep) for x in ("qwen2_5_vl", "qwen3_vl_moe")),
    ],
)
def test_the_fate_of_kv_scales(folder_of, tmp_path, name, server, errors, scales):
    source = folder_of(name)
    assert told(with_spare(source, tmp_path / "usual", QKV), server) == errors
    assert written(source, server) == set(scales)
    if scales and scales != QKV:
        assert told(with_spare(source, tmp_path / "ours", scales), server) == set()


def test_qwen3_moe_drops_what_it_does_not_die_on(folder_of, tmp_path):
    assert told(with_spare(folder_of("qwen3_moe"), tmp_path / "kv", KV), "0.17.1") == DROPS


def test_a_layer_that_an_older_release_builds_in_16_bits(folder_of, tmp_path):
    source, module = folder_of("lfm2"), "model.layers.0.conv.in_proj"
    assert [module in planned(source, x).schemes for x in ("0.26", "0.27")] == [False, True]
    qconvert.quantize(source, output=tmp_path / "out", target="h100", no_verify=True)
    (finding,) = faults(tmp_path / "out", "0.26")
    assert (finding.where, "upgrade to vLLM 0.27.0" in finding.fix) == (module, True)


def test_a_cache_whose_scales_would_be_dropped_is_refused(folder_of):
    report = qconvert.plan(folder_of("qwen3"), target="h100", server=SGLANG, kv_cache="fp8")
    finding = by_code(report)["server-fault-kv"]
    assert (report.verdict, "--kv-cache none" in finding.fix) == ("fail", True)


def test_the_remedy_names_the_release_or_the_command(folder_of, tmp_path):
    folder = with_spare(folder_of("gemma2"), tmp_path / "usual", QKV)
    assert "upgrade to vLLM 0.15.0" in faults(folder, "0.11")[0].fix
    assert faults(folder, SGLANG)[0].fix.startswith(f"run `qconvert repair` with --server {SGLANG}")


def test_scales_that_do_no_harm(folder_of, tmp_path):
    for name in ("qwen3", "qwen3_next"):
        assert told(with_spare(folder_of(name), tmp_path / name, QKV, 1.0), SGLANG) == set()
    unused = with_spare(folder_of("qwen3"), tmp_path / "unused", QKV)
    assert told(unused, SGLANG, kv_cache_dtype="bfloat16") == set()


def test_a_loader_that_was_not_tried_only_warns(folder_of, tmp_path, monkeypatch):
    from qconvert.servers.loaders.table import Loader

    monkeypatch.setattr(Loader, "_fates", lambda *_: {})
    (finding,) = faults(with_spare(folder_of("llama"), tmp_path / "usual", QKV), "0.22")
    assert (finding.severity, "unconfirmed" in finding.message) == ("warning", True)
    assert written(folder_of("llama"), "0.22") == set()


def test_zero_points_and_buffers(folder_of, tmp_path):
    zeros = with_spare(folder_of("llama"), tmp_path / "zeros", (*KV, "k_zero_point"))
    assert told(zeros, "0.14.1") == {"k_zero_point", "KeyError"}
    assert told(zeros, "0.15") == told(zeros, SGLANG) == set()
    rotary = with_spare(folder_of("gemma2"), tmp_path / "rotary", (*KV, "rotary_emb.inv_freq"))
    assert [told(rotary, x) for x in ("0.22", SGLANG)] == [set(), {"inv_freq", "KeyError"}]


def test_a_stored_tied_head_is_left_out_where_it_stops_the_loader(folder_of, tmp_path):
    def twice(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    def tie(config):
        config["tie_word_embeddings"] = True

    source = altered(folder_of("gemma2"), tmp_path / "source", twice)
    assert [x.where for x in faults(source, "0.35")] == ["lm_head.weight"]
    llama = altered(folder_of("llama"), tmp_path / "llama", twice, tie)
    assert faults(llama, "0.30") == faults(llama, "0.35") == []
    assert "lm_head.weight" in planned(source, SGLANG).outputs
    options = {"target": "h100", "server": "0.35", "kv_cache": "none", "no_verify": True}
    qconvert.quantize(source, output=tmp_path / "out", **options)
    assert "lm_head.weight" not in read_tensors(tmp_path / "out")
    report = qconvert.verify(tmp_path / "out", reference=source, static=True)
    assert report.verdict == "pass"


def test_a_tower_is_named_as_the_release_wants_it(folder_of):
    source, old = folder_of("gemma3"), "vision_tower.vision_model.encoder.layers."
    for server in ("0.12", SGLANG):
        report = qconvert.verify(source, static=True, server=server)
        assert by_code(report)["tower-unchecked"].where == "vision_tower.encoder.layers"
        assert any(x.startswith(old) for x in planned(source, server).outputs)


def test_repair_writes_the_scales_that_sglang_loads(model_of, tmp_path):
    usual = tmp_path / "usual"
    qconvert.quantize(model_of("gemma2"), output=usual, target="h100", no_verify=True, **QUICK)
    options = {"target": "h100", "server": SGLANG, "no_verify": True, **QUICK}
    assert qconvert.repair(usual, output=tmp_path / "out", **options).verdict == "pass"
    scales = {x.rpartition(".")[2] for x in read_tensors(tmp_path / "out")} & set(QKV)
    assert scales == set(KV)


def test_targets_lists_the_loaders_faults(command):
    listed = json.loads(command("targets", "--target", "h100", "--server", SGLANG, "--json").out)
    assert {"q_scale", "k_scale"} <= {x["where"] for x in listed["targets"][0]["faults"]}


def test_the_stand_ins_agree_with_the_classes_that_were_really_built():
    release, compared = table_release(), 0
    for name, row in part("vllm", "loaders").of(release).items():
        architecture = architecture_named((name,))
        built = architecture.row.get("kv_scales", {}) if architecture.runner == "generate" else {}
        for module, fates in built.items():
            letters = row.get("attention", {}).get(in_block(module.replace("#", "0")), {})
            letters = letters.get(COMPRESSED_TENSORS)
            if not letters or any(x in module for x in ("vis", "audio", "encoder")):
                continue
            ours = dict(zip(SPELLINGS[COMPRESSED_TENSORS], map(Fate, letters), strict=True))
            for spelling in fates.keys() & ours.keys():
                fate = ours[spelling]
                said = "error" if fate.is_fatal else {"L": "loaded", ".": "skipped"}.get(fate)
                assert said == fates[spelling], (name, spelling)
                compared += 1
    assert compared > 250


@sweep
def test_scales_under_the_projections_are_written_and_used(folder_of, tmp_path):
    options = {"target": "h100", "server": SGLANG, "kv_cache": "fp8", **QUICK}
    report = qconvert.quantize(folder_of("qwen3_next"), output=tmp_path / "out", **options)
    assert (report.verdict, report.kv_cache_dtype) == ("pass", "fp8_e4m3")
    stored = read_tensors(tmp_path / "out")
    assert all(any(x.endswith(end) for x in stored) for end in OF_PROJECTIONS)


def test_published_names_that_one_release_misses_call_for_the_next(folder_of):
    report = qconvert.verify(folder_of("qwen3_vl"), static=True, server="sglang==0.5.9")
    assert by_code(report)["tower-unchecked"].fix.startswith("upgrade to SGLang 0.5.10.post1")
