"""Logs in the shape that vLLM and SGLang write, and the ways in which people paste them.

They are model-written: only the errors' own texts are the servers'.
"""

import html
import io
import json
import re
import textwrap

from qconvert.checks.logs.run import explain_log

PACKAGES = "/usr/local/lib/python3.12/dist-packages"
LOADING = ("model_executor/models/llama.py", "load_weights", "param = params_dict[name]")
RUNNING = ("model_executor/layers/linear.py", "forward", "output = self.quant_method.apply(x)")
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.16 GiB."
UNKNOWN = "RuntimeError: the flux table is out of step"
HEALTHY_END = """\
INFO 03-02 10:00:40 [api_server.py:1090] Starting vLLM API server 0 on http://0.0.0.0:8000
INFO:     Application startup complete.
INFO:     127.0.0.1:50312 - "POST /v1/completions HTTP/1.1" 200 OK
"""


def explained(text, **known):
    return explain_log(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **known)


def traceback(error, *places, server="vllm"):
    lines = ["Traceback (most recent call last):"]
    for file, function, source in places or [RUNNING]:
        lines += [f'  File "{PACKAGES}/{server}/{file}", line 71, in {function}', f"    {source}"]
        lines.append("    " + "^" * len(source))
    return "\n".join([*lines, error]) + "\n"


def prefixed(text, prefix):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def environment(gpu, release):
    return (
        "GPU models and configuration :\n"
        f"GPU 0: {gpu}\nGPU 1: {gpu}\n\nNvidia driver version        : 580.65.06\n"
        "[pip3] torch==2.9.0\n[pip3] transformers==4.57.1\n"
        "ROCM Version                 : Could not collect\n"
        f"vLLM Version                 : {release}\n"
    )


def start(release="0.11.2", model="acme/chat-8b", tp=1, method=None, **flags):
    given = {"model_tag": model, **({"tensor_parallel_size": tp} if tp > 1 else {}), **flags}
    config = (
        f"model={model!r}, speculative_config={flags.get('speculative_config')}, "
        f"tokenizer={model!r}, dtype=torch.bfloat16, "
        f"max_seq_len=32768, tensor_parallel_size={tp}, pipeline_parallel_size=1, "
        f"quantization={method or flags.get('quantization')}, enforce_eager=False, "
        f"kv_cache_dtype={flags.get('kv_cache_dtype', 'auto')}, device_config=cuda"
    )
    return (
        f"(APIServer pid=7) INFO 03-02 10:00:01 [api_server.py:19] "
        f"vLLM API server version {release}\n"
        f"(APIServer pid=7) INFO 03-02 10:00:01 [utils.py:253] non-default args: {given}\n"
        "(EngineCore_DP0 pid=81) INFO 03-02 10:00:09 [core.py:93] Initializing a V1 LLM engine "
        f"(v{release}) with config: {config}\n"
        "(EngineCore_DP0 pid=81) WARNING 03-02 10:00:10 [cuda.py:60] Trying a second allocator, as "
        "the first one said: CUDA out of memory, Address already in use. This is harmless.\n"
        "Loading safetensors checkpoint shards:   0% Completed | 0/2 [00:00<?, ?it/s]\r"
        "Loading safetensors checkpoint shards:  50% Completed | 1/2 [00:01<00:01,  1.2s/it]\n"
    )


def crash(error, *places, **settings):
    """Two workers fail at once, and the engine and the front end report that they did."""
    own = traceback(error, *places)
    stamp = "ERROR 03-02 10:00:20 [multiproc_executor.py:743] "
    workers = [prefixed(own, f"(Worker_TP{x} pid=9{x}) {stamp}").splitlines() for x in (0, 1)]
    interleaved = "".join(f"{a}\n{b}\n" for a, b in zip(*workers, strict=True))
    waiting = ("v1/engine/utils.py", "wait_for_engine_startup", "raise RuntimeError(")
    engine = "Exception: WorkerProc initialization failed in a background process."
    front = "RuntimeError: Engine core initialization failed. See root cause above."
    return (
        start(**settings)
        + interleaved
        + prefixed(traceback(engine, waiting), f"(EngineCore_DP0 pid=81) {stamp}")
        + prefixed(traceback(front, waiting), "(APIServer pid=7) ")
    )


