"""`explain` on model-written logs: reading them, choosing the cause, and what it prints."""

# ruff: noqa: E501  (an error's text is kept in one line)

import gzip
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import tracemalloc
from itertools import chain, repeat

import pytest
import tiny
from logs import (
    HEALTHY_END,
    LOADING,
    OOM,
    PASTES,
    UNKNOWN,
    crash,
    environment,
    explained,
    prefixed,
    sglang_crash,
    start,
    traceback,
)

import qconvert
from qconvert.checks.logs.run import explain_log

SPLIT = "ValueError: Weight input_size_per_partition = 7392 is not divisible by min_thread_k = 128."
SCALE = "KeyError: 'layers.0.mlp.down_proj.weight_scale'"
CUT = "SafetensorError: Error while deserializing header: incomplete metadata"
PORT = "OSError: [Errno 98] Address already in use"
ASSERTING = ("parameter.py", "load_qkv_weight", "assert param_data.shape == loaded_weight.shape")
QUOTING = ("worker.py", "check", 'raise RuntimeError("CUDA out of memory") if full else lost()')
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"


def code(text):
    return next((x.code for x in explained(text).findings), None)


def gist(explanation):
    found = [(x.code, x.message, x.fix) for x in explanation.findings]
    setup = explanation.server, explanation.target, explanation.tp, explanation.flags
    return found, setup, explanation.model, explanation.first_error is None


LOGS = {
    "shape-unsupported": environment("NVIDIA A100-SXM4-80GB", "0.11.2") + crash(SPLIT, tp=4),
    "tensor-shape": crash("AssertionError", ASSERTING),
    "gpu-memory-exhausted": sglang_crash(OOM),
    "unknown": crash(UNKNOWN, QUOTING),
    "healthy": start() + HEALTHY_END,
}


@pytest.mark.parametrize("name", LOGS)
def test_every_paste_reads_as_the_log_does(name):
    plain = explained(LOGS[name])
    assert [x.code for x in plain.findings] == [name] * ("-" in name)
    assert (plain.first_error is None) == (name == "healthy")
    for how, paste in PASTES.items():
        assert gist(explained(paste(LOGS[name]))) == gist(plain), how


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('raise ValueError("No available memory for "\n      "the cache blocks.")', "memory-insufficient"),
        (ASSERTING[2], "tensor-shape"),
        (QUOTING[2].replace("raise", "return"), None),
    ],
)  # fmt: skip
def test_a_traceback_that_is_cut_off_is_read_by_its_last_frame(source, expected):
    frame = f'  File "/env/site-packages/vllm/parameter.py", line 9, in load\n    {source}\n'
    assert code(f"Traceback (most recent call last):\n{frame}") == expected


def test_a_build_that_was_killed_is_not_laid_on_the_toolkit():
    failed = "RuntimeError: Ninja build failed. Ninja output:"
    assert code(crash(failed)) == "toolkit-missing"
    assert code(crash(f"{failed} FAILED: [code=137] moe.cuda.o")) == "host-memory-exhausted"


def test_the_run_is_described_and_the_cure_filled_in():
    log = crash(SPLIT, tp=4, model="acme/big-72b", max_model_len=4096, kv_cache_dtype="fp8")
    found = explained(environment("NVIDIA H100 80GB HBM3", "0.11.2") + log)
    assert (found.server, found.target, found.tp) == ("vllm==0.11.2", "sm90", 4)
    assert found.flags["--kv-cache-dtype"] == "fp8" and found.line == 23
    fix = found.findings[0].fix
    assert "`qconvert repair acme/big-72b --target sm90 --tp 4 --server vllm==0.11.2 -o OUT`" in fix
    assert "vllm serve acme/big-72b --tensor-parallel-size 1 --kv-cache-dtype fp8 --max-" in fix


def test_sglang_gets_its_own_flags():
    dump = (
        "GPU 0,1: NVIDIA A10\nGPU 0,1 Compute Capability: 8.6\nsglang: 0.5.5.post3\nvllm: 0.8.4\n"
    )
    found = explained(
        sglang_crash(
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
        )
        + dump
    )
    assert (found.server, found.target, found.tp) == ("sglang==0.5.5.post3", "sm86", 2)
    assert "--tp-size 2 --context-length 8192 --mem-fraction-static 0.95`" in found.findings[0].fix
    assert "vllm" not in found.findings[0].fix


