import json
import re
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import get_args

import pytest

from qconvert.checkpoint.quantization.dialects import DIALECTS
from qconvert.errors import QconvertError
from qconvert.findings import merge
from qconvert.formats.schemes import SCHEMES, SUGGESTED
from qconvert.kernels.interface import BUNDLED_GEMMS
from qconvert.servers.base import Release, ServedModel
from qconvert.servers.faults import check_faults
from qconvert.servers.lookup import served_gemm, serving_kernel
from qconvert.servers.support import known_faults, native_schemes
from qconvert.servers.versions import installed_server, parse_server
from qconvert.servers.vllm.known_faults import FAULTS
from qconvert.servers.vllm.linear_kernels import DENSE_KERNELS
from qconvert.servers.vllm.moe_kernels import EXPERT_KERNELS
from qconvert.servers.vllm.versions import NEWEST
from qconvert.targets.gpus import TARGETS, Generation, card_memory, parse_memory, usable_memory

ROOT = Path(__file__).parent.parent
GIB = 2**30
SERVERS = [Release(0, 9, 1), Release(0, 9, 2), *(Release(0, minor) for minor in range(10, 36))]
ONE_OF_A_KIND = ["sm121"]  # has faults that the rest of its generation lacks
ROWS = [row for table in (DENSE_KERNELS, EXPERT_KERNELS) for rows in table.values() for row in rows]


def kernel(scheme, target, server=None, experts=False):
    return serving_kernel(SCHEMES[scheme], TARGETS[target], parse_server(server), experts)


def faults(target, server, scheme="", tower=False, experts=False, **changes):
    names = frozenset(scheme.split())
    served = ServedModel(
        target=TARGETS.get(target),
        server=parse_server(server),
        model_type="llama",
        quant_method="compressed-tensors" if names else None,
        schemes=names,
        tower_schemes=names if tower else frozenset(),
        expert_schemes=names if experts else frozenset(),
        kv_cache_dtype="bfloat16",
        has_kv_scales=False,
    )
    return merge(check_faults(replace(served, **changes)))


def kinds(findings):
    return {(finding.code, finding.severity) for finding in findings}


@pytest.mark.parametrize(
    ("text", "version"),
    [
        *((text, "0.9.1") for text in ("vllm==0.9.1", "vllm 0.9.1", " vllm-0.9.1 ", "0.9.1+cu128")),
        *((text, NEWEST.version) for text in (None, "vllm", "latest")),
        ("vLLM=0.11", "0.11.0"),
        ("0.11.2.dev12+g1a2b3c4.d20251201", "0.11.2"),
        ("v0.13.0rc1", "0.13.0"),
        ("0.10.1.1", "0.10.1"),
        ("0.8.5.post1", "0.8.5"),
    ],
)
def test_servers_as_people_type_them(text, version):
    server = parse_server(text)
    assert str(server) == f"vllm=={version}"
    assert parse_server(str(server)) == server


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("lmdeploy==0.5", "only for vLLM and SGLang, not for 'lmdeploy'"),
        ("TensorRT-LLM", "only for vLLM"),
        *((text, "cannot read") for text in ("", "vllm>=0.9", "11", "0.9.x", "vllm==")),
    ],
)
def test_what_is_no_vllm_version_is_refused(text, reason):
    with pytest.raises(QconvertError, match=reason):
        parse_server(text)


def test_versions_are_ordered_by_number():
    assert parse_server("0.9.2") < parse_server("0.10") < NEWEST


