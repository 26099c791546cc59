"""`quantize`: plans, calibrates, writes, and verifies what it wrote."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qconvert.calibration.sources import calibration_rows
from qconvert.checkpoint.location import locate
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.record import Options, Record, Source, read_record, write_record
from qconvert.checkpoint.staging import check_output
from qconvert.errors import QconvertError, explain
from qconvert.findings import Finding
from qconvert.formats.schemes import parse_scheme
from qconvert.planning.plan import Plan, make_plan
from qconvert.planning.servability import Deployment
from qconvert.progress import say
from qconvert.reports.plan import describe_plan
from qconvert.reports.report import Report, conclude
from qconvert.targets.serving import default_scheme
from qconvert.verbs import options
from qconvert.verbs.verify import verify
from qconvert.version import versions

DEFAULT_SAMPLES = 48


def quantize(
    model: str | Path,
    *,
    target: str,
    output: str | Path | None = None,
    scheme: str = "auto",
    tp: int = 1,
    kv_cache: str = "auto",
    method: str = "auto",
    calibration: str | Path | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    ignore: str | Sequence[str] = (),
    max_kl: float | None = None,
    strict: bool = False,
    require_native: bool = False,
    no_verify: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Report:
    """Write a checkpoint of `model` that vLLM serves on `target`, and report on it.

    A plan that cannot be served gives a failing report, and writes nothing. Bad input raises
    QconvertError.
    """
    options.choice("method", method)
    kv_cache = options.choice("kv_cache", kv_cache)
    options.check_counts(tp, samples, seq_len)
    options.at_least("--max-kl", max_kl, 0)
    if no_verify:
        options.exclude("--no-verify", {"--max-kl": max_kl, "--require-native": require_native})
    gpu = options.resolve_target(target, device)
    chosen = parse_scheme(scheme) or default_scheme(gpu)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)

    source = open_checkpoint(model)
    default_output = f"{model_name(model)}-{chosen.name}-{gpu.name}"
    folder = Path(output or default_output).expanduser().resolve()
    inputs = [Path(calibration).expanduser().resolve()] if calibration else []
    check_output(folder, overwrite, source.location.root, inputs)
    fp8_kv = kv_cache == "fp8" or (kv_cache == "auto" and gpu.fp8_kv == "yes")
    plan = make_plan(source, chosen, Deployment(gpu, tp, fp8_kv), patterns)
    say(describe_plan(plan))
    planned = Report(target=gpu.name, tp=tp, schemes=[chosen.name], findings=list(plan.findings))
    if conclude(planned, complete=True, strict=strict).verdict == "fail":
        planned.skipped.append("quantizing: nothing was written")
        return planned

    samples, seq_len = samples or DEFAULT_SAMPLES, seq_len or options.DEFAULT_SEQ_LEN
    rows = calibration_rows(calibration, samples) if calibration or plan.needs_calibration else []
    if calibration and not plan.needs_calibration:
        say("  --calibration is not used: this plan has no scale that depends on data")
    options.check_machine(device, gpu, require_native)
    settings = _recorded_options(plan, patterns, calibration, samples, seq_len)
    origin = Source(model=source.name, revision=source.location.revision)
    record = Record(source=origin, options=settings, versions=versions())

    from qconvert.verbs.build import build  # torch loads slowly

    build(plan, folder, record, rows, device, overwrite, trust_remote_code)
    return verify_written(
        folder,
        source.nbytes,
        static=no_verify,
        max_kl=max_kl,
        strict=strict,
        require_native=require_native,
        device=device,
        trust_remote_code=trust_remote_code,
    )


def verify_written(folder: Path, source_bytes: int, **settings: Any) -> Report:
    """Verify a checkpoint that we just wrote, and record the verdict in it.

    The checkpoint is whole by now, and stays whatever happens to the verifier.
    """
    record = read_record(locate(folder))
    assert record is not None
    if not settings.get("no_reference"):
        settings.setdefault("reference", str(record.source))
    try:
        report = verify(folder, **settings)
    except QconvertError as error:
        message = f"{folder} was written, but not verified: {error.message}"
        raise QconvertError(message, error.hint) from error
    except Exception as error:
        problem = explain(error)
        message = f"the checkpoint was written, but verifying it stopped: {problem.message}"
        fix = f"run `qconvert verify` on it; {problem.hint}"
        crash = Finding("verifier-crashed", "warning", str(folder), message, fix, "qconvert")
        report = Report(target=record.options.target, tp=record.options.tp, findings=[crash])
        report.checkpoint, report.skipped = str(folder), ["verification: it crashed"]
    if report.sizes:
        report.sizes["source"] = source_bytes
    if not settings.get("static") or report.verdict != "pass":
        write_record(folder, replace(record, verdict=report.verdict, report=report.to_dict()))
    return report


def model_name(model: str | Path) -> str:
    """The last part of a folder's path or of a Hub id, fit to start a folder's name."""
    path = Path(model).expanduser()
    name = path.resolve().name if path.exists() else str(model).partition("@")[0].split("/")[-1]
    return re.sub(r"[^\w.+-]+", "_", name).lstrip(".-") or "model"


def _recorded_options(
    plan: Plan, ignore: list[str], calibration: str | Path | None, samples: int, seq_len: int
) -> Options:
    settings = Options(
        target=plan.deployment.target.name,
        tp=plan.deployment.tp,
        scheme=plan.scheme.name,
        kv_cache="fp8" if plan.kv_scales else "none",
        method="nearest",
        ignore=ignore,
    )
    if not plan.needs_calibration:
        return settings
    data = str(calibration) if calibration else None
    return replace(settings, calibration=data, samples=samples, seq_len=seq_len)
