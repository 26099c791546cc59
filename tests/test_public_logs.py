"""The five reports of test_public_failures.py, from what their authors had in hand."""

import re
import shlex
from pathlib import Path

import pytest
from logs import HEALTHY_END, PASTES, crash, environment, explained, start
from safetensors import safe_open
from test_public_failures import ONE_LAYER, QWEN_2_5_TOWER

import qconvert

RTX_PRO = "NVIDIA RTX PRO 6000 Blackwell Workstation Edition"
SCALED_MM = ("_custom_ops.py", "cutlass_scaled_mm", "torch.ops._C.cutlass_scaled_mm(out, a, b)")


def cause(report):
    found = explained(report)
    for how in ("Markdown", "quoted", "CRLF", "HTML"):
        assert explained(PASTES[how](report)).findings[0].fix == found.findings[0].fix
    (finding,) = found.findings
    return finding, found.at_fault


def test_fp8_and_int8_on_sm120_under_vllm_0_9_1_get_one_answer():
    error = "RuntimeError: Expected a.dtype() == torch::kInt8 to be true, but got false."
    run = {"release": "0.9.1", "method": "compressed-tensors"}
    crashed = crash(error, SCALED_MM, model="acme/Qwen2.5-VL-72B-FP8-Dynamic", **run)
    babbled = start(model="acme/Qwen2.5-VL-72B-w8a8", **run) + 'Each reply is just "!!!!".\n'
    machine = environment(RTX_PRO, "0.9.1")
    found = [cause(machine + x) for x in (crashed, babbled, babbled + crashed)]
    assert len({(x.code, x.message, x.fix, *blame) for x, blame in found}) == 1
    finding, blame = found[0]
    assert (finding.code, finding.subject, blame) == ("server-fault", "server", ["release"])
    assert "no CUTLASS fp8 kernel for sm120" in finding.message and "!!!!" in finding.message
    assert "`pip install --upgrade 'vllm>=0.9.2'`" in finding.fix and "for int8" in finding.fix

    alone, _ = cause(error)
    assert "0.9.2" in alone.fix and "!!!!" in alone.message
    without_gpu, _ = cause(babbled)
    assert "'vllm>=0.9.2'" in without_gpu.fix and "names no GPU" in without_gpu.message
    in_words, _ = cause("On an RTX 5090 with vLLM 0.9.1, I get replies of only exclamation marks.")
    assert in_words.fix == finding.fix
    # The same texts on a release or a GPU without that fault have some other cause.
    assert explained(environment(RTX_PRO, "0.20.0") + error).findings == []
    on_hopper, _ = cause(environment("NVIDIA H100", "0.9.1") + babbled)
    assert on_hopper.code == "server-token-zero"


@pytest.mark.parametrize(
    ("error", "code"),
    [
        ("RuntimeError: Error Internal", "server-fault"),
        ("ValueError: not enough values to unpack (expected 3, got 2)", "server-fault-tower"),
    ],
)
def test_qwen_3_vl_in_nvfp4_on_sm120(error, code):
    log = crash(error, model="acme/Qwen3-VL-32B-NVFP4", tp=2)
    finding, blame = cause(environment("NVIDIA GeForce RTX 5090", "0.11.2") + log)
    assert (finding.code, blame) == (code, ["release"])
    assert "NVFP4" in finding.message and "'vllm>=0.12.0'" in finding.fix


def test_gemma_3_in_torchao_format_on_sm100():
    log = crash(
        "RuntimeError: cutlass cannot initialize", model="acme/gemma-3-12b", method="torchao"
    )
    finding, blame = cause(environment("NVIDIA B200", "0.11.2") + log)
    assert (finding.code, blame) == ("torchao-risk", ["release"])
    assert (
        "`pip install fbgemm-gpu-genai==1.4.1`" in finding.fix and "--target sm100" in finding.fix
    )


