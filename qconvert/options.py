"""Every option of every command, declared once: its type, default, help and limits.

The command line's flags (cli/flags.py), the Python keywords (`with_keywords`) and the recipes'
keys (batch/recipe.py) are all built from these classes. A command has the options of its bases.
"""

import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, replace
from difflib import get_close_matches
from functools import wraps
from inspect import Parameter, get_annotations, signature
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast, dataclass_transform, get_args

from qconvert.errors import QconvertError

DEFAULT_SEQ_LEN = 512
CALIBRATION_SAMPLES = 48
EVALUATION_SAMPLES = 8
HELD_OUT_SAMPLES = 16
SCORED_REPLY_TOKENS = 256

REQUIRED = Parameter.empty

_MOST_COUNTED = 2**31 - 1
_GPUS = (
    "sm120, 12.0, h100, mi300x, cpu, or auto for this machine's. "
    "A list, h100,a100, is for one checkpoint that all of them serve"
)

T = TypeVar("T")
Result = TypeVar("Result")
Keywords = ParamSpec("Keywords")


@dataclass(frozen=True)
class Option:
    help: str
    name: str = ""
    type: Any = None
    default: Any = REQUIRED
    is_keyword: bool = True  # or else an argument
    metavar: str | None = None
    flags: tuple[str, ...] = ()  # if not the name with dashes
    repeats: bool = False
    joins: bool = False  # whether Python may give a list in place of text with commas
    is_share: bool = False  # a fraction under 1, which may be written as a percentage
    choices: tuple[str, ...] = ()
    least: int | None = None
    most: int | None = None
    is_positive: bool = False  # a finite number above 0
    needs: str | None = None
    excludes: tuple[str, ...] = ()  # options that this one would silently make meaningless
    in_recipes: bool = True
    in_shards: bool = True  # whether it may change the tensors that `quantize` writes

    @property
    def types(self) -> tuple[Any, ...]:
        return get_args(self.type) or (self.type,)

    def checked(self, value: Any) -> Any:
        """Gives a choice in lower case, and the values of one that repeats as a tuple."""
        if self.repeats:
            return tuple(listed(value))
        if value is None:
            return None
        if self.joins:
            return ",".join(map(str, listed(value)))
        if self.is_share:
            return _share(flag(self.name), value)
        if self.choices and value.strip().lower() not in self.choices:
            hint = f"choose {', '.join(self.choices)}"
        elif self.is_positive and not _is_positive(value):
            hint = "give a number above 0, such as 0.05"
        elif self.least is not None and not value >= self.least:  # NaN fails too
            hint = f"give {self.least} or more"
        elif self.most is not None and value > self.most:
            hint = f"give at most {self.most}"
        else:
            return value.strip().lower() if self.choices else value
        raise QconvertError(f"{flag(self.name)} cannot be {value!r}", hint)


def _share(name: str, value: float | str) -> float:
    """1 is refused: meant as one point, it would let everything pass."""
    text = str(value).strip()
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share < 1:
            return share
    hint = "give a fraction from 0 to under 1, or a percentage: one point is 0.01, or 1%"
    raise QconvertError(f"{name} cannot be {value!r}", hint)


def option(help: str, *, default: Any = REQUIRED, kw_only: bool = True, **details: Any) -> Any:
    """Declares a field of `Options`. `details` are fields of `Option`."""
    about = Option(help, default=default, is_keyword=kw_only, **details)
    default = MISSING if default is REQUIRED else default
    return field(default=default, kw_only=kw_only, metadata={"option": about})


def _count(help: str, usual: int, least: int) -> Any:
    return option(f"{help}; {usual} by default.", default=None, least=least, most=_MOST_COUNTED)


