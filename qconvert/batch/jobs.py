"""A recipe's matrices, as one job for each combination."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from typing import Any

from qconvert.batch.overrides import overridden, read_overrides
from qconvert.batch.recipe import (
    EITHER_KEYS,
    MACHINE_KEYS,
    MATRIX_KEYS,
    NOT_FOR_CHECKPOINTS,
)
from qconvert.batch.recipe_files import Matrix, read_matrices
from qconvert.calibration.data.questions import read_questions
from qconvert.calibration.data.sources import read_for_any_model
from qconvert.checkpoint.location import is_hub_id
from qconvert.checks.accuracy.harness import require_harness
from qconvert.checks.accuracy.own_rows import accepted_answers
from qconvert.checks.gates import COMPARING, Limits, limits_in
from qconvert.commands.quantize import model_name
from qconvert.errors import QconvertError
from qconvert.formats.schemes import parse_scheme
from qconvert.options import QuantizeOptions, VerifyOptions, exclude
from qconvert.planning.method import parse_method
from qconvert.planning.size_budget import parse_size
from qconvert.servers.fleet import common_scheme
from qconvert.servers.versions import parse_server
from qconvert.targets.fleet import AUTO, in_file_name, is_same_fleet, target_name
from qconvert.targets.gpus import TARGETS

MAX_JOBS = 1000

_UNDER_VERIFY = {
    "max_size": "put it under `verify` to limit the size",
    "target_kl": "use `max_kl` to limit the KL",
    "columns": "put it under `verify`, beside `data`",
}


@dataclass(frozen=True)
class Job:
    """The keywords for each command. `quantize` is None for a job that only verifies `source`.

    `limits` are applied afterwards, so that a change to them costs no work. `suffix` is the
    part of the name that follows the model's.
    """

    name: str
    suffix: str
    source: str
    quantize: dict[str, Any] | None
    verify: dict[str, Any]
    limits: Limits
    overwrite: bool
    file: Path
    line: int
    shares_name_with: str | None = None

    def options(self, model: str | None = None) -> QuantizeOptions:
        """Of a job that quantizes. `model` is its source at one revision."""
        assert self.quantize is not None
        judging = {"strict": self.limits.strict, "no_verify": self.verify.get("static", False)}
        return QuantizeOptions(model or self.source, **self.quantize | judging)

    @property
    def asks_a_server(self) -> bool:
        return "endpoint" in self.verify or self.verify.get("serve", False)

    @property
    def server(self) -> str | None:
        return (self.quantize or self.verify).get("server")

    @property
    def data(self) -> list[Path]:
        """Its report tells of these, by their columns and their kinds of row."""
        named = self.verify.get("data"), (self.quantize or {}).get("calibration")
        return [Path(x) for x in named if x]


def load_jobs(paths: Sequence[Path], overrides: Sequence[str] = ()) -> list[Job]:
    """Reads and checks every recipe, so that a slip in the last does not surface hours later."""
    jobs: dict[str, Job] = {}
    for matrices in overridden(read_matrices(paths), read_overrides(overrides)):
        size = sum(math.prod(map(len, _axes(matrix).values())) for matrix in matrices)
        if size > MAX_JOBS:
            message = f"{matrices[0].file}: its matrix has {size} jobs; the limit is {MAX_JOBS}"
            raise QconvertError(message, "split it")
        for at, matrix in enumerate(matrices):
            if overrides and any(x.keys == matrix.keys for x in matrices[:at]):
                continue  # they differed only in what was set
            try:
                expanded = list(_expand(matrix))
            except QconvertError as error:
                message = f"{matrix.file}, line {matrix.line}: {error.message}"
                raise QconvertError(message, error.hint) from error
            for job in expanded:
                # Compared without case, as some file systems compare folders.
                names = (job.name if n == 1 else f"{job.name}-{n}" for n in count(1))
                name = next(name for name in names if name.lower() not in jobs)
                first = None if name == job.name else job.name
                jobs[name.lower()] = replace(job, name=name, shares_name_with=first)
    return list(jobs.values())


def _axes(matrix: Matrix) -> dict[str, list[Any]]:
    return {key: matrix.keys[key] for key in MATRIX_KEYS if key in matrix.keys}


def _expand(matrix: Matrix) -> Iterator[Job]:
    given, axes = matrix.keys, _axes(matrix)
    _check_kind(given)
    verify, limits = _verification(given)
    taken = (x for x in (*NOT_FOR_CHECKPOINTS, *EITHER_KEYS) if x not in (*axes, "no_verify"))
    quantize = _pick(given, taken)
    parse_method(quantize.get("method", "auto"))
    QuantizeOptions.check_together(quantize | axes, "`{}`".format)
    for keys, key in ((verify, "data"), (quantize, "calibration")):
        if key in keys and not is_hub_id(keys[key]):
            if "score" in keys:
                accepted_answers(
                    read_questions(keys[key], keys.get("limit"), keys.get("columns")), keys["score"]
                )
            else:
                read_for_any_model(keys[key], 1, keys.get("columns"))
    if "tasks" in verify:
        require_harness()
    if not all(given["exclude"]):
        raise QconvertError(
            "an entry of `exclude` is empty", "give it a scheme, target, model or tp"
        )
    combinations = (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    kept = [x for x in combinations if not _is_excluded(given, x)]
    if not kept:
        raise QconvertError("`exclude` leaves no job", "narrow it, or remove the recipe")
    for values in kept:
        source = values.pop("model", None) or values.pop("checkpoint")
        suffix = "".join(f"-{x}" for x in _labels(given, values))
        name = (given.get("name") or model_name(source)) + suffix
        making, checks = (
            (None, verify | values) if "checkpoint" in given else (quantize | values, verify)
        )
        overwrite = given.get("overwrite", False)
        yield Job(name, suffix, source, making, checks, limits, overwrite, matrix.file, matrix.line)


def _pick(given: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: given[key] for key in keys if key in given}


def _check_kind(given: Mapping[str, Any]) -> None:
    if ("model" in given) == ("checkpoint" in given):
        raise QconvertError(
            "it needs either `model` or `checkpoint`",
            "`model` quantizes; `checkpoint` only verifies",
        )
    if "model" in given and "target" not in given:
        raise QconvertError("it has no `target`", "add one, such as `target: sm120`")
    for key in _pick(given, NOT_FOR_CHECKPOINTS):
        if "checkpoint" in given:
            hint = _UNDER_VERIFY.get(key, "remove it")
            raise QconvertError(f"`{key}` has no meaning beside `checkpoint`", hint)


def _verification(given: Mapping[str, Any]) -> tuple[dict[str, Any], Limits]:
    keys = EITHER_KEYS if "checkpoint" in given else MACHINE_KEYS
    verify = _pick(given, (x for x in keys if x not in MATRIX_KEYS)) | given["verify"]
    compared = _pick(verify, COMPARING)
    if given.get("no_verify") or verify.get("static"):
        flag = "no_verify" if given.get("no_verify") else "static"
        exclude(flag, compared | _pick(verify, ("require_native",)))
        verify["static"] = True
    if verify.get("no_reference"):
        exclude("no_reference", compared)
    if size := verify.pop("max_size", None):
        verify["max_bytes"] = parse_size(size)
    VerifyOptions.check_together(verify, "`{}`".format)
    limits = limits_in(verify)
    return {key: x for key, x in verify.items() if key not in vars(limits)}, limits


def _is_excluded(given: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    own = {"tp": 1, "scheme": "auto", **values}

    def matches(key: str, named: Any) -> bool:
        if key == "scheme":
            return _scheme_name(named) in (_scheme_name(own[key]), _scheme_of(given, values))
        return key in own and (
            is_same_fleet(named, own[key]) if key == "target" else named == own[key]
        )

    excluded = given["exclude"]
    return any(all(any(matches(k, x) for x in v) for k, v in each.items()) for each in excluded)


def _scheme_name(text: str) -> str:
    return scheme.name if (scheme := parse_scheme(text)) else "auto"


def _scheme_of(given: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    named = _scheme_name(values.get("scheme", "auto"))
    gpus = target_name(values.get("target", AUTO)).split(",")
    if named != "auto" or AUTO in gpus:
        return named
    targets, server = [TARGETS[x] for x in gpus], parse_server(given.get("server"))
    dense, with_experts = (common_scheme(targets, server, x) for x in (False, True))
    return dense.name if dense == with_experts else named  # the model is not read for its label


def _labels(given: Mapping[str, Any], values: Mapping[str, Any]) -> Iterator[str]:
    made = "mixed" if given.keys() & {"max_size", "target_kl"} else _scheme_of(given, values)
    yield "verify" if "checkpoint" in given else made
    if "target" in values:
        yield in_file_name(target_name(values["target"]))
    if given.get("tp", [1]) != [1]:
        yield f"tp{values['tp']}"
    if len(given.get("target_kl", ())) > 1:
        yield f"kl{values['target_kl']:g}"
