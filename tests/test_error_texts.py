"""Every row of the table of error texts: it is found, and its commands parse."""

# ruff: noqa: E501  (an error's text is kept in one line)

import re
import shlex
from dataclasses import replace

import pytest
from logs import LOADING, crash, environment, explained, traceback
from typer.main import get_command

from qconvert import options, rules
from qconvert.checks.logs.cures import filled
from qconvert.checks.logs.facts import Setup
from qconvert.checks.logs.known_faults import could_be_known
from qconvert.cli import app
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS
from scripts import troubleshooting_page

ROWS = rules.logged_errors()
OPTIONS = {
    x: getattr(options, f"{x.title()}Options") for x in ("verify", "plan", "quantize", "repair")
}
SM120 = "NVIDIA GeForce RTX 5090"


def at(function, file="a.py"):
    return file, function, "call()"


def spelled(text):
    return re.sub(r"\{\w+:d\}", "48", re.sub(r"\{\w+\}", "cux", text)).replace("...", " x ")


def test_each_text_that_needs_no_condition_leads_to_its_row():
    shadowed = {"lib{library}: cannot open shared object file"}  # by the row for CUDA's libraries
    shadowed |= {"Tokenizer class ... does not exist or is not currently imported"}  # x is no class
    for row in (x for x in ROWS if not x.when):
        for text in row.texts.keys() - shadowed:
            (found,) = explained(traceback(f"RuntimeError: {spelled(text)}")).findings
            assert found.code == row.code and found.fix and found.severity == "error", text


