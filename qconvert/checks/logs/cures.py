"""Fills a row's cause and cure in with what the log tells. Nothing here runs a command."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from qconvert.checks.logs.facts import Setup
from qconvert.checks.logs.widths import tp_divisor
from qconvert.formats.schemes import SCHEMES
from qconvert.options import flag
from qconvert.rules import LoggedError
from qconvert.servers.base import TITLES
from qconvert.servers.lookup import serving_kernel
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import TARGETS

_SGLANG_FLAGS = {
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "max_model_len": "context_length",
    "tokenizer": "tokenizer_path",
    "max_num_seqs": "max_running_requests",
    "gpu_memory_utilization": "mem_fraction_static",
}
_SGLANG_VALUES = {("kv_cache_dtype", "fp8"): "fp8_e4m3"}
# Commands need a target. Most logs from ROCm are of this one, and else it is the user's own GPU.
_ROCM_TARGET, _OWN_TARGET = "gfx942", "auto"
_ON = "on"  # the value of a flag that takes none
_PORTS = {"sglang": 30000}
_MEMORY_MARGIN = 0.02


@dataclass(frozen=True)
class _Command:
    """In a cure, `{serve:dtype=half port=}` is the command with one flag set, and one dropped."""

    build: Callable[[dict[str, str]], list[str]]

    def __format__(self, changes: str) -> str:
        return f"`{shlex.join(self.build(dict(x.split('=', 1) for x in changes.split())))}`"


class _Unfilled(dict[str, object]):
    """For the manual, which has no log."""

    def __missing__(self, key: str) -> str:
        return "the optional features that you switched on" if key == "features" else "N"


def filled(row: LoggedError, setup: Setup, values: Mapping[str, str] | None) -> tuple[str, str]:
    """The cause and the cure. A way to cure it is left out if the log lacks one of its values."""
    words = {**_words(setup), **(values or {}), **_derived(values or {}, setup)}
    words = _Unfilled(words) if values is None else words
    ways = []
    for way in row.sglang_cure if setup.server == "sglang" and row.sglang_cure else row.cure:
        with suppress(KeyError):
            ways.append(way.format_map(words))
    shown = words if values is None else defaultdict(lambda: "***", words)  # a secret is left out
    return row.cause.format_map(shown), "; or ".join(ways)


def _words(setup: Setup) -> dict[str, object]:
    release, name = setup.release, setup.server or "vllm"
    # A folder whose name starts with a dash would be taken for an option.
    model = f"./{setup.model}" if setup.model.startswith("-") else setup.model
    own = partial(_qconvert, setup)
    return {
        "server": release.title if release else TITLES.get(setup.server, "the server"),
        "product": TITLES.get(setup.server, "the server"),
        "gpu": setup.target.name if setup.target else "this GPU",
        "upgrade": f"`pip install --upgrade {name}`",
        "reinstall": f"`pip install {release if release and not release.is_preview else name}`",
        "download": f"`{shlex.join(['hf', 'download', _hub_id(model), '--force-download'])}`",
        "serve": _Command(partial(_serve, setup, model or "MODEL")),
        "verify": _Command(partial(own, "verify", model or "CHECKPOINT")),
        "repair": _Command(partial(own, "repair", model or "CHECKPOINT")),
        "quantize": _Command(partial(own, "quantize", model or "MODEL")),
        "requantize": _Command(partial(own, "quantize", "ORIGINAL")),
        "plan": _Command(partial(own, "plan", "ORIGINAL")),
    }


def _hub_id(model: str) -> str:
    return model if model.count("/") == 1 and model[0].isalnum() else "ORG/NAME"


def _derived(values: Mapping[str, str], setup: Setup) -> dict[str, object]:
    """What follows from the numbers in the error's text."""
    numbers = {name: int(x) for name, x in values.items() if x.isdigit() and int(x)}
    tp = min(numbers.get("tp") or setup.tp or 1, 1024)
    derived: dict[str, object] = {"more_tp": 2 * tp, **({"gpus": tp} if tp > 1 else {})}
    if heads := numbers.get("heads"):
        derived["fewer_tp"] = next((x for x in range(tp, 1, -1) if heads % x == 0), 1)
    if divisor := tp_divisor(values, setup.tp):
        derived |= {"fewer_tp": tp // divisor} if setup.tp else {"tp_divisor": divisor}
    if setup.tp != 1:
        is_sglang = setup.server == "sglang"
        derived["expert_parallel"] = "--ep-size" if is_sglang else "--enable-expert-parallel"
    if setup.features:
        derived["features"] = ", ".join(f"`{x}`" for x in setup.features.values())
    if (free := numbers.get("free")) and (total := numbers.get("total")):
        share = free / (total + 1) - _MEMORY_MARGIN  # both lack their decimals
        derived |= {"free_share": f"{share:.2f}"} if 0.2 < share < 1 else {}
    share = float(setup.flags.get("gpu_memory_utilization", 0.9))
    derived["less_memory"] = f"{max(share - 0.1, share / 2):.2f}"
    if share < 0.95:
        derived["more_memory"] = f"{min(share + 0.05, 0.95) if share > 0.8 else 0.9:.2f}"
    derived["fewer_requests"] = min(64, -(-int(setup.flags.get("max_num_seqs", 128)) // 2))
    derived["next_port"] = int(setup.flags.get("port", _PORTS.get(setup.server, 8000))) + 1
    return derived


def _serve(setup: Setup, model: str, changes: dict[str, str]) -> list[str]:
    """Of the log's own flags, only plain numbers and names are repeated."""
    kept = {name: x for name, x in setup.flags.items() if x != "fp8_e5m2"}  # it corrupts answers
    if setup.tp and setup.tp > 1:
        kept["tensor_parallel_size"] = str(setup.tp)
    if scheme := changes.pop("for_scheme", None):
        changes |= _kernel_settings(setup, scheme)
    variables = [f"{name}={x}" for name, x in changes.items() if name.isupper()]
    flags = kept | {name: x for name, x in changes.items() if not name.isupper()}
    if setup.server != "sglang":
        return [*variables, "vllm", "serve", model, *_flag_words(flags)]
    start = ["python", "-m", "sglang.launch_server", "--model-path"]
    return [*variables, *start, model, *_flag_words(spelled_for(setup.server, flags))]


def spelled_for(server: str, flags: Mapping[str, str]) -> Mapping[str, str]:
    """The table, and what is read from a log, give every flag vLLM's name."""
    if server != "sglang":
        return flags
    return {_SGLANG_FLAGS.get(k, k): _SGLANG_VALUES.get((k, x), x) for k, x in flags.items()}


def _kernel_settings(setup: Setup, scheme: str) -> dict[str, str]:
    """Those that `verify` puts in its serve command. Without any, this is no way to cure it."""
    release = setup.release or parse_server(setup.server or None)
    targets = [setup.target] if setup.target else TARGETS.values()
    for kernel in filter(None, (serving_kernel(SCHEMES[scheme], x, release) for x in targets)):
        names = (x.removeprefix("--").replace("-", "_") for x in kernel.server_flags[::2])
        settings = dict(zip(names, kernel.server_flags[1::2], strict=True))
        if settings := settings | dict(x.split("=", 1) for x in kernel.server_env):
            return settings
    raise KeyError(scheme)


def _qconvert(setup: Setup, command: str, model: str, changes: dict[str, str]) -> list[str]:
    unnamed = "" if command == "verify" else _OWN_TARGET
    unnamed = _ROCM_TARGET if setup.platform == "rocm" else unnamed
    flags = changes | {
        "target": setup.target.name if setup.target else unnamed,
        "tp": str(setup.tp) if setup.tp and setup.tp > 1 else "",
        "server": str(setup.release or setup.server.replace("vllm", "")),
    }
    output = ["-o", "OUT"] if command == "repair" else []
    return ["qconvert", command, model, *_flag_words(flags | changes), *output]


def _flag_words(flags: Mapping[str, str]) -> list[str]:
    pairs = ([flag(name)] if x == _ON else [flag(name), x] for name, x in flags.items() if x)
    return [word for pair in pairs for word in pair]
