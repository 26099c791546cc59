"""A job's checkpoint from its twin's shards, with its own config, record and card.

They are copies, since a hard link would pass a change to one checkpoint on to the other.
"""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.batch.jobs import Job
from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.json_files import sync, write_json
from qconvert.checkpoint.output.permissions import restrict
from qconvert.checkpoint.output.redaction import without_noted_paths
from qconvert.checkpoint.output.staging import staged
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, read_record, write_record
from qconvert.checks.static.run import check_static
from qconvert.commands.plan import decide, report_on
from qconvert.commands.publish import begin_card
from qconvert.commands.verify import verify
from qconvert.commands.verify_output import verify_written
from qconvert.findings import Finding
from qconvert.planning.plan import Plan, reassigned, with_16_bit_cache
from qconvert.reports.report import Report


class NotTheSame(Exception):
    """The twin's folder does not hold what this job would write."""


def copy_twin(
    job: Job,
    model: str,
    twin: Path,
    notes: Sequence[Finding],
    planned: Collection[str],
    folder: Path,
) -> Report:
    """As `quantize` would report it. `notes` are the twin's, and `planned` its plan's codes."""
    opened = open_checkpoint(twin, as_served=True)
    record = read_record(opened.location)
    if not (record and record.files and record.files.keys() <= set(opened.location.files)):
        raise NotTheSame("its record does not list its files")
    plan = _as_carried_out(decide(job.options(model)), opened, record)
    report = report_on(plan, job.options())
    with staged(folder, True, None) as stage:
        stage.check_room(opened.nbytes, opened)
        work = stage.work.checkpoint
        restrict(work, [twin, *(twin / file for file in record.files)])
        for file in sorted(record.files.keys() - {"config.json"}):
            _copy(twin / file, work / file, record.files[file])
        own = _own_record(record, plan)
        write_record(work, own)
        begin_card(work, own, folder.name)
        write_json(work / "config.json", without_noted_paths(plan.config))
        stage.place()
    # What the method has found holds for both. The rest is about the twin's GPU.
    theirs = {*planned, *(x.code for x in verify(twin, static=True).findings)}
    own_notes = [*report.findings, *(x for x in notes if x.code not in theirs)]
    return verify_written(folder, plan.source.nbytes, own_notes, report.plan, static=True)


def _as_carried_out(plan: Plan, twin: Checkpoint, record: Record) -> Plan:
    """With the cache and the mix that calibration chose."""
    if plan.kv_scales and record.options.kv_cache == "none":
        plan = with_16_bit_cache(plan)
    if plan.is_mixed and (contents := check_static(twin, "auto").contents):
        moved = (x for x in plan.schemes if contents.schemes.get(x) != plan.schemes[x])
        if units := {plan.layout.linears[x].unit: contents.schemes.get(x) for x in moved}:
            plan = reassigned(plan, units)
    was_calibrated = record.options.samples is not None
    if plan.outputs != twin.stored.specs or (plan.is_mixed and not was_calibrated):
        raise NotTheSame("it was not made as planned")
    if not plan.method.recipe and plan.method.name != record.options.method:
        raise NotTheSame("it was made by another method")
    return plan


def _copy(original: Path, copy: Path, recorded: str) -> None:
    if not original.is_file():
        raise NotTheSame(f"{original.name} has gone")
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(original, copy)
    sync(copy)
    if checksum(copy) != recorded:
        raise NotTheSame(f"{original.name} has been changed")


def _own_record(record: Record, plan: Plan) -> Record:
    deployment = plan.deployment
    options = replace(
        record.options,
        target=deployment.target.name,
        tp=deployment.tp,
        server=str(deployment.server),
        scheme=plan.scheme.name,
        ignore=list(plan.ignored),
        quantize_vision=plan.quantize_vision,
        from_auto=plan.is_only_auto,
    )
    return replace(record, options=options, verdict=None, report=None, files=None)