def sglang_crash(error, *places, tp=2):
    arguments = f"model_path='acme/chat-8b', tp_size={tp}, context_length=8192, quantization=None"
    return (
        f"[2026-03-02 10:00:01] server_args=ServerArgs({arguments}, api_key='open-sesame-77')\n"
        "[2026-03-02 10:00:03 TP0] Ignore import error when loading sglang.srt.models.glm: "
        "No module named 'transformers.models.glm'\n"
        "[2026-03-02 10:00:04 TP0] Load weight begin. avail mem=78.50 GB\n"
        "[2026-03-02 10:00:20 TP1] Scheduler hit an exception: "
        + traceback(error, *places, server="sglang/srt")
        + "\n[2026-03-02 10:00:20] Received sigquit from a child process. It usually means the "
        "child failed.\nKilled\n"
    )


def _lines(change):
    return lambda log: "".join(f"{change(x)}\n" for x in log.removesuffix("\n").split("\n"))


def _coloured(escape):
    return lambda log: re.sub(
        r"\(\w+ pid=\d+\)|ERROR|INFO|\w+Error", rf"{escape}[1;36m\g<0>{escape}[0;0m", log
    )


def _cut(width):
    return _lines(lambda x: "\n".join(x[at : at + width] for at in range(0, len(x), width)))


def _wrapped(width):
    return _lines(lambda x: textwrap.fill(x, width, break_long_words=False, break_on_hyphens=False))


PASTES = {
    "as it is": lambda log: log,
    "colours": _coloured("\x1b"),
    "colours without the escape": _coloured(""),
    "colours spelled out": _coloured("^["),
    "CRLF": lambda log: log.replace("\n", "\r\n"),
    "double spacing": lambda log: log.replace("\n", "\n\n"),
    "no indentation": lambda log: re.sub(" +", " ", log),
    "indented": _lines(lambda x: f"    {x}"),
    "padded": _lines(lambda x: x.ljust(200)),
    "docker's times": _lines(lambda x: f"2026-03-02T10:00:20.123456789Z {x}"),
    "compose": _lines(lambda x: f"vllm-1  | {x}"),
    "kubectl": _lines(lambda x: f"[pod/llm-7d9f/server] 2026-03-02T10:00:20.1+08:00 {x}"),
    "containerd": _lines(lambda x: f"2026-03-02T10:00:20.123456789Z stderr F {x}"),
    "journal": _lines(lambda x: f"Mar 02 10:00:20 gpu-3 vllm[4410]: {x}"),
    "srun": _lines(lambda x: f"0: {x}"),
    "docker's JSON": _lines(lambda x: json.dumps({"log": f"{x}\n", "stream": "stderr"})),
    "one JSON string": lambda log: json.dumps(_coloured("\x1b")(log)),
    "an issue's JSON": lambda log: json.dumps({"id": 1, "body": f"```\n{log}```"}, indent=2),
    "Markdown": lambda log: (
        f"### The bug\n\nI get this:\n\n<details>\n\n```text\n{log}```\n</details>"
    ),
    "quoted": _lines(lambda x: f"> {x}"),
    "HTML": lambda log: f"<pre>{html.escape(log).replace(chr(10), '<br>')}</pre>",
    "curly quotes": lambda log: re.sub(r"'([^'\n]*)'", "\u2018\\1\u2019", log).replace(" ", "\xa0"),
    "cut at 80": _cut(80),
    "cut at 133": _cut(133),
    "wrapped at 72": _wrapped(72),
    "wrapped at 120": _wrapped(120),
    "no line ends": lambda log: " ".join(log.split()),
    "invalid bytes": lambda log: b"\xff\xfe\x00" + log.encode().replace(b"50%", b"\xc3(\x80"),
    "UTF-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
}
