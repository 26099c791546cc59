"""`quantize`: plans, calibrates, writes, and verifies what it wrote."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from qconvert import cache, progress
from qconvert.calibration.data.columns import parse_columns
from qconvert.calibration.data.rows import Row
from qconvert.calibration.data.sources import calibration_rows
from qconvert.checkpoint.borrowed_files import CompletedLocation
from qconvert.checkpoint.output.destination import check_output
from qconvert.checkpoint.output.staging import Stage, begun_with, staged
from qconvert.checkpoint.record import Record, RecordedOptions, Source
from qconvert.checks.gates import limits_in, refuse_unfit
from qconvert.commands.build import BuildRequest, build, identity
from qconvert.commands.device import cluster_for, targets_to_run
from qconvert.commands.plan import as_nearest, decide, report_on
from qconvert.commands.publish import check_push, push_if_passed
from qconvert.commands.refine_advice import refine_advice
from qconvert.commands.side_files import check_lacking
from qconvert.commands.verify_output import passed_on, verify_written
from qconvert.errors import QconvertError
from qconvert.findings import finding_from
from qconvert.models.sections import has_vision
from qconvert.options import DEFAULT_SEQ_LEN, EVALUATION_SAMPLES, QuantizeOptions, with_keywords
from qconvert.planning.method import NEAREST
from qconvert.planning.mixing import KlUnreachable
from qconvert.planning.plan import Plan
from qconvert.planning.timing.timeline import Timeline
from qconvert.progress import say
from qconvert.reports.plan import describe_plan
from qconvert.reports.report import Report, conclude
from qconvert.servers.vllm.versions import FORMER_DEFAULTS
from qconvert.targets.fleet import in_file_name
from qconvert.version import versions

_MEASURED = ("groups", "kv_cache", "target_kl")  # what calibration may change of a plan


@with_keywords(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Report:
    """Write a checkpoint of `model` that the server serves on `target`, and report on it.

    A plan that cannot be served gives a failing report, and writes nothing. Bad input raises
    QconvertError.
    """
    started = progress.clock()
    cache.most_bytes()  # a slip in its variable must not surface hours later
    if options.push_to is not None:
        check_push(options.push_to, options.model, options.tokenizer, options.adapter)
    plan, calibration = _decide_for_the_server(options), options.calibration
    refuse_unfit(limits_in(vars(options)), plan.source, plan.layout.task)
    source, scheme = plan.source, "mixed" if plan.budget else plan.scheme.name
    gpus = in_file_name(plan.deployment.target_name)
    output = options.output or f"{model_name(options.model)}-{scheme}-{gpus}"
    folder = Path(output).expanduser().resolve()
    inputs = [Path(x).expanduser().resolve() for x in (calibration, options.tokenizer) if x]
    if source.merge:
        inputs.append(source.merge.adapter.root)
    inputs += [plan.method.recipe.path] if plan.method.recipe else []
    check_output(folder, options.overwrite, source.location.root, inputs)
    planned = report_on(plan, options)
    assert planned.plan
    timeline = Timeline(plan, options)
    say(f"{describe_plan(planned.plan | {'time': timeline.forecast()})}\n")
    if planned.verdict == "fail":
        planned.skipped.append("quantizing: nothing was written")
        return planned

    if plan.method.may_give_way and not calibration:
        plan = _unless_unrunnable(plan, options.trust_remote_code)
        timeline = Timeline(plan, options)
    # Whoever skips the verification may mean to give the server a tokenizer of its own.
    if has_vision(source.config) or plan.needs_calibration or not options.no_verify:
        for lack in check_lacking(source):
            raise QconvertError(lack.message, lack.fix)
    is_read = calibration or plan.needs_calibration
    given = calibration, options.rows_to_read, options.columns, not plan.layout.generates
    rows = calibration_rows(*given) if is_read else []
    if calibration and not plan.needs_calibration:
        use = "used only to verify" if any(row.sounds for row in rows) else "not used"
        say(f"  --calibration is {use}: this plan has no scale that depends on data")
    if any(row.sounds for row in rows) and not plan.needs_calibration and not options.no_verify:
        _check_audio(plan, rows, options.trust_remote_code)
    check_device(plan, options)
    request = BuildRequest(plan, planned_record(plan, options), rows, options)
    depends_on = identity(request)
    if earlier := _release_of_unfinished(folder, depends_on, options):
        say(f"Unfinished work was begun for {earlier}, so that is the release to write for.\n")
        again: dict[str, Any] = vars(options) | {"server": earlier, "output": output}
        return quantize(**again)

    def carry_out(stage: Stage) -> dict[str, Any]:
        made, notes = build(request, stage, depends_on)
        facts = report_on(made, options).plan
        return {"plan": facts, "notes": list(map(asdict, [*made.findings, *notes]))}

    is_run = plan.needs_calibration or not options.no_verify
    with (
        _failing_if_unreachable(planned, options),
        timeline.running(started),
        cluster_for(options) if is_run else nullcontext(),  # one for both, and a slip shows now
        staged(folder, options.overwrite, depends_on) as stage,
    ):
        _drop_other_target(stage, plan)
        result = stage.work.remember("result", lambda: carry_out(stage))
        stage.place()
        if any(result["plan"].get(key) != planned.plan[key] for key in _MEASURED):
            say(f"\n{describe_plan(result['plan'])}\n")
        notes = list(map(finding_from, result["notes"]))
        settings = passed_on(options, rows) | ({"server": options.server} if options.serves else {})
        report = verify_written(folder, source.nbytes, notes, result["plan"], **settings)
        if report.verdict == "pass":
            timeline.finish()
    if planned.verdict == "fail":
        return planned
    push_if_passed(folder, options.push_to, report)
    if plan.method.is_auto and report.verdict == "pass":
        report.refine = refine_advice(plan, result["plan"], options, output)
    return report


@contextmanager
def _failing_if_unreachable(planned: Report, options: QuantizeOptions) -> Iterator[None]:
    """To the staging it is an error, so nothing is placed and the work is kept."""
    try:
        yield
    except KlUnreachable as missed:
        assert planned.plan
        planned.plan["target_kl"] |= missed.outcome
        planned.findings.append(missed.finding)
        planned.skipped.append("writing the checkpoint: no mix meets --target-kl")
        conclude(planned, complete=True, strict=options.strict)


def _drop_other_target(stage: Stage, plan: Plan) -> None:
    """A stopped run may have finished its checkpoint for another `--target-kl`."""
    target, earlier = plan.kl_target, stage.work.read_note("result")
    if target and earlier and earlier["plan"]["target_kl"]["limit"] != target.limit:
        stage.reopen()
        stage.work.forget("result")


def _release_of_unfinished(
    folder: Path, depends_on: dict[str, Any], options: QuantizeOptions
) -> str | None:
    """An upgrade of qconvert moves the default release, which must not cost the work so far."""
    if options.server is not None or options.serves:
        return None
    earlier = begun_with(folder, depends_on, "--server")
    return earlier if earlier in FORMER_DEFAULTS else None


def _decide_for_the_server(options: QuantizeOptions) -> Plan:
    """With --serve, for the one that will be started. If it is absent, no work is done."""
    if not options.serves:
        return decide(options)
    from qconvert.checks.serve.launcher import find_launcher

    launcher = find_launcher(options.server_command, options.server)
    plan = decide(replace(options, server=str(launcher.release)))
    launcher.check_fit(plan.layout)
    return plan


def check_device(plan: Plan, options: QuantizeOptions) -> None:
    """Before the hours of work. It imports torch only if the work or the options need it."""
    device, require_native = options.device, options.require_native
    if device != "auto" or require_native:
        gpus = dict.fromkeys(member.target for member in plan.deployment.members)
        targets_to_run(device, list(gpus), require_native, options.ray)
    is_verified_later = require_native or (plan.needs_calibration and not options.no_verify)
    if is_verified_later and options.ray is None:  # a cluster's workers test their own kernels
        from qconvert.commands.self_test import before_quantizing

        before_quantizing(plan, options)


def _check_audio(plan: Plan, rows: list[Row], trust_remote_code: bool) -> None:
    """What would stop the verification must not surface only once all is written."""
    from qconvert.calibration.image_samples import processor_for
    from qconvert.calibration.tokens import load_tokenizer, tokenize

    source, count = plan.source, EVALUATION_SAMPLES
    tokenizer = load_tokenizer(source, trust_remote_code)
    processor = processor_for(source, rows, trust_remote_code)
    tokenize(rows[:count], tokenizer, source, count, DEFAULT_SEQ_LEN, processor)


def _unless_unrunnable(plan: Plan, trust_remote_code: bool) -> Plan:
    """`auto` never demands more of a source than the scheme does: int8 needs only the weights."""
    plain = replace(plan, method=NEAREST)
    if plain.needs_calibration or not plan.needs_calibration:
        return plan
    from qconvert.checkpoint.hub.errors import HubFailure
    from qconvert.methods.calibrate import check_runnable

    try:
        check_runnable(plan.source, trust_remote_code)
    except HubFailure:  # no fault of the model's
        raise
    except QconvertError as error:
        return as_nearest(plan, error.message, error.hint)
    return plan


def model_name(model: str | Path) -> str:
    """The last part of a folder's path or of a Hub id, fit to start a folder's name."""
    path = Path(model).expanduser()
    name = path.resolve().name if path.exists() else str(model).partition("@")[0].split("/")[-1]
    return re.sub(r"[^\w.+-]+", "_", name).lstrip(".-") or "model"


def planned_record(plan: Plan, options: QuantizeOptions) -> Record:
    place = plan.source.location
    completed = place if isinstance(place, CompletedLocation) else None
    settings = RecordedOptions(
        target=plan.deployment.target_name,
        tp=plan.deployment.tp,
        scheme=plan.scheme.name,
        kv_cache="fp8" if plan.kv_scales else "none",
        method=str(plan.method.recipe.path) if plan.method.recipe else plan.method.name,
        ignore=list(plan.ignored),
        server=str(plan.deployment.server),
        quantize_vision=plan.quantize_vision,
        max_size=plan.max_size,
        target_kl=plan.kl_target.limit if plan.kl_target else None,
        distill=plan.method.distills,
        from_auto=plan.is_only_auto,
        without_audio=plan.deployment.audio == "not served",
        tokenizer=completed.tokenizer_name if completed else None,
        adapter=plan.source.merge.adapter_name if plan.source.merge else None,
    )
    if plan.needs_calibration:
        settings = replace(
            settings,
            calibration=str(options.calibration) if options.calibration else None,
            columns=parse_columns(options.columns),
            samples=options.num_samples,
            seq_len=options.max_seq_len,
        )
    origin = Source(model=plan.source.name, revision=place.revision)
    return Record(origin, settings, versions(), borrowed=completed.digest if completed else None)
