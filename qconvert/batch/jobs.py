"""A recipe's matrix, as one job for each combination."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from typing import Any

from qconvert.batch.recipe import Recipe, find_recipes, read_recipe
from qconvert.calibration.sources import read_rows
from qconvert.checkpoint.location import is_hub_id
from qconvert.checks.endpoint.address import parse_address
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.planning.budget import parse_size
from qconvert.planning.method import parse_method
from qconvert.planning.peer_recipe import is_recipe_path
from qconvert.targets.gpus import parse_memory, parse_target
from qconvert.targets.servers import parse_server
from qconvert.targets.serving import default_scheme
from qconvert.verbs import options
from qconvert.verbs.quantize import model_name

MAX_JOBS = 1000

_QUANTIZE_KEYS = (
    "kv_cache",
    "method",
    "calibration",
    "samples",
    "seq_len",
    "ignore",
    "overwrite",
    "server",
    "gpu_memory",
    "max_size",
    "quantize_vision",
)
_VERIFY_KEYS = ("reference", "max_kl", "strict", "require_native")
_MACHINE_KEYS = ("device", "trust_remote_code")
_PATH_KEYS = ("calibration", "reference", "data")


@dataclass(frozen=True)
class Job:
    """The arguments of each verb. `quantize` is None for a job that only verifies `source`."""

    name: str
    source: str
    quantize: dict[str, Any] | None
    verify: dict[str, Any]


def load_jobs(paths: Sequence[Path]) -> list[Job]:
    """Reads and checks every recipe, so that a slip in the last does not surface hours later."""
    jobs: dict[str, Job] = {}
    for file in dict.fromkeys(file for path in paths for file in find_recipes(path)):
        recipe = read_recipe(file)
        try:
            expanded = list(_expand(recipe, file.parent))
        except QconvertError as error:
            raise QconvertError(f"{file}: {error.message}", error.hint) from error
        for job in expanded:
            # Compared without case, as some file systems compare folders.
            names = (job.name if n == 1 else f"{job.name}-{n}" for n in count(1))
            name = next(name for name in names if name.lower() not in jobs)
            jobs[name.lower()] = replace(job, name=name)
    return list(jobs.values())


def _expand(recipe: Recipe, folder: Path) -> Iterator[Job]:
    given = recipe.model_dump(exclude_none=True)
    _check_kind(given)
    verify = _pick(given, (*_VERIFY_KEYS, *_MACHINE_KEYS), folder)
    if recipe.checkpoint:
        verify |= _pick(given, ("samples", "seq_len", "server"), folder)
    verify |= _pick(given.get("verify", {}), list(given.get("verify", {})), folder)
    gates = {key: verify.get(key) for key in ("max_kl", "require_native")}
    if recipe.no_verify or verify.get("static"):
        options.exclude("no_verify" if recipe.no_verify else "static", gates)
        verify["static"] = True
    if verify.get("no_reference"):
        options.exclude("no_reference", {key: verify.get(key) for key in ("max_kl", "reference")})
    if "data" in verify and not is_hub_id(verify["data"]):
        read_rows(verify["data"], 1)  # it is first needed when the quantizing is over
    quantize = _pick(given, (*_QUANTIZE_KEYS, *_MACHINE_KEYS), folder)
    options.check_choices(quantize | verify)
    parse_server(recipe.server)
    if "endpoint" in verify:
        parse_address(verify["endpoint"])
    if recipe.gpu_memory:
        parse_memory(recipe.gpu_memory)
    if recipe.max_size:
        parse_size(recipe.max_size)
    if recipe.method and is_recipe_path(recipe.method):
        quantize["method"] = str((folder / Path(recipe.method).expanduser()).resolve())
    parse_method(quantize.get("method", "auto"))

    axes: list[Sequence[Any]] = [recipe.model or recipe.checkpoint or []]
    axes += [given.get(key, [None]) for key in ("scheme", "target", "tp")]
    if (size := math.prod(map(len, axes))) > MAX_JOBS:
        raise QconvertError(f"its matrix has {size} jobs; the limit is {MAX_JOBS}", "split it")
    for source, scheme, target, tp in product(*axes):
        source = _beside(source, folder)
        name = "-".join([model_name(source), *_labels(recipe, scheme, target, tp)])
        values = {"scheme": scheme, "target": target, "tp": tp}
        values = {key: value for key, value in values.items() if value is not None}
        if recipe.checkpoint:
            yield Job(name, source, None, verify | values)
        else:
            yield Job(name, source, quantize | values, verify)


def _check_kind(given: dict[str, Any]) -> None:
    if ("model" in given) == ("checkpoint" in given):
        raise QconvertError(
            "it needs either `model` or `checkpoint`",
            "`model` quantizes; `checkpoint` only verifies",
        )
    if "model" in given and "target" not in given:
        raise QconvertError("it has no `target`", "add one, such as `target: sm120`")
    for key in (
        "scheme",
        "kv_cache",
        "method",
        "calibration",
        "ignore",
        "no_verify",
        "gpu_memory",
        "max_size",
        "quantize_vision",
    ):
        if "checkpoint" in given and key in given:
            raise QconvertError(f"`{key}` has no meaning beside `checkpoint`", "remove it")


def _labels(
    recipe: Recipe, scheme: str | None, target: str | None, tp: int | None
) -> Iterator[str]:
    gpu = parse_target(target) if target and target.strip().lower() != "auto" else None
    chosen = parse_scheme(scheme or "auto") or (default_scheme(gpu) if gpu else None)
    yield "verify" if recipe.checkpoint else chosen.name if chosen else "auto"
    if target:
        yield gpu.name if gpu else "auto"
    if tp and recipe.tp != [1]:
        yield f"tp{tp}"


def _pick(given: dict[str, Any], keys: Sequence[str], folder: Path) -> dict[str, Any]:
    picked = {key: given[key] for key in keys if key in given}
    return picked | {key: _beside(picked[key], folder) for key in _PATH_KEYS if key in picked}


def _beside(location: str, folder: Path) -> str:
    """A path is relative to the recipe. What is not there and looks like a Hub id is one."""
    path = folder / Path(location).expanduser()
    return location if is_hub_id(location) and not path.exists() else str(path.resolve())