def _columns(data: str, needs: str) -> Any:
    help = f"The columns of the {data} data that hold the text, in order."
    return option(help, default=None, metavar="A,B", needs=needs)


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(option,))
class Options:
    """A subclass is a frozen dataclass that refuses bad values as it is made."""

    __dataclass_fields__: dict[str, Any]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)  # these would slow --help

    def __post_init__(self) -> None:
        for name, about in self.declared().items():
            object.__setattr__(self, name, about.checked(getattr(self, name)))
        self.check_together(vars(self), flag)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """A class's own come first, then those of its bases, as in --help."""
        names = (x for base in cls.__mro__[:-2] for x in get_annotations(base))
        fields = (cls.__dataclass_fields__[name] for name in names)
        return {x.name: replace(x.metadata["option"], name=x.name, type=x.type) for x in fields}

    @classmethod
    def check_together(cls, values: Mapping[str, Any], spell: Callable[[str], str]) -> None:
        for name, about in cls.declared().items():
            if _is_given(values.get(name)):
                exclude(spell(name), {spell(x): values.get(x) for x in about.excludes})
                if about.needs and not values.get(about.needs):
                    message = f"{spell(name)} needs {spell(about.needs)}"
                    raise QconvertError(message, f"give that too, or drop {spell(name)}")

    def changed(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        values = vars(self)
        return {k: values[k] for k, x in self.declared().items() if values[k] != x.default}

    def shared_with(self, kind: type["Options"]) -> dict[str, Any]:
        """Those that `kind` inherits from the same class, and not those that only share a name."""
        theirs = kind.declared()
        return {k: getattr(self, k) for k, x in self.declared().items() if theirs.get(k) == x}


# Options that several commands share.


class DeviceOptions(Options):
    device: str = option(
        "Where to compute: auto, cpu, cuda, cuda:0,cuda:1, or all for a worker on each GPU.",
        default="auto",
        in_shards=False,
    )


class SpreadOptions(Options):
    ray: str | None = option(
        "Spread this job over a Ray cluster; local starts one on this machine.",
        default=None,
        metavar="ADDRESS",
        in_shards=False,
    )


class MachineOptions(DeviceOptions):
    trust_remote_code: bool = option(
        "Run Python code that comes with the model.", default=False, in_shards=False
    )


class VerdictOptions(Options):
    strict: bool = option("Fail on warnings too.", default=False, in_shards=False)


class GateOptions(VerdictOptions):
    max_kl: float | None = option(
        "Fail if the mean KL, the distance from the original's predictions, is above this. "
        "Up to 0.05 is small.",
        default=None,
        least=0,
        in_shards=False,
    )
    min_cosine: float | None = option(
        "Fail if an embedder's mean cosine to the original's vectors is below this. "
        "From 0.99, the loss is small.",
        default=None,
        least=0,
        most=1,
        in_shards=False,
    )
    require_native: bool = option(
        "Refuse to run but on the target's own hardware.", default=False, in_shards=False
    )


class ScoreOptions(Options):
    score: str | None = option(
        "Reply to each row of --data, and score the reply against the row's answer: "
        "exact, contains, number or json.",
        default=None,
        choices=("exact", "contains", "number", "json"),
        needs="data",
    )
    tasks: str | Sequence[str] | None = option(
        "Tasks of lm-evaluation-harness to score: names, YAML files, or folders of them.",
        default=None,
        metavar="A,B",
        joins=True,
    )
    max_drop: float | str | None = option(
        "Fail if the accuracy falls by more than this fraction: 0.01, or 1%, is one point.",
        default=None,
        metavar="X",
        is_share=True,
        excludes=("static", "no_reference"),
    )
    limit: int | None = option(
        "Score only the first N rows of --data, and of each task.",
        default=None,
        metavar="N",
        least=1,
        most=_MOST_COUNTED,
    )
    max_new_tokens: int | None = option(
        f"Cut a scored reply at this many tokens; by default {SCORED_REPLY_TOKENS}, or the task's.",
        default=None,
        metavar="N",
        least=1,
        most=_MOST_COUNTED,
    )
    num_fewshot: int | None = option(
        "Solved examples before each row of --tasks; by default the task's number.",
        default=None,
        metavar="N",
        least=0,
        needs="tasks",
    )
    apply_chat_template: bool = option(
        "Put the rows of --tasks in the model's chat template.", default=False, needs="tasks"
    )

    @property
    def scores(self) -> bool:
        return self.score is not None or self.tasks is not None

    @classmethod
    def check_together(cls, values: Mapping[str, Any], spell: Callable[[str], str]) -> None:
        super().check_together(values, spell)
        for name in ("max_drop", "limit", "max_new_tokens"):
            if _is_given(values.get(name)) and not (values.get("score") or values.get("tasks")):
                message = f"{spell(name)} needs {spell('score')} or {spell('tasks')}"
                raise QconvertError(message, f"give one of them too, or drop {spell(name)}")
        has_server = any(values.get(x) for x in ("endpoint", "serve", "server_command"))
        if values.get("static") and not has_server:  # then nothing could reply
            exclude(spell("static"), {spell(x): values.get(x) for x in ("score", "tasks")})


class PushOptions(Options):
    push_to: str | None = option(
        "If it passes, upload it to this Hub repository.",
        default=None,
        metavar="REPO",
        excludes=("no_verify", "static", "no_reference"),
        in_recipes=False,
        in_shards=False,
    )


class ServeOptions(Options):
    serve: bool = option(
        "Also start the real server on the checkpoint, judge it, and stop it.",
        default=False,
        excludes=("endpoint",),
        in_shards=False,
    )
    server_command: str | None = option(
        "Start it with this line, which may hold {checkpoint}, {port} and {flags}.",
        default=None,
        metavar="CMD",
        excludes=("endpoint",),
        in_recipes=False,
        in_shards=False,
    )

    @property
    def serves(self) -> bool:
        return self.serve or self.server_command is not None


class PageOptions(Options):
    """Only `run` takes these as keywords too: the other functions return their report."""

    junit: str | Path | None = option("Also write JUnit XML.", default=None, metavar="FILE")
    html: str | Path | None = option("Also write one HTML page.", default=None, metavar="FILE")


class TargetOptions(Options):
    target: str = option(f"The GPU to serve on: {_GPUS}.", joins=True)
    kv_cache: str = option(
        "How the server keeps past tokens' keys and values: fp8, with calibrated scales; "
        "none, for 16 bits; or auto, for fp8 where the target serves it.",
        default="auto",
        choices=("auto", "fp8", "none"),
    )


class AdapterOptions(Options):
    adapter: str | Path | None = option(
        "A LoRA adapter of PEFT's, as a folder or Hub id, to merge into the original model.",
        default=None,
        metavar="PATH",
    )


class CheckpointOptions(Options):
    checkpoint: str | Path = option("A folder or a Hub id, made by any tool.", kw_only=False)


class ReferenceOptions(AdapterOptions):
    reference: str | Path | None = option(
        "The original model; by default the one in qconvert.json.", default=None
    )
    no_reference: bool = option(
        "Run the checkpoint alone, with no comparison.",
        default=False,
        excludes=("max_kl", "min_cosine", "reference", "adapter"),
    )
    tp: int | None = option(
        "How many GPUs will share the model; by default the recorded number.", default=None, least=1
    )
    server: str | None = option(
        "The server, such as vllm==0.11.2 or sglang; by default the recorded one.",
        default=None,
    )


class CalibrationOptions(Options):
    calibration: str | Path | None = option(
        "A file of rows or text, a folder of texts, images or audio, or a Hub data set.",
        default=None,
    )
    columns: str | Sequence[str] | None = _columns("calibration", needs="calibration")
    samples: int | None = _count("Calibrate on this many rows", CALIBRATION_SAMPLES, 1)
    seq_len: int | None = _count("Cut each calibration row to this many tokens", DEFAULT_SEQ_LEN, 2)
    without_audio: bool = option(
        "The server will be sent no audio, so calibrate a model that takes it on the rest alone.",
        default=False,
    )

    @property
    def num_samples(self) -> int:
        return self.samples or CALIBRATION_SAMPLES

    @property
    def max_seq_len(self) -> int:
        return self.seq_len or DEFAULT_SEQ_LEN


class WriteOptions(CalibrationOptions):
    no_verify: bool = option(
        "Do not run the result; only check its files.",
        default=False,
        excludes=("max_kl", "min_cosine", "require_native"),
        in_shards=False,
    )
    overwrite: bool = option(
        "Replace an earlier output, once the new one is whole.", default=False, in_shards=False
    )


class SchemeOptions(AdapterOptions):
    scheme: str = option("The number format: one of the schemes in --help.", default="auto")
    method: str | Path = option(
        "How the weights are rounded: one of the methods in --help.", default="auto"
    )
    distill: bool = option(
        "Take longer and lose less: each matrix makes up for the errors before it.",
        default=False,
        excludes=("target_kl",),
    )
    tp: int = option(
        "The tensor-parallel size: how many GPUs will share the model.", default=1, least=1
    )
    server: str | None = option(
        "The release to be served with, such as vllm==0.11.2 or sglang.", default=None
    )
    gpu_memory: str | None = option(
        "The memory of one GPU, such as 96GB; by default the named card's.", default=None
    )
    tokenizer: str | Path | None = option(
        "A folder or Hub id with the tokenizer, chat template and processor that the source lacks.",
        default=None,
        metavar="MODEL",
    )
    ignore: str | Sequence[str] = option(
        "Modules to leave in 16 bits: a name, a glob or re:REGEX.",
        default=(),
        metavar="PATTERN",
        repeats=True,
    )
    quantize_vision: bool = option("Quantize the vision tower's blocks too.", default=False)
    max_size: str | None = option(
        "Mix precisions to lose least within this size, such as 18GB.", default=None
    )
    target_kl: float | None = option(
        "Mix precisions to be as small as possible under this mean KL, such as 0.05.",
        default=None,
        is_positive=True,
        excludes=("max_size",),
    )


class ModelOptions(
    TargetOptions, SchemeOptions, CalibrationOptions, VerdictOptions, MachineOptions
):
    model: str | Path = option(
        "A folder, or a Hub id: org/name or org/name@revision.", kw_only=False
    )

    @property
    def rows_to_read(self) -> int:
        """Of the calibration data, with those that `--target-kl` is confirmed on."""
        return self.num_samples + HELD_OUT_SAMPLES * bool(self.target_kl and self.calibration)


class OnlineOptions(Options):
    quantization: str | None = option(
        "As for the server: fp8 has it quantize a 16-bit model while loading.",
        default=None,
        choices=("fp8",),
    )


# The commands.


class PlanOptions(ModelOptions, SpreadOptions, OnlineOptions):
    pass


class QuantizeOptions(
    ModelOptions, SpreadOptions, WriteOptions, GateOptions, ServeOptions, PushOptions
):
    output: str | Path | None = option(
        "By default ./NAME-SCHEME-TARGET.",
        default=None,
        metavar="DIR",
        flags=("--output", "-o"),
        in_recipes=False,
        in_shards=False,
    )


class JudgingOptions(
    ReferenceOptions,
    OnlineOptions,
    GateOptions,
    ScoreOptions,
    ServeOptions,
    PushOptions,
    MachineOptions,
    SpreadOptions,
):
    target: str | None = option(f"The GPU to serve on: {_GPUS}.", default=None, joins=True)
    static: bool = option(
        "Check the config, headers and scales; run nothing.",
        default=False,
        excludes=("max_kl", "min_cosine", "require_native"),
    )
    data: str | Path | None = option(
        "Evaluation text, images or audio in place of the bundled probes.", default=None
    )
    columns: str | Sequence[str] | None = _columns("evaluation", needs="data")
    samples: int | None = _count("Evaluate on this many rows", EVALUATION_SAMPLES, 1)
    seq_len: int | None = _count("Cut each evaluation row to this many tokens", DEFAULT_SEQ_LEN, 2)
    kv_cache_dtype: str = option(
        "As for the server: auto, fp8, fp8_e4m3, fp8_e5m2, bfloat16 or float16.",
        default="auto",
        choices=("auto", "fp8", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"),
    )
    dtype: str = option(
        "As for the server: auto, bfloat16, float16 or float32.",
        default="auto",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    endpoint: str | None = option(
        "Also judge this running server. Its key goes in QCONVERT_API_KEY.",
        default=None,
        metavar="URL",
    )

    @property
    def needs_original(self) -> bool:
        is_named = self.reference is not None or self.adapter is not None
        return not self.no_reference and (is_named or not self.static)

    @property
    def num_samples(self) -> int:
        return self.samples or EVALUATION_SAMPLES

    @property
    def max_seq_len(self) -> int:
        return self.seq_len or DEFAULT_SEQ_LEN


class VerifyOptions(JudgingOptions, CheckpointOptions):
    pass


class CompareOptions(JudgingOptions):
    checkpoints: str | Path | Sequence[str | Path] = option(
        "Folders or Hub ids: checkpoints of one model, made by any tool.",
        kw_only=False,
        repeats=True,
    )
    endpoint: str | None = option("Only for verify: use --serve.", default=None, metavar="URL")
    push_to: str | None = option("Only for verify.", default=None, metavar="REPO")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.paths:
            raise QconvertError("there is no checkpoint to compare", "give two or more")
        if self.endpoint is not None:
            message = "--endpoint is one server, which holds only one of the candidates"
            raise QconvertError(message, "use --serve, which starts one for each; or use `verify`")
        if self.push_to is not None:
            message = "--push-to uploads one checkpoint, and `compare` only recommends one"
            raise QconvertError(message, "drop it, and give it to `verify` on the one you choose")

    @property
    def paths(self) -> list[str | Path]:
        return listed(self.checkpoints)


class RepairOptions(
    CheckpointOptions,
    ReferenceOptions,
    TargetOptions,
    WriteOptions,
    VerdictOptions,
    PushOptions,
    MachineOptions,
):
    output: str | Path = option("A new folder.", metavar="DIR", flags=("--output", "-o"))
    restore_vision: bool = option(
        "Take the tower of --reference even if none is faulty.", default=False
    )


class AdaptOptions(Options):
    adapter: str | Path = option(
        "A LoRA adapter of the original model: a folder or a Hub id.", kw_only=False
    )
    checkpoint: str | Path = option("The checkpoint that is to serve it, as qconvert wrote it.")
    output: str | Path = option("A new folder.", metavar="DIR", flags=("--output", "-o"))
    overwrite: bool = option("Replace an earlier output, once the new one is whole.", default=False)
    trust_remote_code: bool = option("Run Python code that comes with the model.", default=False)


class ExplainOptions(Options):
    log: str | Path = option(
        "A server's log or a pasted bug report: a file, or - for stdin.", kw_only=False
    )
    checkpoint: str | Path | None = option(
        "The folder or Hub id that was served: check the diagnosis against its files.", default=None
    )


class RunOptions(MachineOptions, PageOptions):
    recipes: str | Path | Sequence[str | Path] = option(
        "YAML recipes, or folders of them.", kw_only=False, repeats=True
    )
    output: str | Path = option(
        "Holds a folder for each job.",
        default="qconvert-runs",
        metavar="DIR",
        flags=("--output", "-o"),
    )
    overrides: str | Sequence[str] = option(
        "Change a key of the recipes for this run, such as model=runs/checkpoint-600.",
        default=(),
        metavar="KEY=VALUE",
        flags=("--set",),
        repeats=True,
    )
    dry_run: bool = option(
        "List the jobs and their plans; write nothing.",
        default=False,
        excludes=("junit", "html"),  # they would show checks as passed that never ran
    )
    baseline: str | Path | None = option(
        "An earlier summary.json: fail a job that has become worse.", default=None, metavar="FILE"
    )
    ray: str | None = option(
        "Spread the jobs over this Ray cluster.", default=None, metavar="ADDRESS"
    )
    push_to: str | None = option(
        "Upload each checkpoint that passes: OWNER, or OWNER/{name}-x.",
        default=None,
        metavar="REPO",
    )
    overwrite: bool = option("Do every job anew, even if nothing has changed.", default=False)


def with_keywords(
    kind: Callable[Keywords, T],
) -> Callable[[Callable[[T], Result]], Callable[Keywords, Result]]:
    """Turns `function(options)` into a function that takes the options as keywords.

    An argument that repeats is given as a list, or as several arguments.
    """
    known, make = signature(kind), cast(Any, kind)
    repeats = any(x.repeats and not x.is_keyword for x in make.declared().values())

    def decorate(function: Callable[[T], Result]) -> Callable[Keywords, Result]:
        @wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            for name in (x for x in keywords if x not in known.parameters):
                message = f"{function.__name__}() got an unexpected keyword argument {name!r}"
                raise TypeError(f"{message}: {suggestion(name, list(known.parameters))}")
            given: Any = [arguments] if repeats and len(arguments) > 1 else arguments
            return function(make(*given, **keywords))

        returned = signature(function).return_annotation
        vars(call)["__signature__"] = known.replace(return_annotation=returned)
        return call

    return decorate


def suggestion(name: str, known: Sequence[str]) -> str:
    nearest = get_close_matches(name, known, 1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(sorted(known))}"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def listed(value: Any) -> list[Any]:
    """The values of an option that takes one or several."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(value) if is_several else [] if value is None else [value]


def command_line(command: str, model: str | Path, values: Mapping[str, Any]) -> str:
    """For the user to paste."""
    words = ["qconvert", command, str(model)]
    for name in (x for x in values if x != "model"):
        for one in listed(values[name]):
            words += [flag(name)] if one is True else [flag(name), str(one)]
    return shlex.join(words)


def exclude(name: str, others: Mapping[str, object]) -> None:
    for other in (x for x in others if _is_given(others[x])):
        raise QconvertError(f"{other} cannot be used with {name}", "drop one of them")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value is not True and 0 < value < math.inf


def _is_given(value: object) -> bool:
    return value is not None and value is not False
