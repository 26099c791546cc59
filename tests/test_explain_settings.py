"""How a run's settings, and the numbers in its error, change the cure."""

import pytest
from logs import HEALTHY_END, RUNNING, crash, explained, start, traceback

EXPERTS = ("model_executor/layers/fused_moe/runner.py", "apply", "kernel(x)")
DRAFTER = ("v1/spec_decode/proposer.py", "propose", "step(x)")
UNKNOWN = "RuntimeError: the flux is off"
CRASH = "RuntimeError: CUDA error: an illegal memory access was encountered"


def answer(log):
    found = explained(log)
    return found.at_fault, found.findings[0].fix if found.findings else ""


@pytest.mark.parametrize(
    ("place", "settings", "blame", "cure"),
    [
        (EXPERTS, {"moe_backend": "novel"}, "flags", "without `--moe-backend`; or"),
        (DRAFTER, {"speculative_config": {"method": "x"}}, "flags", "without `--speculative-c"),
        (EXPERTS, {"enable_expert_parallel": True}, "release", "without `--enable-expert-par"),
    ],
)
def test_a_flag_is_suspected_only_if_it_was_set_and_its_code_failed(place, settings, blame, cure):
    at_fault, fix = answer(crash(UNKNOWN, place, **settings))
    assert at_fault[0] == blame and cure in fix
    assert answer(crash(UNKNOWN, place)) == ([], "")
    assert answer(crash(UNKNOWN, RUNNING, **settings)) == ([], "")
    assert answer(start(**settings) + HEALTHY_END) == ([], "")


@pytest.mark.parametrize(
    ("words", "command", "is_set"),
    [
        ("I start it so:", "vllm serve m --moe-backend novel", True),
        ("I start it so:", "VLLM_USE_FLASHINFER_MOE_FP4=1 vllm serve m", True),
        ("I start it so:", "VLLM_USE_FLASHINFER_MOE_FP4=0 vllm serve m", False),
        ("I start it so:", "vllm serve m --moe-backend=auto", False),
        ("My workaround:", "vllm serve m --moe-backend novel", False),
    ],
)
def test_a_command_in_a_report_counts_unless_it_is_the_way_out(words, command, is_set):
    report = f"```\n{traceback(CRASH, EXPERTS)}```\n{words}\n```\n{command}\n```\n"
    assert answer(report)[0] == ["flags"] * is_set + ["release"]


def test_the_flags_are_those_of_the_run_that_failed():
    earlier = start(moe_backend="novel") + HEALTHY_END
    assert answer(earlier + crash(CRASH, EXPERTS))[0] == ["release"]


def test_a_crash_without_a_place_lists_what_to_try_without():
    at_fault, fix = answer(crash(CRASH, enable_lora=True))
    assert at_fault == ["release"] and "runs without `--enable-lora`" in fix


@pytest.mark.parametrize(
    ("file", "server", "switch"),
    [
        ("utils/deep_gemm.py", "vllm", "VLLM_USE_DEEP_GEMM=0"),
        ("deep_gemm_wrapper/a.py", "sglang", "SGLANG_ENABLE_JIT_DEEPGEMM=0"),
        ("flashinfer/sampling.py", "vllm", "VLLM_USE_FLASHINFER_SAMPLER=0"),
    ],
)
def test_a_failed_compilation_names_the_switch_that_avoids_it(file, server, switch):
    log = traceback("RuntimeError: NVCC compilation failed", (file, "f", "f()"), server=server)
    at_fault, fix = answer(log)
    assert at_fault[0] == "machine" and switch in fix


def test_an_error_that_is_quoted_first_gets_its_later_traceback():
    error = "RuntimeError: The size of tensor a (2) must match the size of tensor b (8)"
    whole = traceback(error, ("a.py", "_load_w2", "copy(x)"))
    found = explained(f"```\n{error}\n```\nAll of it:\n```\n{whole}```\n")
    assert found.findings[0].code == "server-fault-experts"


@pytest.mark.parametrize(
    ("size", "tp", "cure", "pads"),
    [
        (2, 1, "leave that layer in 16 bits", False),
        (2, None, "leave that layer in 16 bits", False),
        (16, 2, "leave that layer in 16 bits", False),
        (32, 2, "start `vllm serve acme/chat-8b`", True),
        (96, 4, "start `vllm serve acme/chat-8b --tensor-parallel-size 2`", True),
        (96, None, "if the tensor-parallel size is a multiple of 2, divide it", True),
        (100, 2, "if the layer is in an MLP, pad", True),
    ],
)
def test_the_numbers_decide_the_cure_of_a_width(size, tp, cure, pads):
    error = f"RuntimeError: size_n = {size} is not divisible by tile_n_size = 64"
    _, fix = answer(crash(error, tp=tp) if tp else error)
    assert fix.replace(" --tensor-parallel-size 1", "").startswith(cure)
    assert ("qconvert repair" in fix) == pads


def test_without_a_traceback_an_error_about_a_tensor_is_only_likely_the_releases():
    error = "```\nRuntimeError: the scale has a wrong stride\n```\n"
    assert "not sure" in explained(f"SGLang dies on my AWQ model:\n{error}").findings[0].message
    assert explained(f"SGLang dies:\n{error}").findings == []


def test_the_name_of_the_environment_does_not_tell_the_server():
    log = traceback(CRASH, server="flashinfer").replace("/usr/local/", "/envs/vllm/")
    assert explained(f"$ python -m sglang.launch_server\n{log}").server == "sglang"


def test_a_value_of_the_error_that_is_a_secret_is_hidden_in_the_cause():
    error = "ValueError: Tokenizer class sesame12345 does not exist or is not currently imported."
    (found,) = explained(f"vllm serve m --api-key sesame12345\n{error}").findings
    assert "`***`" in found.message and "sesame" not in repr(found)