@pytest.mark.parametrize(
    ("version", "server"),
    [("0.32.0+cpu", Release(0, 32)), ("0.1.dev1+gabc", None), ("dev", None), (None, None)],
)
def test_the_installed_server(monkeypatch, version, server):
    def find(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", find)
    assert installed_server() == server


def test_every_rule_has_a_source_known_targets_and_some_version():
    for row in (*ROWS, *FAULTS):
        assert row.evidence.source
        assert set(row.targets.split()) <= {*get_args(Generation), *ONE_OF_A_KIND}
        assert any(row.evidence.holds(server) for server in (*SERVERS, NEWEST))


def test_padding_meets_every_need_and_no_release_falls_between_rows():
    for scheme, target, experts in product(SCHEMES.values(), TARGETS.values(), (False, True)):
        kernels = [serving_kernel(scheme, target, server, experts) for server in SERVERS]
        if scheme in SUGGESTED:
            assert all(kernels) or not any(kernels)
        elif not scheme.format.is_packed_in_words:  # whose rows are generated, gaps and all
            assert (is_served := [*map(bool, kernels)]) == sorted(is_served), (scheme.name, target)
        for one in filter(None, kernels):
            assert BUNDLED_GEMMS[one.gemm].storage == scheme.storage and one.source
            needs = (one.needs_rows, one.needs_columns, one.needs_width)
            assert all(one.prefers % need == 0 for need in needs)


@pytest.mark.parametrize(
    ("scheme", "target", "before", "since", "strict", "lenient"),
    [
        ("nvfp4", "sm120", "0.15.1", "0.16", (32, 32), (1, 16)),
        ("nvfp4a16", "sm80", "0.23", "0.24", (64, 64), (1, 16)),
        ("fp8-dynamic", "sm86", "0.23", "0.24", (64, 64), (1, 1)),
        ("fp8-block", "sm120", "0.23", "0.24", (128, 128), (64, 128)),
        ("fp8-dynamic", "sm90", "0.9.1", "0.35", (1, 1), (1, 1)),
        ("fp8-dynamic", "gfx942", "0.9.1", "0.35", (16, 16), (16, 16)),
    ],
)
def test_needs_follow_the_release(scheme, target, before, since, strict, lenient):
    old, new = kernel(scheme, target, before), kernel(scheme, target, since)
    assert (old.needs_rows, old.needs_columns) == strict
    assert (new.needs_rows, new.needs_columns) == lenient


def test_experts_have_kernels_of_their_own():
    assert kernel("nvfp4", "sm120", experts=True).needs_width == 64
    assert kernel("nvfp4", "sm100", experts=True).needs_width == 16
    assert kernel("nvfp4a16", "sm100", experts=True).needs_hidden == 64
    assert kernel("fp8-block", "sm80", experts=True).needs_width == 128
    assert kernel("int8", "sm120", experts=True).server_flags == ()
    assert kernel("fp8-dynamic", "cpu", experts=True) is None
    block, ada = SCHEMES["fp8-block"], TARGETS["sm89"]
    assert served_gemm(block, ada, NEWEST) == "fp8-block-weight-only"
    assert served_gemm(block, ada, NEWEST, experts=True) == "fp8-block"


@pytest.mark.parametrize(
    ("scheme", "target", "experts", "need", "last", "first"),
    [
        ("fp8-dynamic", "sm80", True, "needs_width", "0.24", "0.25"),
        ("fp8-block", "sm120", False, "needs_rows", "0.35", "0.36"),
    ],
)
def test_a_need_ends_with_the_release_that_pads_or_declines(
    scheme, target, experts, need, last, first
):
    kernels = (kernel(scheme, target, server, experts) for server in (last, first))
    assert [(getattr(x, need), x.shapes_unconfirmed) for x in kernels] == [(64, ""), (1, "")]


def test_needs_are_unconfirmed_in_releases_that_were_not_read():
    native = DIALECTS["fp8"].own(SCHEMES["fp8-block"])
    read, unread, refined = (
        serving_kernel(native, TARGETS["sm90"], parse_server(x), True)
        for x in ("0.28", "0.30", None)
    )
    assert (read.needs_width, read.shapes_unconfirmed) == (128, "")
    assert unread.needs_width == 128 and "0.29.0 to 0.35.0" in unread.shapes_unconfirmed
    assert refined.needs_width == 32


def test_fp8_on_sm120_names_the_missing_kernel_and_the_release_that_has_it():
    (fault,) = faults("sm120", "0.9.1", "fp8-dynamic")
    assert (fault.code, fault.severity, fault.subject) == ("server-fault", "error", "server")
    assert "Expected a.dtype() == torch::kInt8" in fault.message
    assert "cutlass_scaled_mm_sm120" in fault.message and "0.9.2" in fault.fix
    assert faults("sm120", "0.9.2", "fp8-dynamic") == faults("sm90", "0.9.1", "fp8-dynamic") == []


def test_a_preview_of_the_mended_release_may_still_fail():
    (fault,) = faults("sm120", "0.9.2.dev44+gabc", "fp8-dynamic")
    assert fault.severity == "warning" and "unconfirmed" in fault.message
    assert kinds(faults("sm120", "0.10.0rc1", "int8")) == {("server-fault", "error")}


@pytest.mark.parametrize(
    ("server", "severity", "words"),
    [
        ("0.9.1", "error", "!!!!"),
        ("0.9.2.dev1", "error", "!!!!"),
        ("0.12", "error", "Int8 not supported"),
        ("0.13", "warning", "VLLM_DISABLED_KERNELS=CutlassScaledMMLinearKernel"),
        ("0.21", "warning", "VLLM_DISABLED_KERNELS=CutlassInt8ScaledMMLinearKernel"),
    ],
)
def test_int8_on_blackwell_before_there_was_a_flag(server, severity, words):
    (fault,) = faults("sm120", server, "int8")
    assert fault.severity == severity and words in fault.message
    assert kernel("int8", "sm120", server).server_flags == ()


def test_int8_on_blackwell_is_left_to_the_flag_once_there_is_one():
    assert kernel("int8", "sm100", "0.22").server_flags == ("--linear-backend", "triton")
    assert faults("sm100", "0.22", "int8") == []


def test_nvfp4_faults_that_come_together_stay_apart():
    found = {f.code: f.message for f in faults("sm120", "0.11.2", "nvfp4", True, True)}
    assert "Error Internal" in found["server-fault"]
    assert "expected 3, got 2" in found["server-fault-tower"]
    assert "no kernel image" in found["server-fault-experts"]
    assert faults("sm120", "0.12", "nvfp4", True, True) == []
    assert faults("sm80", "0.11.2", "nvfp4", True, True) == []


def test_the_remedy_shown_for_mixed_schemes_mends_both():
    (fault,) = faults("sm120", "0.9.1", "fp8-dynamic nvfp4")
    assert "0.12.0" in fault.fix and fault.also == ("fp8-dynamic",)


@pytest.mark.parametrize(
    ("target", "server", "scheme", "severity"),
    [
        ("sm90", "0.10.0", "fp8-block", "error"),
        ("sm90", "0.10.2", "fp8-block", "error"),
        ("sm80", "0.15", "fp8-block", "error"),
        ("sm75", "0.15", "nvfp4a16", "error"),
        ("gfx942", "0.19", "nvfp4", "error"),
        ("sm120", None, "fp8-block", "warning"),
    ],
)
def test_what_a_release_lacks(target, server, scheme, severity):
    (fault,) = faults(target, server, scheme)
    assert (fault.code, fault.severity) == ("server-fault", severity)
    assert ("unconfirmed" in fault.message) == (severity == "warning")


def test_rules_of_compressed_tensors_spare_other_formats():
    assert faults("sm90", "0.10.0", "fp8-block", quant_method="fp8") == []


def test_torchao_is_judged_from_its_config():
    def judge(target, kind):
        config = {"quant_type": {"default": {"_type": kind}}}
        return faults(target, "0.13.0rc1", quant_method="torchao", quantization_config=config)

    fp8 = "Float8DynamicActivationFloat8WeightConfig"
    (risk,) = judge("sm100", fp8)
    assert risk.code == "torchao-risk" and "cutlass cannot initialize" in risk.message
    assert "1.4.2" in risk.message and "fbgemm-gpu-genai==1.4.1" in risk.fix
    assert judge(None, fp8) == [risk]
    assert judge("sm90", fp8) == judge("sm100", "Int4WeightOnlyConfig") == []


@pytest.mark.parametrize("target", [None, "sm89"])
def test_e5m2_is_a_risk_for_qwen2_vision_models(target):
    def judge(model_type, cache):
        return kinds(faults(target, None, model_type=model_type, kv_cache_dtype=cache))

    assert judge("qwen2_vl", "fp8_e5m2") == {("kv-e5m2-risk", "warning")}
    assert judge("qwen2_5_vl", "fp8_e5m2") == {("kv-e5m2-risk", "warning")}
    assert judge("qwen2_5_vl", "fp8_e4m3") == judge("llama", "fp8_e5m2") == set()


@pytest.mark.parametrize(
    ("cache", "strategy", "before", "since", "expected"),
    [
        ("fp8_e4m3", "tensor", "0.14.1", "0.15", ("kv-flag-needed", "warning")),
        ("bfloat16", "tensor", "0.21", "0.22", ("server-fault-kv", "warning")),
        ("bfloat16", "attn_head", "0.14", "0.22", ("server-fault-kv", "error")),
        ("fp8_e5m2", None, "0.23", "0.24", ("server-fault-kv", "error")),
    ],
)
def test_the_kv_cache_by_release(cache, strategy, before, since, expected):
    config = {"kv_cache_scheme": strategy and {"strategy": strategy}}
    given = {
        "kv_cache_dtype": cache,
        "has_kv_scales": bool(strategy),
        "quantization_config": config,
    }
    assert kinds(faults("sm90", before, "int8", **given)) == {expected}
    assert faults("sm90", since, "int8", **given) == []


def test_a_release_outside_the_rules_gets_a_note():
    for server in ("0.8.5", "0.37", "1.0"):
        assert kinds(faults(None, server)) == {("server-unknown", "note")}
    assert faults(None, "0.36.1") == []


def test_every_fault_can_be_listed_and_its_words_are_filled_in():
    listed = [f for t, s in product(TARGETS.values(), SERVERS) for f in known_faults(t, s)]
    assert {rule for _, rule in listed} >= {fault.evidence for fault in FAULTS}
    assert not [f for f, _ in listed if re.search(r"[{}]|  ", f.message + f.fix)]


def test_only_schemes_that_work_on_that_server_are_suggested():
    assert native_schemes(TARGETS["sm120"], NEWEST) == ["fp8-dynamic", "nvfp4", "nvfp4a16"]
    assert native_schemes(TARGETS["sm120"], Release(0, 9, 1)) == ["nvfp4a16"]


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        *((text, 80) for text in ("h100", "A100", "A100-SXM4-80GB", "NVIDIA H100 80GB HBM3")),
        *((text, None) for text in ("sm120", "12.0", "cpu", "gfx942", "toaster 8GB")),
        ("RTX PRO 6000", 96),
        ("A100 40GB", 40),
        ("a100_40gib", 40),
        ("H100 NVL", 94),
        ("GeForce RTX 4070 Ti SUPER", 16),
        ("RTX 4070 Ti", 12),
        ("GB10", 128),
    ],
)
def test_the_memory_of_a_card(text, gib):
    assert card_memory(text) == (gib and gib * GIB)