@pytest.mark.parametrize(
    ("code", "blame", "said", "error", "place", "settings"),
    [
        ("file-damaged", "checkpoint", "JSON file", "JSONDecodeError: Expecting value: line 1", at("f", "tokenization_auto.py"), {}),
        ("scheme-unsupported", "release", "GGUF", "OSError: It looks like the config file at 'a.gguf' is not a valid JSON file.", at("f"), {}),
        ("scheme-unsupported", "release", "vllm<0.28", "ValueError: Unknown quantization method: bitsandbytes.", at("f"), {"release": "0.30.0"}),
        ("library-mismatch", "release", "config", "AttributeError: 'LlamaConfig' object has no attribute 'rope_theta'", at("f"), {}),
        ("library-mismatch", "release", "calls a function", "TypeError: plan() got an unexpected keyword argument 'x'", LOADING, {}),
        ("kv-cache-unsupported", "flags", "acme/chat-8b`", "ValueError: type fp8e4nv not supported in this architecture.", at("f"), {"kv_cache_dtype": "fp8"}),
        ("file-missing", "checkpoint", "vocabulary", "TypeError: not a string", at("f", "sentencepiece/a.py"), {}),
        ("config-too-new", "release", "qconvert repair", "ValidationError: 2 validation errors for VllmConfig\nscale_dtype\n  Extra inputs are not permitted", at("f"), {}),
        ("tokenizer-too-new", "release", "extra_special", "AttributeError: 'list' object has no attribute 'keys'", at("_set_model_specific_special_tokens"), {}),
        ("config-invalid", "checkpoint", "no transformers has", "ValueError: Tokenizer class NovelTokenizerFastFast does not exist or is not currently imported.", at("f"), {}),
        ("library-mismatch", "release", "it is newer", "ValueError: Tokenizer class NovelTokenizer does not exist or is not currently imported.", at("f"), {}),
        ("toolkit-missing", "machine", "too old for sm120", "RuntimeError: FlashInfer requires GPUs with sm75 or higher", at("f"), {}),
        ("server-fault", "release", "without speculative", "KeyError: 'layers.9.eh_proj.weight_scale'", LOADING, {}),
        ("dtype-unsupported", "flags", "--dtype bfloat16", "ValueError: x must be bfloat16", at("f"), {"dtype": "half"}),
        ("server-fault", "release", "the loader of", "IndexError: index 2 is out of bounds", LOADING, {}),
        ("tp-indivisible", "flags", "size 7`", "ValueError: Total number of attention heads (28) must be divisible by tensor parallel size (8).", at("f"), {"tp": 8}),
        ("tower-unsplit", "flags", "--mm-encoder-tp-mode data", "AssertionError: 16 is not divisible by 3", ("qwen2_vl.py", "VisionAttention", "divide(a)"), {}),
        ("flag-invalid", "flags", "--max-model-len 8192", "ValueError: User-specified max_model_len (9000) is greater than the derived max_model_len (max_position_embeddings=8192.0 or", at("f"), {}),
        ("flag-invalid", "flags", "tokens 9000", "ValueError: max_num_batched_tokens (512) is smaller than max_model_len (9000).", at("f"), {}),
        ("server-fault-kv", "release", "KV scales", "KeyError: 'layers.3.self_attn.q_scale'", LOADING, {}),
        ("tensor-unexpected", "checkpoint", "adapter", "ValueError: There is no module or parameter named 'base_model' in Llama", LOADING, {}),
        ("layer-not-quantizable", "checkpoint", "16 bits", "ValueError: There is no module or parameter named 'lm_head.weight_scale' in Phi", LOADING, {}),
        ("quantized-but-undeclared", "release", "bitsandbytes", "KeyError: 'layers.0.mlp.down_proj.weight.absmax'", LOADING, {}),
        ("declared-but-unquantized", "checkpoint", "16 bits", "KeyError: 'layers.0.mlp.down_proj.weight'", LOADING, {}),
        ("tensor-unexpected", "release", "no place", "KeyError: 'layers.0.extra.bias'", LOADING, {}),
        ("server-fault", "release", "without speculative", "KeyError: 'layers.0.mlp.down_proj.weight'", at("load_weights", "models/glm_mtp.py"), {}),
        ("server-fault-experts", "release", "`w2_scales`", "AttributeError: Layer a.experts has no parameter 'w2_scales' for checkpoint weight 'b'", LOADING, {}),
        ("server-fault-experts", "release", "shared expert", "RuntimeError: The size of tensor a (8) must match the size of tensor b (16)", at("_load_w13"), {}),
        ("config-invalid", "checkpoint", "text part", "TypeError: Invalid type of HuggingFace config. Expected type: <class 'a.NovelConfig'>, but found type: <class 'b.NovelTextConfig'>", at("f"), {}),
        ("config-too-new", "release", "qconvert repair", "ValidationError: 1 validation error for VllmConfig\nnovel_key\n  Extra inputs are not permitted", at("f"), {}),
        ("kv-cache-unsupported", "flags", "16 bits", "RuntimeError: query and key must have the same dtype", at("f"), {"kv_cache_dtype": "fp8"}),
        ("scheme-unsupported", "machine", "chose a kernel", "ValueError: type fp8e4nv not supported in this architecture.", at("fused_moe"), {"kv_cache_dtype": "fp8"}),
        ("scheme-unsupported", "machine", "does not show whether", "ValueError: type fp8e4nv not supported in this architecture.", at("f"), {}),
        ("platform-kernel-refused", "release", "VLLM_ROCM_USE_AITER=0", "KeyError: Unknown GPU architecture: gfx1101", at("f"), {}),
        ("tensor-shape", "release", "bitsandbytes", "AssertionError: Tried to load weights of size 1", LOADING, {"quantization": "bitsandbytes"}),
        ("shape-unsupported", "checkpoint", "size 4`; or pad", "ValueError: The output_size of gate's and up's weight = 192 is not divisible by weight quantization block_n = 128.", at("f"), {"tp": 8}),
        ("shape-unsupported", "checkpoint", "no kernel takes", "ValueError: Failed to find a kernel that can implement the WNA16 linear layer. Reasons:\n Marlin cannot implement due to: 100 is not divisible by 64", at("f"), {}),
        ("server-flag-needed", "flags", "--linear-backend triton", "RuntimeError: Int8 not supported on SM120.", at("f"), {"release": "0.24.0"}),
        ("server-flag-needed", "flags", "`VLLM_DISABLED_KERNELS=", "RuntimeError: Int8 not supported on SM120.", at("f"), {"release": "0.17.0"}),
        ("server-fault", "release", "no int8 kernel for sm120", "RuntimeError: Int8 not supported on SM120.", at("f"), {}),
        ("server-fault", "release", "vllm>=0.25", "NotImplementedError", at("tie_weights"), {"release": "0.24.0"}),
        ("server-fault-experts", "release", "vllm>=0.12", "RuntimeError: no kernel image is available", at("cutlass_fp4_moe_mm"), {}),
        ("platform-kernel-refused", "machine", "no code for", "RuntimeError: no kernel image is available", at("cutlass_fp4_moe_mm"), {"release": "0.20.0"}),
        ("server-fault", "release", "VLLM_USE_DEEP_GEMM=0", "RuntimeError: Assertion error (layout.hpp:59): Unknown SF transformation", at("f"), {}),
        ("kv-cache-unsupported", "flags", "16 bits", "ValueError: type fp8e4nv not supported in this architecture.", at("reshape_and_cache"), {}),
        ("kv-cache-unsupported", "flags", "fp8 KV cache", "ValueError: No valid attention backend found for cuda with kv_cache_dtype=fp8", at("f"), {}),
        ("memory-tight", "flags", "--max-model-len 9120", "ValueError: (16.00 GiB KV cache is needed, which is larger than the available KV cache memory (1.1 GiB). Based on that, the estimated maximum model length is 9120.", at("f"), {}),
        ("memory-insufficient", "machine", "weights do not fit", "torch.OutOfMemoryError: CUDA out of memory.", at("create_weights"), {}),
        ("gpu-memory-taken", "machine", "utilization 0.48", "ValueError: Free memory on device cuda:0 (40.5/79.2 GiB) on startup is less than desired GPU memory utilization (0.9, 71 GiB).", at("f"), {}),
        ("gpu-memory-taken", "machine", "one process", "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable", at("f"), {}),
        ("library-mismatch", "machine", "`libcudart.so.12`", "ImportError: libcudart.so.12: cannot open shared object file", at("f"), {}),
        ("library-missing", "machine", "`libGL.so.1`", "ImportError: libGL.so.1: cannot open shared object file", at("f"), {}),
        ("shared-memory-small", "machine", "--ipc=host", "OSError: [Errno 28] No space left on device", at("f", "shm_broadcast.py"), {}),
        ("server-not-finite", "flags", "--dtype bfloat16", "ValueError: Out of range float values are not JSON compliant", at("f"), {"dtype": "float16"}),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 26 else "",
)  # fmt: skip
def test_the_circumstances_choose_the_row(code, blame, said, error, place, settings):
    found = explained(environment(SM120, "0.11.2") + crash(error, place, **settings))
    assert (found.findings[0].code, found.at_fault[0]) == (code, blame)
    assert said in f"{found.findings[0].message} {found.findings[0].fix}"


@pytest.mark.parametrize(
    ("code", "blame", "error", "file"),
    [
        ("library-missing", "machine", "ImportError: Please install novel-kernels first.", "a.py"),
        ("kv-cache-unsupported", "flags", "ValueError: The novel backend does not support an int8 KV cache.", "a.py"),
        ("shape-unsupported", "flags", "ValueError: FP4 needs a hidden size divisible by 96, got 100.", "a.py"),
        ("tp-indivisible", "flags", "ValueError: 60 experts must be divisible by ep_size 8", "a.py"),
        ("flag-invalid", "flags", "ValueError: --novel-mode is not supported for this model.", "a.py"),
        ("scheme-unsupported", "release", "RuntimeError: This GEMM requires SM100.", "a.py"),
        ("scheme-unsupported", "release", "ValueError: Unsupported layout 3", "layers/quantization/a.py"),
        ("flag-invalid", "flags", "AssertionError: Overlap is incompatible with sharding", "engine/arg_utils.py"),
        ("library-mismatch", "release", "TypeError: plan() missing 1 required positional argument: 'x'", "a.py"),
        ("server-fault", "release", "NameError: name 'Novel' is not defined", "model_executor/a.py"),
        ("server-fault", "release", "RuntimeError: expected scalar type Half but found Float", "a.py"),
        ("server-fault", "release", "AssertionError", "layers/quantization/a.py"),
        ("server-fault", "release", "RuntimeError: mat1 and mat2 shapes cannot be multiplied", "a.py"),
        (None, None, "ValueError: Unsupported layout 3", "a.py"),
        ("server-fault", "release", "NameError: name 'novel' is not defined", "a.py"),
        ("server-fault", "release", "RuntimeError: Check failed: x.ndim() == 3", "a.py"),
        ("server-fault", "release", "IndexError: tuple index out of range", "model_executor/a.py"),
        ("library-mismatch", "machine", "AttributeError: module 'torch' has no attribute 'novel'", "a.py"),
        (None, None, "IndexError: tuple index out of range", "a.py"),
        (None, None, "ValueError: the flux is off\nTry this:\n1. fp8 requires --flux", "a.py"),
    ],
    ids=lambda x: x if x and len(x) < 26 else "",
)  # fmt: skip
def test_an_error_in_no_row_is_known_by_its_kind_and_place(code, blame, error, file):
    found = explained(crash(error, at("f", file), method="fp8"))
    assert [(x.code, found.at_fault[0]) for x in found.findings] == [(code, blame)] * bool(code)
    assert found.is_general == bool(code) and found.first_error


def test_every_command_parses_and_repeats_no_harmful_flag():
    flags = {"kv_cache_dtype": "fp8_e5m2", "max_model_len": "4096"}
    known = Setup("vllm", parse_server("0.19.0"), "", TARGETS["sm89"], "", "-a b", "", 2, flags)
    setups = Setup(), known, replace(known, server="sglang", release=parse_server("sglang"))
    cures = [filled(row, setup, None)[1] for row in ROWS for setup in setups]
    assert all(cures) and not [x for x in cures if "e5m2" in x]
    commands = {x for cure in cures for x in re.findall("`(qconvert .*?)`", cure)}
    parsers = get_command(app).commands
    assert len(commands) > 20
    for _, name, *words in map(shlex.split, commands):
        given = parsers[name].make_context(name, words).params
        OPTIONS[name](**{k: x for k, x in given.items() if k in OPTIONS[name].declared()})


def test_each_row_has_a_rule_and_each_text_a_source():
    codes = {code for row in ROWS for code in (row.code, *row.confirmed_by)}
    assert codes <= rules.table().keys()
    sources = {text: source for row in ROWS for text, source in row.texts.items()}
    assert all(sources.values())
    assert sum(bool(re.match(r"(vllm|sglang) \d|\S+#\d", x)) for x in sources.values()) >= 200


@pytest.mark.parametrize(
    ("code", "error"),
    {
        "model-not-found": "HFValidationError: Repo id must be in the form 'repo_name' or 'a/b': '/m/x'",
        "quantization-conflict": "ValueError: Cannot find the config file for awq",
        "attention-unsupported": "AssertionError: Sinks are only supported in FlashAttention 3",
        "hub-denied": "OSError: You are trying to access a gated repo.",
        "hub-unreachable": "OSError: We couldn't connect to 'https://h.co' to load the files",
        "host-memory-exhausted": "run.sh: line 3:  4410 Killed    vllm serve m",
        "disk-full": "OSError: [Errno 28] No space left on device: '/root/.cache/x'",
        "permission-denied": "PermissionError: [Errno 13] Permission denied: '/.cache'",
        "machine-limit": "zmq.error.ZMQError: Too many open files",
        "gpu-not-found": "RuntimeError: Failed to infer device type, please set the variable",
        "gpu-faulty": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "driver-mismatch": "torch.AcceleratorError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        "toolkit-missing": "a.cu:1:10: fatal error: curand.h: No such file or directory",
        "workers-unconnected": "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO)",
    }.items(),
    ids=lambda x: x if len(x) < 26 else "",
)  # fmt: skip
def test_one_line_is_enough_and_the_checkpoint_is_not_blamed(code, error):
    found = explained(error)
    assert found.findings[0].code == code and "checkpoint" not in found.at_fault


def test_each_row_that_stands_for_a_known_fault_meets_it_in_some_release():
    assert [row.cause for row in ROWS if not could_be_known(row, Setup())] == []


def test_the_page_is_current():
    page = troubleshooting_page.PAGE.read_text("utf-8")
    assert page == troubleshooting_page.page(), "run scripts/troubleshooting_page.py"