def test_a_report_without_a_log_tells_the_run_in_commands_and_prose():
    found = explained(
        "I use vLLM 0.10.1 on 2x RTX 4090.\n```\nvllm serve /models/a \\\n  -tp 2 --dtype=half\n```\n"
        f"It says:\n```\n{PORT}\n```\n"
    )
    assert (found.server, found.target, found.model) == ("vllm==0.10.1", "sm89", "/models/a")
    assert found.flags == {"--tensor-parallel-size": "2", "--dtype": "half"}
    assert explained(f"I tried an A100 and an H100.\n{PORT}").target is None
    assert explained(environment("Tesla V100-SXM2", "0.9.1") + "I want an A100.").target is None


def test_of_several_runs_the_one_that_failed_is_described():
    log = start("0.12.0", tp=8) + HEALTHY_END + crash(OOM, release="0.13.0", tp=2) + start("0.14.0")
    assert (explained(log).server, explained(log).tp) == ("vllm==0.13.0", 2)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (crash(CUT) + traceback(OOM) * 5, "file-damaged"),
        (crash(UNKNOWN) + traceback(OOM), None),
        (traceback(UNKNOWN) + traceback("RuntimeError: NCCL error: unhandled system error"), None),
        # A library says what the exception that it caught means.
        (traceback("KeyError: 'novel'") + CHAINED + traceback(
            "ValueError: The checkpoint has model type `novel` but Transformers does not recognize "
            "this architecture."), "server-fault"),
        (traceback("RuntimeError: Ninja build failed.") + "nvcc: no: Python.h: No such file or directory",
         "toolkit-missing"),
        (prefixed(traceback(UNKNOWN), "ERROR 03-02 10:00:00 [a.py:1] ") + start() + traceback(PORT),
         "port-taken"),
        ("ERROR 03-02 10:00:00 [a.py:1] ImportError: cannot import name 'x'\n" + start()
         + traceback(PORT), "port-taken"),
        (f"I got CUDA out of memory at first.\n```\n{traceback(PORT)}```", "port-taken"),
        (f"I got CUDA out of memory at first.\n```\n{traceback(UNKNOWN)}```", None),
        ("Help, I only get CUDA out of memory.", "gpu-memory-exhausted"),
        (start() + "Killed\n", "host-memory-exhausted"),
        ("WARNING 03-02 10:00:00 [a.py:1] Failed to import from vllm._C: undefined symbol: _ZN3c10\n"
         + traceback("RuntimeError: Failed to infer device type"), "library-mismatch"),
        ("ERROR 03-02 10:00:00 [a.py:1] No extra kernels: undefined symbol: x\n" + traceback(UNKNOWN), None),
        (traceback("KeyError: 'choices'", ("benchmarks/client.py", "ask", "reply[key]")), None),
        ("[2026-03-02 10:00:20] Received sigquit from a child process.\nKilled\n", None),
        (crash(PORT) + start() + HEALTHY_END, "port-taken"),
        # Without a traceback, the words around an error tell its place.
        ("CompilationError: at 1:0:\ndef reshape_and_cache_kernel(\n^\n"
         "ValueError('type fp8e4nv not supported in this architecture.')", "kv-cache-unsupported"),
        ("It dies while loading:\n```\nRuntimeError: shape '[2]' is invalid for input of size 5\n```",
         "tensor-shape"),
        ("All that I see is `ValueError: AWQ is not supported here`, twice.", "scheme-unsupported"),
        (traceback("RuntimeError: shape '[2, 3]' is invalid for input of size 5"), "server-fault"),
        (traceback("RuntimeError: shape '[2, 3]' is invalid for input of size 5", LOADING),
         "tensor-shape"),
    ],
    ids=lambda x: x if x and len(x) < 30 else "",
)  # fmt: skip
def test_the_first_cause_counts(log, expected):
    assert code(log) == expected