@pytest.mark.parametrize(
    ("text", "gib"),
    [("NVIDIA L4", 22), ("A100-SXM4-80GB", 79.2), ("A100 40GB", 40), ("H100 NVL", 94), ("sm89", 0)],
)
def test_the_memory_that_a_server_finds(text, gib):
    assert (usable_memory(text) or 0) == int(gib * GIB)


def test_memory_as_people_type_it():
    assert {parse_memory(text) for text in ("96GB", "96 GiB", "96g", "96", "98304MiB")} == {
        96 * GIB
    }
    assert parse_memory("0.5GB") == GIB // 2
    for text in ("", "lots", "-1", "0", "nan", "2x80GB", "81920"):
        with pytest.raises(QconvertError, match="memory"):
            parse_memory(text)


def test_the_overview_and_the_table_in_the_docs_agree(command):
    result = command("targets")
    assert result.status == 0
    docs = (ROOT / "docs/targets.md").read_text()
    for name in TARGETS:
        line, _ = re.findall(rf"^{name} .*", result.out, re.M)
        cells = line.split()[1 : len(SUGGESTED) + 2]
        assert f"| `{name}` | {' | '.join(cells)} |".replace("*", r"\*") in docs


def test_the_details_give_kernels_needs_sources_and_faults(command):
    out = command("targets", "--target", "RTX PRO 6000").out
    assert re.search(r"nvfp4 +experts +native +FlashInfer CUTLASS +width % 64", out)
    for words in ("(96 GB)", "--linear-backend triton", "flashinfer_fp4_moe.py", "DeepGEMM"):
        assert words in out
    assert "torch::kInt8" in command("targets", "--target", "sm120", "--server", "0.9.1").out


