"""`quantize`: plans, calibrates, writes, and verifies what it wrote."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from qconvert import cache, rules
from qconvert.calibration.data.columns import check_columns
from qconvert.calibration.data.sources import calibration_rows
from qconvert.checkpoint.borrowed import Completed
from qconvert.checkpoint.output.destination import check_output
from qconvert.checkpoint.output.staging import Stage, staged
from qconvert.checkpoint.record import Record, RecordedOptions, Source
from qconvert.commands import options
from qconvert.commands.build import BuildRequest, build, identity
from qconvert.commands.plan import decide, report_on
from qconvert.commands.publish import check_push, push_if_passed
from qconvert.commands.refine_advice import refine_advice
from qconvert.commands.side_files import check_lacking
from qconvert.commands.verify_output import verify_written
from qconvert.errors import QconvertError
from qconvert.findings import finding_from
from qconvert.models.families import has_vision
from qconvert.planning.method import NEAREST
from qconvert.planning.plan import Plan
from qconvert.progress import say
from qconvert.reports.plan import describe_plan
from qconvert.reports.report import Report
from qconvert.version import versions


def quantize(
    model: str | Path,
    *,
    target: str,
    output: str | Path | None = None,
    tokenizer: str | Path | None = None,
    scheme: str = "auto",
    tp: int = 1,
    server: str | None = None,
    gpu_memory: str | None = None,
    kv_cache: str = "auto",
    method: str | Path = "auto",
    calibration: str | Path | None = None,
    columns: str | Sequence[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    ignore: str | Sequence[str] = (),
    quantize_vision: bool = False,
    max_size: str | None = None,
    max_kl: float | None = None,
    strict: bool = False,
    require_native: bool = False,
    no_verify: bool = False,
    push_to: str | None = None,
    overwrite: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Report:
    """Write a checkpoint of `model` that vLLM serves on `target`, and report on it.

    A plan that cannot be served gives a failing report, and writes nothing. Bad input raises
    QconvertError.
    """
    options.check_counts(tp, samples, seq_len)
    columns = check_columns(columns, calibration, "--calibration")
    options.at_least("--max-kl", max_kl, 0)
    if no_verify:
        options.exclude("--no-verify", {"--max-kl": max_kl, "--require-native": require_native})
    cache.most_bytes()  # a slip in its variable must not surface hours later
    if push_to is not None:
        options.exclude("--push-to", {"--no-verify": no_verify})
        check_push(push_to, model, tokenizer)
    plan = decide(
        model,
        target=target,
        tokenizer=tokenizer,
        scheme=scheme,
        tp=tp,
        server=server,
        gpu_memory=gpu_memory,
        kv_cache=kv_cache,
        method=method,
        ignore=ignore,
        quantize_vision=quantize_vision,
        max_size=max_size,
        device=device,
    )
    source, gpu = plan.source, plan.deployment.target
    default_output = (
        f"{model_name(model)}-{'mixed' if plan.budget else plan.scheme.name}-{gpu.name}"
    )
    folder = Path(output or default_output).expanduser().resolve()
    inputs = [Path(calibration).expanduser().resolve()] if calibration else []
    inputs += [plan.method.recipe.path] if plan.method.recipe else []
    completed = source.location if isinstance(source.location, Completed) else None
    inputs += [Path(tokenizer).expanduser().resolve()] if tokenizer else []
    check_output(folder, overwrite, source.location.root, inputs)
    samples, seq_len = samples or options.CALIBRATION_SAMPLES, seq_len or options.DEFAULT_SEQ_LEN
    planned = report_on(plan, samples * seq_len, not no_verify, strict)
    assert planned.plan
    say(f"{describe_plan(planned.plan)}\n")
    if planned.verdict == "fail":
        planned.skipped.append("quantizing: nothing was written")
        return planned

    if plan.method.is_auto and not calibration:
        plan = _unless_unrunnable(plan, trust_remote_code)
    # Whoever skips the verification may mean to give the server a tokenizer of its own.
    if has_vision(source.config) or plan.needs_calibration or not no_verify:
        for lack in check_lacking(source):
            raise QconvertError(lack.message, lack.fix)
    is_read = calibration or plan.needs_calibration
    rows = calibration_rows(calibration, samples, columns) if is_read else []
    if calibration and not plan.needs_calibration:
        say("  --calibration is not used: this plan has no scale that depends on data")
    if device != "auto" or require_native:  # it imports torch, which rounding to nearest does not
        options.check_machine(device, gpu, require_native)
    if require_native or (plan.needs_calibration and not no_verify):
        from qconvert.commands.self_test import before_quantizing

        before_quantizing(plan, device, require_native)
    settings = _recorded_options(plan, calibration, columns, samples, seq_len)
    origin = Source(model=source.name, revision=source.location.revision)
    record = Record(source=origin, options=settings, versions=versions())
    if completed:
        settings = replace(settings, tokenizer=completed.lender_name)
        record = replace(record, options=settings, borrowed=completed.digest)
    order = BuildRequest(plan, record, rows, device, trust_remote_code)
    depends_on = identity(order)

    def carry_out(stage: Stage) -> dict[str, Any]:
        made, notes = build(order, stage, depends_on)
        facts = report_on(made, samples * seq_len, not no_verify, strict).plan
        return {"plan": facts, "notes": list(map(asdict, [*made.findings, *notes]))}

    with staged(folder, overwrite, depends_on) as stage:
        result = stage.work.remember("result", lambda: carry_out(stage))
        stage.place()
        if any(result["plan"][key] != planned.plan[key] for key in ("groups", "kv_cache")):
            say(f"\n{describe_plan(result['plan'])}\n")
        report = verify_written(
            folder,
            source.nbytes,
            notes=list(map(finding_from, result["notes"])),
            plan=result["plan"],
            static=no_verify,
            max_kl=max_kl,
            strict=strict,
            require_native=require_native,
            device=device,
            trust_remote_code=trust_remote_code,
        )
    push_if_passed(folder, push_to, report)
    if plan.method.is_auto and report.verdict == "pass":
        given = {
            "target": target,
            "tokenizer": tokenizer,
            "scheme": plan.scheme.name,
            "tp": tp,
            "server": server,
            "gpu_memory": gpu_memory,
            "kv_cache": kv_cache,
            "calibration": calibration,
            "columns": columns and ",".join(columns),
            "samples": samples,
            "seq_len": seq_len,
            "ignore": list(plan.ignored),
            "quantize_vision": quantize_vision,
            "max_size": max_size,
            "device": device,
            "trust_remote_code": trust_remote_code,
        }
        report.refine = refine_advice(plan, result["plan"], model, output or default_output, given)
    return report


def _unless_unrunnable(plan: Plan, trust_remote_code: bool) -> Plan:
    """`auto` never demands more of a source than the scheme does: int8 needs only the weights."""
    plain = replace(plan, method=NEAREST)
    if plain.needs_calibration or not plan.needs_calibration:
        return plan
    from qconvert.methods.calibrate import check_runnable

    try:
        check_runnable(plan.source, trust_remote_code)
    except QconvertError as error:
        message = f"all was rounded to nearest, since the model cannot be run: {error.message}"
        note = rules.finding("method-substituted", "--method", message, error.hint)
        return replace(plain, findings=[*plan.findings, note])
    return plan


def model_name(model: str | Path) -> str:
    """The last part of a folder's path or of a Hub id, fit to start a folder's name."""
    path = Path(model).expanduser()
    name = path.resolve().name if path.exists() else str(model).partition("@")[0].split("/")[-1]
    return re.sub(r"[^\w.+-]+", "_", name).lstrip(".-") or "model"


def _recorded_options(
    plan: Plan,
    calibration: str | Path | None,
    columns: list[str] | None,
    samples: int,
    seq_len: int,
) -> RecordedOptions:
    settings = RecordedOptions(
        target=plan.deployment.target.name,
        tp=plan.deployment.tp,
        scheme=plan.scheme.name,
        kv_cache="fp8" if plan.kv_scales else "none",
        method=str(plan.method.recipe.path) if plan.method.recipe else plan.method.name,
        ignore=list(plan.ignored),
        server=str(plan.deployment.server),
        quantize_vision=plan.quantize_vision,
        max_size=plan.budget.nbytes if plan.budget else None,
        from_auto=plan.is_only_auto,
    )
    if not plan.needs_calibration:
        return settings
    data = str(calibration) if calibration else None
    return replace(settings, calibration=data, columns=columns, samples=samples, seq_len=seq_len)
