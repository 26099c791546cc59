"""A recipe file: the options of `quantize` or `verify` as YAML keys."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from qconvert.errors import QconvertError
from qconvert.yaml_files import read_yaml

_AsList = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Names = Annotated[list[str], _AsList, Field(min_length=1)]
_Count = Annotated[int, Field(ge=1)]
_Length = Annotated[int, Field(ge=2)]


class _Gates(BaseModel):
    # YAML reads `target: 12.0` as a number.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    max_kl: Annotated[float, Field(ge=0)] | None = None
    strict: bool | None = None
    require_native: bool | None = None

    @field_validator("max_kl", "strict", "require_native")
    @classmethod
    def _not_left_empty(cls, value: object) -> object:
        if value is None:
            raise ValueError("it has no value, which would drop the gate")
        return value


class Verification(_Gates):
    reference: str | None = None
    static: bool | None = None
    no_reference: bool | None = None
    data: str | None = None
    samples: _Count | None = None
    seq_len: _Length | None = None
    kv_cache_dtype: str | None = None
    dtype: str | None = None
    endpoint: str | None = None


class Recipe(_Gates):
    """An option that is None was not given, and takes the verb's default."""

    format: Literal[1] = 1
    model: _Names | None = None
    checkpoint: _Names | None = None
    reference: str | None = None
    scheme: _Names | None = None
    target: _Names | None = None
    tp: Annotated[list[_Count], _AsList, Field(min_length=1)] | None = None
    server: str | None = None
    gpu_memory: str | None = None
    max_size: str | None = None
    quantize_vision: bool | None = None
    kv_cache: str | None = None
    method: str | None = None
    calibration: str | None = None
    samples: _Count | None = None
    seq_len: _Length | None = None
    ignore: Annotated[list[str], _AsList] | None = None
    no_verify: bool | None = None
    overwrite: bool | None = None
    device: str | None = None
    trust_remote_code: bool | None = None
    verify: Verification | None = None


def find_recipes(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.exists():
        raise QconvertError(f"{path} does not exist", "give a YAML recipe, or a folder of them")
    if found := sorted(x for x in path.iterdir() if x.suffix.lower() in (".yaml", ".yml")):
        return found
    raise QconvertError(f"{path} holds no .yaml file", "give a YAML recipe, or a folder of them")


def read_recipe(path: Path) -> Recipe:
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise QconvertError(f"{path} is not a recipe", "give at least `model:` and `target:`")
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    key = ".".join(map(str, problem["loc"]))
    if key == "format":
        raise QconvertError(f"{path} has a format that is not 1", "upgrade qconvert, or correct it")
    if problem["type"] != "extra_forbidden":
        raise QconvertError(f"{path}: {key}: {problem['msg']}", "correct that value")
    known = list((Verification if len(problem["loc"]) > 1 else Recipe).model_fields)
    nearest = get_close_matches(str(problem["loc"][-1]).lower(), known, 1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"the keys are {', '.join(known)}"
    raise QconvertError(f"{path}: unknown key {key}", hint)