def test_json_follows_the_server(command):
    result = command("targets", "--target", "sm120", "--server", "vllm 0.9.1", "--json")
    document = json.loads(result.out)
    (target,) = document["targets"]
    assert (document["format"], document["server"]) == (1, "vllm==0.9.1")
    assert target["schemes"]["fp8-dynamic"]["dense"] == {"status": "no", "kernel": None}
    (fault,) = [fault for fault in target["faults"] if fault["where"] == "fp8-dynamic"]
    assert (fault["versions"], fault["confirmed"]) == ("<0.9.2", True)


def test_bad_options_stop_the_command(command):
    for option in ("--target", "--server"):
        result = command("targets", option, "lmdeploy")
        assert result.status == 2 and "lmdeploy" in result.err and "hint: " in result.err


def test_the_command_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "qconvert", "targets", "--target", "h100"]
    log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    imported = {entry.split("|")[-1].strip() for entry in log.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "numpy"}


NEW_GPU = """
import sys
from importlib.util import find_spec, module_from_spec

spec = find_spec("qconvert.targets.gpus")
row = 'Target("sm122", "blackwell-rtx", 99, {"RTX 5099": 40}),'
source = spec.loader.get_source(spec.name).replace("_ROWS = (", "_ROWS = (" + row, 1)
sys.modules[spec.name] = module_from_spec(spec)
exec(source, vars(sys.modules[spec.name]))

import torch
import qconvert
from qconvert.kernels.gpu import operand_type
from qconvert.kernels.platform import platform_kernels
from qconvert.reports.targets import targets_document
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS, card_memory

def all_about(name):
    target, model = TARGETS[name], sys.argv[1]
    found = [operand_type("nvfp4", torch.bfloat16, name)]
    found += platform_kernels("fp8", target, 128, 128, torch.bfloat16)
    for server in ("0.11.2", "0.35"):
        found.append(targets_document([target], parse_server(server))["targets"][0] | {"cards": 0})
        plan = qconvert.plan(model, target=name, scheme="nvfp4", server=server)
        found += [plan.verdict, plan.findings, plan.plan["groups"], plan.plan["kv_cache"]]
    return repr(found).replace("sm122", "sm120")

assert all_about("sm122") == all_about("sm120")
assert qconvert.plan(sys.argv[1], target="rtx 5099").target == "sm122"
assert card_memory("RTX 5099") == 40 << 30
"""


def test_a_new_gpu_of_a_known_generation_takes_one_row(model_of):
    """With that row alone, it has the kernels, faults, cache and plan of its generation."""
    subprocess.run([sys.executable, "-c", NEW_GPU, model_of()], check=True, cwd=ROOT)