def test_qwen_vl_with_an_e5m2_cache():
    model = "Qwen/Qwen2.5-VL-7B-Instruct"
    script = f'llm = LLM(\n    model="{model}",\n    kv_cache_dtype="fp8_e5m2",\n)'
    report = f"A red square is called blue, or I get II...\n```python\n{script}\n```\n"
    log = start("0.19.0", model, kv_cache_dtype="fp8_e5m2") + HEALTHY_END
    for text in (report, log):
        finding, blame = cause(environment("NVIDIA L40S", "0.19.0") + text)
        assert (finding.code, blame) == ("kv-e5m2-risk", ["flags"])
        cure = f"quantize {model} --scheme none --kv-cache fp8 --target sm89 --server vllm==0.19.0`"
        assert cure in finding.fix and f"`vllm serve {model}`" in finding.fix
        assert "e5m2" not in finding.fix
    assert explained(log.replace(model, "acme/chat-8b")).findings == []
    assert cause("With an e5m2 KV cache, my Qwen2-VL sees wrong colours.")[0].code == finding.code


@pytest.mark.sweep
def test_the_printed_command_gives_qwen_vl_a_calibrated_cache(family_of, command):
    source = family_of("qwen2_5_vl", text=ONE_LAYER)
    log = start("0.19.0", "Qwen/Qwen2.5-VL-7B-Instruct", kv_cache_dtype="fp8_e5m2") + HEALTHY_END
    Path("log").write_text(environment("NVIDIA L40S", "0.19.0") + log)
    found = qconvert.explain("log", checkpoint=source)
    assert (found.confirmation, found.at_fault) == ("confirmed", ["flags"])
    (cure,) = re.findall("`qconvert (.*?)`", found.findings[0].fix)
    result = command(*shlex.split(cure), "-o", "scaled", "--samples", "4")
    assert result.status == 0, result.out + result.err
    (serve,) = re.findall("vllm serve .*", result.out)
    assert "e5m2" not in serve
    with safe_open("scaled/model.safetensors", "np") as tensors:
        assert {"k_scale", "v_scale"} <= {x.rpartition(".")[2] for x in tensors.keys()}  # noqa: SIM118


def test_a_16_bit_qwen_2_5_vl_quantized_while_loading_on_rocm():
    model = "Qwen/Qwen2.5-VL-7B-Instruct"
    error = "RuntimeError: mat2 shape (1280x1710) must be divisible by 16"
    log = crash(error, release="0.10.1", model=model, tp=2, quantization="fp8")
    for machine in (
        "GPU models and configuration : AMD Instinct MI300X (gfx942:sramecc+:xnack-)\n",
        "INFO 03-02 10:00:00 [__init__.py:241] Automatically detected platform rocm.\n",
    ):
        finding, blame = cause(machine + log)
        assert (finding.code, blame[0]) == ("shape-unsupported", "flags")
        assert (
            f"quantize {model} --scheme none --kv-cache none --target gfx942 --tp 2" in finding.fix
        )


@pytest.mark.sweep
def test_the_files_confirm_the_crash_on_rocm_and_the_printed_command_cures_it(family_of, command):
    source = family_of("qwen2_5_vl", text=ONE_LAYER, vision=QWEN_2_5_TOWER)
    error = "RuntimeError: mat2 shape (1280x1710) must be divisible by 16"
    log = crash(error, release="0.10.1", tp=2, quantization="fp8")
    Path("log").write_text(environment("AMD Instinct MI300X", "0.10.1") + log)
    found = qconvert.explain("log", checkpoint=source)
    assert (found.confirmation, found.at_fault[0]) == ("confirmed", "flags")
    (cure,) = re.findall("`qconvert (.*?)`", found.findings[0].fix)
    assert command(*shlex.split(cure), "-o", "padded", "--no-verify").status == 0
    assert qconvert.explain("log", checkpoint="padded").confirmation == "refuted"
