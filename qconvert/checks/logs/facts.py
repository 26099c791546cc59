"""What a log tells of how the server was run: its release, GPU, model and flags."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

from qconvert.checks.logs.claims import claims_in
from qconvert.checks.logs.features import FEATURES, Feature, features_in
from qconvert.checks.logs.messages import Message
from qconvert.errors import QconvertError
from qconvert.servers.base import Release
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import Target, find_target


@dataclass(frozen=True)
class Setup:
    """Empty or None where the log does not say. `flags` have vLLM's names, with underscores.

    `method` is the quantization that the server settled on, whether or not a flag named it.
    `works_in` is another release, which a report's author says does not fail.
    `features` are the optional parts that the run switched on, each with its flag or variable.
    """

    server: str = ""
    release: Release | None = None
    gpu: str = ""
    target: Target | None = None
    platform: str = ""
    model: str = ""
    method: str = ""
    tp: int | None = None
    flags: Mapping[str, str] = field(default_factory=dict)
    works_in: Release | None = None
    is_home_made: bool = False
    features: Mapping[Feature, str] = field(default_factory=dict)


class _Trust(IntEnum):
    LOGGED = 0  # by the server that failed
    STATED = 1  # by a command, or by a dump of the environment
    MENTIONED = 2


Fact = tuple[str, _Trust, str]
Facts = Mapping[str, list[tuple[_Trust, int, str]]]

# The lines of a long log that hold these are read.
PHRASES = ("LLM engine", "non-default args", "server_args", "vLLM Version", "Nvidia driver version")

_VERSION = r"v?(\d{1,2}\.\d{1,3}(?:\.\d{1,3})?[\w.+]{0,40})"
_QUOTED = r"""(?:'([^'\n]{1,300})'|"([^"\n]{1,300})")"""
_WORD = rf"""(?:{_QUOTED}|([\w/~.][^\s'"`]{{0,300}}))"""
_PATTERNS: tuple[tuple[str, _Trust, str], ...] = (
    ("server", _Trust.LOGGED, r"(vLLM) API server|Initializing an? V?\d? ?(LLM) engine"),
    ("server", _Trust.LOGGED, r"(server_args)=|(Scheduler) hit an exception"),
    ("server", _Trust.STATED, r"(sglang)(?:\.launch_server| serve|: \d)|(vllm)(?: serve|\.entry)"),
    ("server", _Trust.STATED, r"--(tp-size|mem-fraction-static)\b"),
    ("server", _Trust.MENTIONED, r"(?i)(vllm|sglang)"),
    ("vllm", _Trust.LOGGED, rf"LLM engine \({_VERSION}\)|vLLM (?:API )?server version {_VERSION}"),
    ("vllm", _Trust.LOGGED, rf"\u2588 +version {_VERSION}"),
    ("vllm", _Trust.STATED, rf"vLLM Version *: *{_VERSION}"),
    ("vllm", _Trust.MENTIONED, rf"(?i)vllm(?:-openai)?(?: version)?[ =:*`|-]{{1,40}}{_VERSION}"),
    (
        "vllm",
        _Trust.STATED,
        rf"(?im)^[-* ]{{0,4}}vllm(?: version)?[*]{{0,2}}:[ *`]{{1,4}}{_VERSION}",
    ),
    ("sglang", _Trust.STATED, rf"(?m)^sglang: {_VERSION}"),
    ("sglang", _Trust.MENTIONED, rf"(?i)sglang(?: version)?[ =:*`|-]{{1,40}}{_VERSION}"),
    ("gpu", _Trust.STATED, r"GPU \d[\d,]{0,20}: ((?:NVIDIA|AMD|Tesla|Quadro|GeForce)[\w -]{1,60})"),
    ("gpu", _Trust.STATED, r"configuration *: *((?:NVIDIA|AMD|Tesla|Quadro)[\w -]{1,60})"),
    ("gpu", _Trust.STATED, r"(?m)^\| +\d+ +((?:NVIDIA|Tesla)(?: [\w-]{1,20}){1,6}) {2}"),
    ("gpu", _Trust.LOGGED, r"device_name=((?:NVIDIA|AMD|Tesla)[\w-]{1,60})"),
    ("gpu", _Trust.LOGGED, r"Your ((?:NVIDIA|Tesla|Quadro)[\w -]{1,60}) GPU has"),
    ("arch", _Trust.LOGGED, r"Current capability: (\d{2,3})\b|device capability: (\d{2,3})\b"),
    (
        "arch",
        _Trust.LOGGED,
        r"GPU has compute capability (\d\d?\.\d)|with CUDA capability (sm_\d+)",
    ),
    ("arch", _Trust.LOGGED, r"Int8 not supported on (SM\d{3})"),
    ("arch", _Trust.STATED, r"Compute Capability: (\d\d?\.\d)|\((gfx\w{3,4})[:)]"),
    (
        "platform",
        _Trust.LOGGED,
        r"detected platform (\w{1,10})|device_config=(cpu)|(HIP) (?:err|out)",
    ),
    ("platform", _Trust.STATED, r"(ROC[Mm]) (?:used to build PyTorch|Version) *: *\d"),
    ("platform", _Trust.MENTIONED, r"\b(ROCm) ?\d|\bon (ROCm)\b"),
    ("model", _Trust.LOGGED, rf"(?:with config: model|\bmodel_path)={_QUOTED}"),
    ("model", _Trust.LOGGED, rf"args: .{{0,3000}}?'model(?:_tag)?': {_QUOTED}"),
    ("model", _Trust.LOGGED, rf"'model_path': {_QUOTED}|\u2588 +model +(\S{{1,300}})"),
    ("model", _Trust.STATED, r"Starting to load model (\S{1,300})\.\.\."),
    ("model", _Trust.STATED, rf"(?:vllm serve[\s\\]{{1,20}}|--model(?:[-_]path)?[ =]){_WORD}"),
    ("model", _Trust.STATED, rf"(?:\bmodel ?= ?|LLM\(\s{{0,20}}){_QUOTED}"),
    ("model", _Trust.MENTIONED, rf"""(?i)\bmodel(?:_?(?:id|name|path))?['"]? ?[=:] ?{_QUOTED}"""),
    ("model", _Trust.MENTIONED, r"(?i)\bmodel[*:` ]{2,8}([\w.-]{1,100}/[\w.-]{0,100}\w)"),
    ("method", _Trust.LOGGED, r"LLM engine .{0,3000}?\bquantization=([\w-]{1,40})"),
)
_COMPILED = [(key, trust, re.compile(pattern)) for key, trust, pattern in _PATTERNS]
_SGLANG_MARKS = ("server_args", "scheduler", "sglang", "tp-size", "mem-fraction-static")

