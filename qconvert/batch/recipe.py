"""What a recipe may hold: the options of `quantize` or `verify` as YAML keys."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from qconvert.calibration.data.columns import parse_columns
from qconvert.checks.endpoint.address import parse_address
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.options import GateOptions, MachineOptions, Option, QuantizeOptions, VerifyOptions
from qconvert.planning.llmcompressor_recipe.file import is_recipe_path
from qconvert.planning.method import parse_method
from qconvert.planning.size_budget import parse_size
from qconvert.servers.versions import parse_server
from qconvert.targets.fleet import target_name
from qconvert.targets.gpus import parse_memory
from qconvert.yaml_files import plain_key

MATRIX_KEYS = ("model", "checkpoint", "scheme", "target", "tp", "target_kl")
MACHINE_KEYS = tuple(MachineOptions.declared())
# Beside `model` they go to `quantize`, and beside `checkpoint` to `verify`.
EITHER_KEYS = ("target", "tp", "server", "samples", "seq_len", "adapter", *MACHINE_KEYS)

_OF_QUANTIZE = {key: x for key, x in QuantizeOptions.declared().items() if x.in_recipes}
_OF_VERIFY = {key: x for key, x in VerifyOptions.declared().items() if x.in_recipes}
_OF_EITHER = _OF_VERIFY | _OF_QUANTIZE

NOT_FOR_CHECKPOINTS = tuple(
    x
    for x in _OF_QUANTIZE
    if x not in (*EITHER_KEYS, *GateOptions.declared(), "serve", "overwrite")
)
PATH_KEYS = tuple(key for key, x in _OF_EITHER.items() if Path in x.types)


def _read_by(parse: Callable[[str], object]) -> AfterValidator:
    """Through pydantic, the error learns its place in the file."""

    def check(value: str) -> str:
        try:
            parse(value)
        except QconvertError as error:
            raise ValueError(error.message) from error
        return value

    return AfterValidator(check)


def _checked_by(option: Option) -> Callable[[object], object]:
    def check(value: object) -> object:
        try:
            return option.checked(value)
        except QconvertError as error:
            raise ValueError(error.message) from error

    return check


def _one_or_more(kind: Any, written: Any, least: int = 1) -> Any:
    """`written` is the type of one value as the JSON Schema gives it."""
    several = Annotated[list[written], Field(min_length=least)]
    as_list = BeforeValidator(lambda x: x if isinstance(x, list) else [x], written | several)
    return Annotated[list[kind], Field(min_length=least), as_list]


def _as_share(value: object) -> object:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    return float(str(value).strip()[:-1]) / 100 if is_percent else value


def _not_empty(gate: object) -> object:
    if gate is None:
        raise ValueError("it has no value, which would drop the gate")
    return gate


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):  # pydantic would take `true` for 1
        raise ValueError("it must be a number")
    return value


def _as_names(value: object) -> object:
    try:
        return parse_columns(value) if isinstance(value, str) else value
    except QconvertError as error:
        raise ValueError(error.message) from error


_Text = Annotated[str, Field(min_length=1)]
_Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_as_share, float | str)]
_OrNumber = BeforeValidator(lambda value: value, str | float)  # YAML reads 12.0 as a number
# These options are parsed by other parts of qconvert. Asked now, they find a slip before any work.
_PARSED: dict[str, Any] = {
    "scheme": Annotated[str, _read_by(parse_scheme)],
    "target": Annotated[str, _read_by(target_name)],
    "method": Annotated[str, _read_by(lambda text: is_recipe_path(text) or parse_method(text))],
    "server": Annotated[str, _read_by(parse_server), _OrNumber],
    "gpu_memory": Annotated[str, _read_by(parse_memory), _OrNumber],
    "max_size": Annotated[str, _read_by(parse_size)],
    "endpoint": Annotated[str, _read_by(parse_address)],
    "tasks": Annotated[_Text, BeforeValidator(_checked_by(_OF_VERIFY["tasks"]), str | list[str])],
    "columns": Annotated[
        list[_Text], Field(min_length=1), BeforeValidator(_as_names, str | list[str])
    ],
}


def _type_of(option: Option) -> Any:
    kind: Any = next((x for x in (bool, int, float) if x in option.types), _Text)
    if option.least is not None:
        kind = Annotated[kind, Field(ge=option.least)]
    if option.is_share:
        return Annotated[float, BeforeValidator(_checked_by(option), float | str)]
    if option.is_positive:
        kind = Annotated[kind, Field(gt=0, allow_inf_nan=False), BeforeValidator(_no_boolean)]
    if option.choices:
        kind = Annotated[str, AfterValidator(_checked_by(option))]
    if option.repeats:
        return _one_or_more(str, str, 0)
    written = {"target": str | float, "tp": kind, "target_kl": kind}.get(option.name, str)
    kind = _PARSED.get(option.name, kind)
    return _one_or_more(kind, written) if option.name in MATRIX_KEYS else kind


def _key(description: str) -> Any:
    return Field(None, description=description)


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _any_spelling(cls, given: object) -> object:
        return {plain_key(k): v for k, v in given.items()} if isinstance(given, dict) else given


def _keys_for(options: Iterable[Option]) -> Any:
    """A base class with a key for each option."""
    keys: dict[str, Any] = {x.name: (_type_of(x) | None, _key(x.help)) for x in options}
    return create_model("Keys", __base__=_Keys, **keys)


_GATES = GateOptions.declared() | {"max_drop": _OF_VERIFY["max_drop"]}
_GateKeys: Any = _keys_for(_GATES.values())
_MatrixKeys: Any = _keys_for(_OF_EITHER[key] for key in MATRIX_KEYS)
_QuantizeKeys: Any = _keys_for([*_OF_QUANTIZE.values(), _OF_VERIFY["reference"]])
_VerifyKeys: Any = _keys_for(
    x for key, x in _OF_VERIFY.items() if key not in (*MATRIX_KEYS, *MACHINE_KEYS, "server")
)


class Gates(_GateKeys):
    min_top1: _Share | None = _key("Fail if top-1 agreement is below this: 0.9, or 90%.")
    max_perplexity_rise: Annotated[float, Field(ge=1)] | None = _key(
        "Under --baseline, fail if the perplexity is over this many times the baseline's: 1.5."
    )
    _given = field_validator(*_GATES, "min_top1", "max_perplexity_rise")(_not_empty)


class Verification(Gates, _VerifyKeys):
    max_size: Annotated[str, _read_by(parse_size)] | None = _key(
        "Fail if the tensors are larger than this, such as 18GB."
    )
    _size_given = field_validator("max_size")(_not_empty)


class Combination(_MatrixKeys):
    """Matches the jobs that have one of the values of each key."""


_Combinations: Any = _one_or_more(Combination, Combination, 0)


class Entry(Gates, _QuantizeKeys, Combination):
    """A list under `model`, `checkpoint`, `scheme`, `target`, `tp` or `target_kl` is a matrix.

    Beside `checkpoint`, `samples` and `seq_len` are those of the evaluation.
    """

    name: Annotated[str, Field(pattern=r"^\w[\w.+-]{0,99}$")] | None = _key(
        "Starts the jobs' names, in place of the model's."
    )
    exclude: _Combinations | None = _key("Combinations of the matrix to leave out.")
    overwrite: bool | None = _key("Do the job anew in every run.")
    verify: Verification | None = _key("Options of `verify`, and the gates.")


_Defaults: Any = _one_or_more(_Text | Entry, str | Entry)


class Recipe(Entry):
    """A qconvert recipe. A key that is left out takes the command's default."""

    format: Literal[1] = Field(1, description="The version of this format.")
    defaults: _Defaults | None = _key(
        "Keys, or files of keys, that hold unless this file says otherwise."
    )
    jobs: Annotated[list[Entry], Field(min_length=1)] | None = _key(
        "Several matrices. Each has the file's other keys, unless it says otherwise."
    )


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Recipe.model_json_schema()}
