"""One type through plan, quantize and verify, and what came of it."""

import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import qconvert

from . import files, in_transformers
from .build import Built, cached, first_sentence
from .entries import Entry
from .results import LEAST_SHARE, Failure, Result
from .sounds import write_sounds

# Longer than the tiny models' windows and their indexers' budgets.
_SHORT: dict[str, Any] = {"samples": 2, "seq_len": 48}
_FRAMES_KEPT = 6


@dataclass(frozen=True)
class Settings:
    scheme: str = "fp8-dynamic"
    method: str = "auto"
    target: str = "h100"
    tp: int = 1
    damage: bool = True


class _Stop(Exception):
    """Its arguments are a cause and a message."""


def audio_options(sounds: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """How `quantize` and `verify` are given a folder of WAV files."""
    return {"calibration": sounds}, {"data": sounds}


def try_type(entry: Entry, models: Path, work: Path, settings: Settings) -> Result:
    """Writes under `work`, which must be its own. Whatever goes wrong ends up in the result."""
    result, start = Result(entry.name, entry.kind), time.process_time()
    if built := build_type(entry, models, result):
        output = _quantize_and_verify(entry, built, work, settings, result)
        if result.passed and settings.damage:
            with _stage("damage", result, "damage_missed"):
                _catch_damage(output, built.folder, work / "damaged", result)
        if result.passed:
            with _stage("reload", result, "reload_fault"):
                in_transformers.run_on_text(in_transformers.load(entry, output), output)
    result.cpu_seconds = round(time.process_time() - start, 1)
    return result


def build_type(entry: Entry, models: Path, result: Result) -> Built | None:
    with _stage("build", result):
        try:
            built = cached(entry, models)
        except ImportError as error:
            result.not_built = first_sentence(error)
            return None
        result.lacks = built.lacks
        return built
    return None


def _quantize_and_verify(
    entry: Entry, built: Built, work: Path, settings: Settings, result: Result
) -> Path:
    """Returns the output that was made without audio."""
    source = built.folder
    options: dict[str, Any] = {k: x for k, x in vars(settings).items() if k != "damage"}
    runs: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {"": ({}, {})}
    if built.takes_audio:
        runs[" with audio"] = audio_options(write_sounds(work / "sounds", 3))
        if settings.scheme == "nvfp4":  # which is refused without audio
            runs = {"": runs[" with audio"]}
    with _stage("plan", result):
        _expect(qconvert.plan(source, **options | runs[""][0]), result, "pass")
    for label, (calibration, evaluation) in runs.items():
        output = work / f"quantized{label}".replace(" ", "-")
        if not result.failure:
            with _stage(f"quantize{label}", result):
                given = options | _SHORT | calibration
                report = qconvert.quantize(source, output=output, no_verify=True, **given)
                _expect(report, result, "pass", "incomplete")
                _check_files(entry, source, output, result)
        if not result.failure:
            with _stage(f"verify{label}", result):
                given = _SHORT | evaluation
                report = qconvert.verify(output, reference=source, **given)
                result.metrics[f"verify{label}"] = report.metrics
                result.skipped += [x for x in report.skipped if x not in result.skipped]
                _expect(report, result, "pass")
    result.passed = not result.failure
    return work / "quantized"


def _expect(report: qconvert.Report, result: Result, *verdicts: str) -> None:
    """A check that crashed is only a warning to qconvert, but its pass proves nothing here."""
    for finding in report.findings:
        text = f"{finding.where}: {finding.message}"
        if finding.severity == "error" or finding.code == "verifier-crashed":
            raise _Stop(finding.code, text)
        if finding.severity == "warning":
            result.warnings.setdefault(finding.code, text)
    if report.verdict not in verdicts:
        raise _Stop(report.verdict, "; ".join(report.skipped))


def _check_files(entry: Entry, source: Path, output: Path, result: Result) -> None:
    found = files.coverage(entry, source, output)
    result.share, result.left = round(found.share, 3), found.left
    if found.routers:
        raise _Stop("a router is quantized", found.routers[0])
    if found.share < LEAST_SHARE:
        raise _Stop(
            "too little is quantized", f"{found.share:.0%}, without {', '.join(found.left)}"
        )


def _catch_damage(output: Path, source: Path, copy: Path, result: Result) -> None:
    result.damaged = scale = files.double_a_scale(output, copy, seed=result.name)
    report = qconvert.verify(copy, reference=source, **_SHORT)
    if report.verdict != "fail":
        raise _Stop("a doubled scale is not caught", f"{report.verdict} with {scale} doubled")
    blamed = [finding.where for finding in report.findings if finding.severity == "error"]
    if not any(files.names_its_block(where, scale) for where in blamed):
        raise _Stop("another place is blamed", f"{', '.join(blamed)} for {scale}")


@contextmanager
def _stage(name: str, result: Result, field: str = "failure") -> Iterator[None]:
    try:
        yield
    except _Stop as stop:
        setattr(result, field, Failure(name, stop.args[0], stop.args[1]))
    except Exception as error:
        frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
        frames = [*traceback.extract_tb(error.__traceback__), *frames]
        frames = [x for x in frames if "/torch/nn/modules/" not in x.filename]
        places = [f"{_short(x.filename)}:{x.lineno} in {x.name}: {x.line}" for x in frames]
        if isinstance(error, qconvert.QconvertError):
            cause, message = f"refused in {frames[-1].name}", error.message
        else:
            cause, message = f"{type(error).__name__} in {frames[-1].name}", str(error)
        message = " ".join(message.split())[:500]
        setattr(result, field, Failure(name, cause, message, places[-_FRAMES_KEPT:]))


def _short(path: str) -> str:
    return re.sub(r".*/site-packages/|.*/(?=qconvert/|scripts/)", "", path)
