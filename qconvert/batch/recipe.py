"""What a recipe may hold: the options of `quantize` or `verify` as YAML keys."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from qconvert.calibration.data.columns import parse_columns
from qconvert.checks.endpoint.address import parse_address
from qconvert.commands import options
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.planning.llmcompressor_recipe import is_recipe_path
from qconvert.planning.method import parse_method
from qconvert.planning.size_budget import parse_size
from qconvert.servers.versions import parse_server
from qconvert.targets.gpus import parse_memory, parse_target
from qconvert.yaml_files import plain_key

MATRIX_KEYS = ("model", "checkpoint", "scheme", "target", "tp")
ONLY_QUANTIZE_KEYS = (
    *("kv_cache", "method", "calibration", "columns", "ignore"),
    *("tokenizer", "gpu_memory", "max_size", "quantize_vision"),
)
NOT_FOR_CHECKPOINTS = ("scheme", "no_verify", *ONLY_QUANTIZE_KEYS)


def target_name(text: str) -> str:
    return "auto" if text.strip().lower() == "auto" else parse_target(text).name


def _read_by(parse: Callable[[str], object]) -> AfterValidator:
    """Through pydantic, the error learns its place in the file."""

    def check(value: str) -> str:
        try:
            parse(value)
        except QconvertError as error:
            raise ValueError(error.message) from error
        return value

    return AfterValidator(check)


def _one_or_more(kind: Any, least: int = 1) -> BeforeValidator:
    listed = Annotated[list[kind], Field(min_length=least)]
    return BeforeValidator(lambda x: x if isinstance(x, list) else [x], kind | listed)


def _as_share(value: object) -> object:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    return float(str(value).strip()[:-1]) / 100 if is_percent else value


def _as_names(value: object) -> object:
    try:
        return parse_columns(value) if isinstance(value, str) else value
    except QconvertError as error:
        raise ValueError(error.message) from error


def _key(description: str) -> Any:
    return Field(None, description=description)


_Text = Annotated[str, Field(min_length=1)]
_Count = Annotated[int, Field(ge=1)]
_Length = Annotated[int, Field(ge=2)]
_Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_as_share, float | str)]
_Size = Annotated[str, _read_by(parse_size)]
_OrNumber = BeforeValidator(lambda value: value, str | float)  # YAML reads 12.0 as a number
_Names = Annotated[list[_Text], Field(min_length=1), _one_or_more(str)]
_Scheme = Annotated[str, _read_by(parse_scheme)]
_Schemes = Annotated[list[_Scheme], Field(min_length=1), _one_or_more(str)]
_Target = Annotated[str, _read_by(target_name)]
_Targets = Annotated[list[_Target], Field(min_length=1), _one_or_more(str | float)]
_Counts = Annotated[list[_Count], Field(min_length=1), _one_or_more(_Count)]
_Columns = Annotated[list[_Text], Field(min_length=1), BeforeValidator(_as_names, str | list[str])]
_Method = Annotated[str, _read_by(lambda text: is_recipe_path(text) or parse_method(text))]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _any_spelling(cls, given: object) -> object:
        return {plain_key(k): v for k, v in given.items()} if isinstance(given, dict) else given


class Gates(_Keys):
    max_kl: Annotated[float, Field(ge=0)] | None = _key("Fail if the mean KL is above this.")
    min_top1: _Share | None = _key("Fail if top-1 agreement is below this: 0.9, or 90%.")
    max_perplexity_rise: Annotated[float, Field(ge=1)] | None = _key(
        "Under --baseline, fail if the perplexity is over this many times the baseline's: 1.5."
    )
    strict: bool | None = _key("Fail on warnings too.")
    require_native: bool | None = _key("Fail unless verified on the target's own GPU.")

    @field_validator("max_kl", "min_top1", "max_perplexity_rise", "strict", "require_native")
    @classmethod
    def _not_left_empty(cls, value: object) -> object:
        if value is None:
            raise ValueError("it has no value, which would drop the gate")
        return value


class Verification(Gates):
    max_size: _Size | None = _key("Fail if the tensors are larger than this, such as 18GB.")
    reference: _Text | None = _key("The original model.")
    static: bool | None = _key("Check the config, headers and scales; run nothing.")
    no_reference: bool | None = _key("Run the checkpoint alone, with no comparison.")
    data: _Text | None = _key("Evaluation text or images in place of the bundled probes.")
    columns: _Columns | None = _key("The columns of `data` that hold the text: a list, or A,B.")
    samples: _Count | None = _key("Evaluate on this many rows.")
    seq_len: _Length | None = _key("Cut each row to this many tokens.")
    kv_cache_dtype: Annotated[str, _read_by(partial(options.choice, "kv_cache_dtype"))] | None = (
        _key("As for vLLM: auto, fp8, fp8_e4m3, fp8_e5m2, bfloat16 or float16.")
    )
    dtype: Annotated[str, _read_by(partial(options.choice, "dtype"))] | None = _key(
        "As for vLLM: auto, bfloat16, float16 or float32."
    )
    endpoint: Annotated[str, _read_by(parse_address)] | None = _key("Also judge this server.")

    @field_validator("max_size")
    @classmethod
    def _size_not_left_empty(cls, value: object) -> object:
        return cls._not_left_empty(value)


class Combination(_Keys):
    """Matches the jobs that have one of the values of each key."""

    model: _Names | None = _key("What to quantize: a folder or a Hub id.")
    checkpoint: _Names | None = _key("What to verify, in place of `model`.")
    scheme: _Schemes | None = _key("auto, int8, fp8-dynamic, nvfp4, nvfp4a16 or fp8-block.")
    target: _Targets | None = _key("The GPU to serve on: sm120, 12.0, h100, mi300x or auto.")
    tp: _Counts | None = _key("The tensor-parallel size to be served.")


class Entry(Gates, Combination):
    """A list under `model`, `checkpoint`, `scheme`, `target` or `tp` is a matrix."""

    name: Annotated[str, Field(pattern=r"^\w[\w.+-]{0,99}$")] | None = _key(
        "Starts the jobs' names, in place of the model's."
    )
    exclude: Annotated[list[Combination], _one_or_more(Combination, 0)] | None = _key(
        "Combinations of the matrix to leave out."
    )
    reference: _Text | None = _key("The original model of a `checkpoint`.")
    tokenizer: _Text | None = _key("Where the tokenizer and processor are, if `model` has none.")
    server: Annotated[str, _read_by(parse_server), _OrNumber] | None = _key(
        "The release to be served with, such as vllm==0.11.2."
    )
    gpu_memory: Annotated[str, _read_by(parse_memory), _OrNumber] | None = _key(
        "The memory of one GPU, such as 96GB."
    )
    max_size: _Size | None = _key("Mix precisions to lose least within this size, such as 18GB.")
    quantize_vision: bool | None = _key("Quantize the vision tower's blocks too.")
    kv_cache: Annotated[str, _read_by(partial(options.choice, "kv_cache"))] | None = _key(
        "auto, fp8 or none."
    )
    method: _Method | None = _key(
        "auto, nearest, refine, or llmcompressor's method or recipe file."
    )
    calibration: _Text | None = _key("A file, a folder or a Hub data set.")
    columns: _Columns | None = _key("The columns of `calibration` that hold the text, in order.")
    samples: _Count | None = _key("Calibrate on this many rows; for a `checkpoint`, evaluate.")
    seq_len: _Length | None = _key("Cut each row to this many tokens.")
    ignore: Annotated[list[str], _one_or_more(str, 0)] | None = _key(
        "Modules to leave in 16 bits: names, globs or re:REGEX."
    )
    no_verify: bool | None = _key("Do not run the result; only check its files.")
    overwrite: bool | None = _key("Do the job anew in every run.")
    device: _Text | None = _key("Where to compute: auto, cpu, cuda, or cuda:0,cuda:1.")
    trust_remote_code: bool | None = _key("Run Python code that comes with the model.")
    verify: Verification | None = _key("Options of `verify`, and the gates.")


class Recipe(Entry):
    """A qconvert recipe. A key that is left out takes the command's default."""

    format: Literal[1] = Field(1, description="The version of this format.")
    defaults: Annotated[list[_Text | Entry], _one_or_more(str | Entry)] | None = _key(
        "Keys, or files of keys, that hold unless this file says otherwise."
    )
    jobs: Annotated[list[Entry], Field(min_length=1)] | None = _key(
        "Several matrices. Each has the file's other keys, unless it says otherwise."
    )


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Recipe.model_json_schema()}