_SOURCE_FILE = re.compile(r"/(?:sglang|vllm)/[\w/]{1,200}\.py")

_CARD = re.compile(
    r"(?i)(?<![\w./-])(?:\d ?x ?)?(RTX[ _-]?(?:PRO[ _-]?)?A?\d{4}(?: Ada| Blackwell| Pro)?"
    r"|(?-i:G?[AHB]\d{2,3}G?|L[24]0S?|[LT]4(?! cache))|MI ?\d{3}[XA]?|DGX Spark|sm_?\d{2,3}"
    r"|gfx9\w\w)(?![\w/]|\.\w)"
)

# Each flag that matters to a cause or a cure, with its other names and the values that it takes.
_NUMBER, _NAME = r"[1-9]\d{0,7}", r"[a-zA-Z][\w-]{1,30}"
_FLAGS = {
    "tensor_parallel_size": ("tp_size|tp", r"[1-9]\d{0,2}"),
    "pipeline_parallel_size": ("pp_size|pp", r"[1-9]\d{0,2}"),
    "quantization": ("q", _NAME),
    "dtype": ("", _NAME),
    "kv_cache_dtype": ("", _NAME),
    "max_model_len": ("context_length", _NUMBER),
    "max_num_seqs": ("max_running_requests", _NUMBER),
    "gpu_memory_utilization": ("mem_fraction_static", r"0?\.\d{1,4}|1\.0"),
    "port": ("", r"\d{2,5}"),
}
_FLAG_NAMES = {x: name for name, (others, _) in _FLAGS.items() for x in (name, *others.split("|"))}
_ANY_FLAG = "|".join(x.replace("_", "[-_]") for x in _FLAG_NAMES if x)
_FLAG = re.compile(
    rf"""(?<![\w.-])(?:--?({_ANY_FLAG})(?:=|['",\s\\]{{1,20}})|({_ANY_FLAG})(?:['"]: ?| ?= ?))"""
    r"""['"]?([\w.][\w.-]{0,40})"""
)
_ARGUMENTS = re.compile(r"non-default args|args: Namespace|server_args=")
_ADVICE = re.compile(r"(?i)work.?around|\b(?:works|worked|fixes|fixed by|avoids?|try|tried)\b")
_DEFAULTS = ("auto", "none", "null", "1")
_MOST_ALIKE = 5
_DIGITS = re.compile(r"\d")