@pytest.mark.parametrize(
    "harmless",
    [
        "INFO 03-02 10:01:00 [logger.py:43] Received request 1: prompt: 'Why\\nValueError: CUDA out "
        "of memory\\n!!!!!!!!!!', params: SamplingParams(n=1)",
        "[2026-03-02 10:01:00] Receive: obj=GenerateReqInput(text='Address already in use !!!!!!!!')",
        "h:5:5 [1] NCCL INFO NET/Plugin: libcuda.so.1: cannot open shared object file",
        "/x/torch/cuda/__init__.py:63: UserWarning: No CUDA GPUs are available\n  warnings.warn(",
        prefixed(traceback(OOM), "WARNING 03-02 10:00:00 [a.py:1] "),
        "ERROR 03-02 10:00:00 [a.py:1] ModuleNotFoundError: No module named 'triton_kernels'",
        "ERROR 03-02 10:00:00 [a.py:1] Error retrieving safetensors: Repo id must be in the form",
        "Exception ignored in: <function X.__del__>\n" + traceback(OOM),
        "!!!!!!!! the banner of a start script !!!!!!!!",
        '"OOMKilled": false,',
    ],
    ids=lambda x: x[:30],
)
def test_a_healthy_log_stays_healthy(harmless):
    found = explained(f"{harmless}\n{start()}{HEALTHY_END}")
    assert (found.findings, found.first_error) == ([], None)


@pytest.mark.parametrize(
    "survived",
    [
        "E0302 10:00:21.1 81 select_algorithm.py:2] Ruled out: out of resource: shared memory",
        "[2026-03-02 10:00:03 TP0] No fast all-reduce: error in custom_all_reduce.cuh",
        prefixed(traceback(OOM), "ERROR 03-02 10:00:00 [tuner.py:1] "),
    ],
    ids=lambda x: x[:30],
)
def test_an_error_counts_only_if_its_run_did_not_get_ready(survived):
    assert explained(f"{start()}{survived}\n{HEALTHY_END}").first_error is None
    assert code(f"{start()}{survived}\n")


def test_a_warning_of_pythons_logging_is_no_error():
    line = "2026-03-02 10:00:20,114 - {} - tuner.py:49 - one tactic says: Error Internal"
    assert (code(line.format("WARNING")), code(line.format("ERROR"))) == (None, "server-fault")


def test_a_skipped_weight_is_a_fault_although_the_server_starts():
    line = "[2026-03-02 10:00:04 TP0] Parameter {} not found in params_dict\n" + HEALTHY_END
    assert code(line.format("model.layers.3.mlp.down_proj.weight_packed")) == "tensor-unexpected"
    for harmless in ("model.layers.3.self_attn.k_proj.k_scale", "mtp.layers.0.mlp.up_proj.weight"):
        assert code(line.format(harmless)) is None


@pytest.mark.parametrize(
    ("said", "release", "at_fault"),
    [
        ("vLLM 0.21.0 fails, but it works with vLLM 0.20.2.", "0.21.0", ["release"]),
        ("It broke after updating vllm from 0.20.2 to 0.21.0.", "0.21.0", ["release"]),
        ("vLLM: 0.21.0\n\nOn 0.20.2 all was fine.", "0.21.0", ["release"]),
        ("The 16-bit model works with vLLM 0.21.0.", "0.21.0", ["release", "checkpoint"]),
        ("vLLM: 0.21.0\n\nIt does not work in 0.20.2 either.", "0.21.0", ["release", "checkpoint"]),
        ("vLLM: 0.21.0\n\nIt works with peft 0.20.2.", "0.21.0", ["release", "checkpoint"]),
        ("I merged two models, and use vLLM 0.21.0.", "0.21.0", ["checkpoint", "release"]),
    ],
)  # fmt: skip
def test_what_the_author_says_decides_between_the_release_and_the_files(said, release, at_fault):
    error = traceback("KeyError: 'layers.0.extra.bias'", LOADING)
    found = explained(f"{said}\n```\n{error}```")
    assert (found.server, found.at_fault) == (f"vllm=={release}", at_fault)
    assert ("`pip install vllm==0.20.2`" in found.findings[0].fix) == (at_fault == ["release"])


def test_a_reply_of_token_zero_is_no_verdict_on_the_checkpoint():
    reply = "INFO 03-02 10:01:00 [logger.py:70] Generated response 1: output: '!!!!!!!!!!!!'\n"
    (found,) = explained(start() + HEALTHY_END + reply).findings
    assert (found.code, found.subject) == ("server-token-zero", "server")
    assert "--dtype bfloat16" in explained(start(dtype="half") + reply).findings[0].fix