def facts_in(messages: Iterable[Message]) -> Facts:
    """For each key, all that is said of it, and in which line."""
    facts: defaultdict[str, list[tuple[_Trust, int, str]]] = defaultdict(list)
    alike: Counter[str] = Counter()
    before = ""
    for message in messages:
        shape = _DIGITS.sub("", message.text)
        alike[shape] += 1
        if message.kind != "request" and alike[shape] <= _MOST_ALIKE:
            for key, trust, value in (*_facts(message), *_features(message, before)):
                facts[key].append((trust, message.number, value))
        before = message.text if message.kind == "prose" else ""
    return facts


def _facts(message: Message) -> Iterator[Fact]:
    text, is_error = message.text, message.kind in ("exception", "error", "warning")
    for key, trust, pattern in _COMPILED:
        # An error names the releases and flags that it advises, and not those in use.
        if (trust == _Trust.LOGGED or not is_error) and (found := pattern.search(text)):
            yield key, trust, next(filter(None, found.groups())).strip()
    files = " ".join([*message.files, *_SOURCE_FILE.findall(text if is_error else "")])
    for name in (x for x in ("sglang", "vllm") if f"/{x}/" in files):
        yield "server", _Trust.LOGGED, name
        break  # SGLang has called vLLM's layers
    if message.kind in ("prose", "plain"):
        yield from (("card", _Trust.MENTIONED, x) for x in _CARD.findall(text))
        yield from ((claim, _Trust.MENTIONED, x) for claim, x in claims_in(text))
    if not is_error:
        yield from _flags(message)


def _flags(message: Message) -> Iterator[Fact]:
    is_arguments = bool(_ARGUMENTS.search(message.text[:200]))
    is_config = "LLM engine (" in message.text[:200]
    if message.kind == "info" and not (is_arguments or is_config):
        return
    trust = _Trust.LOGGED if is_arguments or is_config else _Trust.STATED
    seen = set()
    for dashed, keyword, value in _FLAG.findall(message.text):
        name, value = _FLAG_NAMES[(dashed or keyword).replace("-", "_")], value.rstrip(".")
        is_resolved = is_config and name in ("quantization", "dtype")
        is_flag = len(dashed or keyword) > 1 or dashed
        if (
            is_flag
            and not is_resolved
            and name not in seen
            and re.fullmatch(_FLAGS[name][1], value)
        ):
            seen.add(name)
            yield name, trust, value.lower()