def test_garbage_is_explained_only_where_the_release_has_that_fault():
    def report(release):
        log = start(release, method="compressed-tensors", kv_cache_dtype="fp8") + HEALTHY_END
        return f"{environment('NVIDIA L40S', release)}{log}All that I get is garbage.\n"

    (found,) = explained(report("0.17.1")).findings
    assert found.code == "server-fault-kv" and "'vllm>=0.20.0'" in found.fix
    assert explained(report("0.24.0")).findings == []


def test_the_command_and_its_statuses(command, tmp_path, monkeypatch):
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(crash(PORT).encode()))
    result = command("explain", "a.log.gz")
    assert result.status == 0 and result.out.startswith("AT FAULT: the machine\n")
    assert "error[port-taken]" in result.out and "--port 8001`" in result.out

    def piped(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return command("explain", "-", *flags)

    document = json.loads(piped(crash(PORT), "--json").out)
    assert document == json.loads(json.dumps(qconvert.explain("a.log.gz").to_dict()))
    assert (document["at_fault"], document["findings"][0]["subject"]) == (["machine"], "machine")
    cascade = traceback("RuntimeError: Engine core initialization failed. See root cause above.")
    for text, said in (
        (LOGS["healthy"], "shows no error"),
        ("", "shows no error"),
        (crash(UNKNOWN), f"does not know the first error:\n\n  line 14: {UNKNOWN}"),
        (cascade, "only follows from an earlier one"),
    ):
        result = piped(text)
        assert result.status == 3 and said in result.out

    (tmp_path / "cut.gz").write_bytes(gzip.compress(crash(PORT).encode())[:-20])
    for words in (["absent.log"], ["."], ["cut.gz"], ["a.log.gz", "--checkpoint", "/absent/x"]):
        result = command("explain", *words)
        assert result.status == 2 and result.err.startswith("error: ") and "hint: " in result.err
        assert "unexpected" not in result.err


@pytest.mark.parametrize("model", ["/m/a b; touch x", "$(id)/x", "--help", "it's", "a`id`b"])
def test_a_models_name_stays_one_argument(model):
    fix = explained(crash(SPLIT, tp=4, model=model)).findings[0].fix
    served, repaired, *_ = map(shlex.split, re.findall("`(.*?)`", fix))
    unknown = model[0] == "$" or "`" in model
    expected = ["MODEL", "CHECKPOINT"] if unknown else ["./" * (model[0] == "-") + model] * 2
    assert [served[2], repaired[2]] == expected


def test_no_secret_or_control_code_is_printed(command, tmp_path):
    token = "hf_" + "aB3" * 12
    secrets = [token, "open-sesame-77", "hunter2pass", "c2lnbmVk", "another-key-9"]
    error = (
        f"RuntimeError: [bold]\x1b]0;title\x07\x1b[2J\x9b\u202e &#27;[1A {token} open-sesame-77 "
        "https://me:hunter2pass@host/x?X-Amz-Signature=c2lnbmVk another-key-9"
    )
    keys = ["open-sesame-77", "another-key-9"]
    for ending in ("", " Address already in use"):
        (tmp_path / "log").write_text(crash(error + ending, model=f"/m/{token}", api_key=keys))
        for flags in ([], ["--json"]):
            out = command("explain", "log", *flags).out
            assert "[bold]" in out and "https://me:***@host" in out
            assert not [x for x in secrets if x in out]
            assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|\\\\u001b", out)


class Stream(io.RawIOBase):
    """A large log that is never held in memory."""

    def __init__(self, *pieces):
        self.pieces = chain(*pieces)

    def read(self, size=-1):
        return next(self.pieces, b"")


def noise(count):
    line = "INFO 03-02 10:00:{0:02} [loggers.py:1] Engine 000: Avg throughput: {0}.5 tokens/s\n"
    return repeat("".join(line.format(x % 60) for x in range(800)).encode(), count)


def test_a_large_log_is_read_in_bounded_memory():
    """100 MB, with the cause in the middle and a louder error at the end."""
    error, loud = traceback(CUT).encode(), (traceback(OOM) * 20).encode()
    log = Stream([start().encode()], noise(800), [error], noise(800), [loud])
    started = time.process_time()
    found = explain_log(log)
    assert time.process_time() - started < 10
    assert (found.findings[0].code, found.line) == ("file-damaged", 5 + 800 * 800 + 5)

    tracemalloc.start()
    found = explain_log(Stream(repeat(b"x" * 60_000, 700), [f" {PORT}".encode()]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.findings[0].code == "port-taken" and peak < 25e6


@pytest.mark.parametrize(
    "unit", [" ", "(", "[a] ", "(pid=1)", "a.", "\\", "'", "&#", 'File "a', "Model architectures ",
             "KeyError: ", "args: ", "!", "vllm ", "api_key=", "\x1b]", "> ", "1"]
)  # fmt: skip
def test_no_line_makes_a_pattern_slow(unit):
    started = time.process_time()
    explained(unit * (60_000 // len(unit)))
    assert time.process_time() - started < 1.5


def against(tmp_path, log, checkpoint):
    (tmp_path / "log").write_text(log)
    return qconvert.explain(tmp_path / "log", checkpoint=checkpoint)


def test_the_files_confirm_or_refute_the_log(checkpoint_of, tmp_path):
    sound = checkpoint_of(kv_cache="none")
    ignoring = tiny.altered(
        sound,
        tmp_path / "ignoring",
        config=lambda x: x["quantization_config"]["ignore"].append("re:.*down_proj"),
    )
    log = crash(SCALE, LOADING, release="0.24.0")
    found = against(tmp_path, log, ignoring)
    assert (found.confirmation, found.at_fault) == ("confirmed", ["checkpoint"])
    assert [x.code for x in found.findings] == ["quantized-but-undeclared"] * 2
    assert f"qconvert repair {ignoring} " in found.findings[0].fix

    misshapen = crash("AssertionError", ASSERTING, release="0.24.0")
    assert explained(misshapen).at_fault[0] == "release"
    found = against(tmp_path, misshapen, ignoring)
    assert found.at_fault == ["checkpoint"] and found.findings[0].fix == found.findings[1].fix

    found = against(tmp_path, log, sound)
    assert (found.confirmation, found.at_fault) == ("refuted", ["release"])
    assert found.findings[0].subject == "server" and "repair" not in found.findings[0].fix

    found = against(tmp_path, crash(PORT, release="0.24.0"), ignoring)
    assert (found.confirmation, found.at_fault) == ("undecided", ["machine"])
    assert [x.code for x in found.findings] == ["port-taken"]
    assert [x.code for x in found.unrelated] == ["quantized-but-undeclared"]

    cut = shutil.copytree(sound, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((sound / "model.safetensors").read_bytes()[:-9])
    found = against(tmp_path, crash(CUT, release="0.24.0"), cut)
    assert found.confirmation == "confirmed" and "model.safetensors" in found.findings[1].message
    found = against(tmp_path, crash(CUT, release="0.24.0"), sound)
    assert (found.confirmation, found.at_fault) == ("refuted", ["machine"])

    (cut / "model.safetensors").rename(cut / "model.gguf")
    found = against(tmp_path, crash(CUT), cut)
    assert (found.confirmation, found.unrelated, len(found.skipped)) == ("undecided", [], 1)


def test_the_checks_are_for_the_logs_release_and_gpu_and_need_no_torch(checkpoint_of, tmp_path):
    error = "RuntimeError: Expected a.dtype() == torch::kInt8 to be true, but got false."
    log = environment("NVIDIA GeForce RTX 5090", "0.9.1") + crash(error, release="0.9.1")
    checkpoint = checkpoint_of("fp8-dynamic", "sm90", kv_cache="none")
    found = against(tmp_path, log, checkpoint)
    assert (found.confirmation, found.at_fault) == ("confirmed", ["release"])
    assert found.findings[1].message in found.findings[0].message
    script = (
        "import sys, qconvert; found = qconvert.explain(sys.argv[1], checkpoint=sys.argv[2]); "
        "sys.exit('torch' in sys.modules or found.confirmation != 'confirmed')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "log", checkpoint], check=True)