def _features(message: Message, before: str) -> Iterator[Fact]:
    """A report also names the flags that avoid its error, and those were not set in the run."""
    opening = message.text[:200]
    is_logged = bool(_ARGUMENTS.search(opening)) or "LLM engine (" in opening
    is_stated = message.kind in ("plain", "prose") and not _ADVICE.search(f"{before} {opening}")
    if not (is_logged or is_stated):
        return
    is_complete = "non-default args" in opening
    found = dict(features_in(message.text, is_dump=is_logged and not is_complete))
    unset = {x: "" for x in FEATURES if is_complete and not x.settings.startswith("VLLM_")}
    for feature, name in (unset | found).items():
        yield f"--{feature.settings}", _Trust.LOGGED if is_logged else _Trust.STATED, name


def setup_at(facts: Facts, number: int) -> Setup:
    """A log may hold several runs. The one that counts started last before this line."""

    def value(key: str) -> str:
        said = facts.get(key, [])
        nearest = min(said, key=lambda x: (x[0], x[1] > number, abs(number - x[1])), default=None)
        return nearest[2] if nearest else ""

    mark = value("server").lower()
    server = "sglang" if mark in _SGLANG_MARKS else "vllm" if mark or "vllm" in facts else ""
    flags = {name: x for name in _FLAGS if (x := value(name))}
    tp = flags.get("tensor_parallel_size")
    gpu, target = _gpu(value("gpu"), value("arch"), [x for *_, x in facts.get("card", [])])
    platform = value("platform").lower().replace("hip", "rocm")
    method = value("method").lower() or flags.get("quantization", "")
    release, works_in = _releases(facts, server, value(server))
    return Setup(
        server=server,
        release=release,
        gpu=gpu,
        target=find_target("cpu") if platform == "cpu" else target,
        platform="rocm" if target and target.name.startswith("gfx") else platform,
        model=value("model"),
        method="" if method == "none" else method,
        tp=int(tp) if tp else None,
        flags={name: x for name, x in flags.items() if x not in _DEFAULTS},
        works_in=works_in,
        is_home_made="home_made" in facts,
        features={x: name for x in FEATURES if (name := value(f"--{x.settings}"))},
    )


def _releases(facts: Facts, server: str, nearest: str) -> tuple[Release | None, Release | None]:
    """The one that failed, and another that works. A report of a regression names both."""

    def named(key: str) -> list[Release]:
        return [x for *_, version in facts.get(key, []) if (x := _release(server, version))]

    release, failing = _release(server, nearest), named("fails_in")
    working = [x for x in named("works_in") if x not in failing]
    is_mention = all(trust == _Trust.MENTIONED for trust, *_ in facts.get(server, []))
    if is_mention and (release in working or not nearest):
        release = next((x for x in (*failing, *named(server)) if x not in working), release)
    return release, next((x for x in working if release and x != release), None)


def _release(server: str, version: str) -> Release | None:
    with suppress(QconvertError):
        release = parse_server(f"{server}=={version.rstrip('.')}")
        # A build from a clone without tags calls itself 0.1.dev, whatever its age.
        return release if (release.major, release.minor) > (0, 1) else None
    return None


def _gpu(name: str, architecture: str, mentions: list[str]) -> tuple[str, Target | None]:
    """Cards that are only mentioned count if they all agree."""
    name = name.replace("_", " ")
    if architecture:
        architecture = f"sm{architecture}" if architecture.isdigit() else architecture
        return name or architecture, find_target(architecture)
    if name:
        return name, find_target(name) or next(map(_card, _CARD.findall(name)), None)
    cards = {target: x for x in reversed(mentions) if (target := _card(x))}
    return next(((x, target) for target, x in cards.items() if len(cards) == 1), ("", None))


def _card(name: str) -> Target | None:
    """People write the RTX PRO 6000 as RTX 6000 Pro, or RTX 6000 Blackwell."""
    return find_target(name) or find_target(
        re.sub(r"(?i)(\d{4}) (?:blackwell|pro)", r"PRO \1", name)
    )
