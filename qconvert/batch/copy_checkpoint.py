"""A job's checkpoint from another job's shards, with its own config, record and card.

They are copies, since a hard link would pass a change to one checkpoint on to the other.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qconvert.checkpoint.digests import checksum
from qconvert.checkpoint.json_files import sync
from qconvert.checkpoint.output.permissions import restrict
from qconvert.checkpoint.output.staging import staged
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, read_record
from qconvert.checks.static.run import check_static
from qconvert.commands.build import write_metadata
from qconvert.commands.plan import decide, report_on
from qconvert.commands.quantize import planned_record
from qconvert.commands.verify import verify
from qconvert.commands.verify_output import verify_written
from qconvert.findings import Finding
from qconvert.options import QuantizeOptions
from qconvert.planning.plan import Plan, reassigned, with_16_bit_cache
from qconvert.reports.report import Report


class NotTheSame(Exception):
    """The other job's folder does not hold what this job would write."""


def copy_checkpoint(
    options: QuantizeOptions, other: Path, notes: Sequence[Finding], folder: Path
) -> Report:
    """As `quantize` would report it. `notes` are those of the `other` folder's making."""
    opened = open_checkpoint(other, as_served=True).trusting(options.trust_remote_code)
    record = read_record(opened.location)
    if not (record and record.files and record.files.keys() <= set(opened.location.files)):
        raise NotTheSame("its record does not list its files")
    planned = decide(options)
    plan = _as_carried_out(planned, opened, record)
    report = report_on(plan, options)
    own, made = planned_record(planned, options).options, record.options
    own = replace(own, samples=made.samples, kv_cache=made.kv_cache)  # as calibration left them
    with staged(folder, True, None) as stage:
        stage.check_room(opened.nbytes, opened)
        restrict(stage.work.checkpoint, [other, *(other / file for file in record.files)])
        for file in sorted(record.files.keys() - {"config.json"}):
            _copy(other / file, stage.work.checkpoint / file, record.files[file])
        record = replace(record, options=own, verdict=None, report=None, files=None)
        write_metadata(stage, record, plan.config)
        stage.place()
    # What the method has found holds for both. The rest is about the other job's GPU.
    settings: dict[str, Any] = {"static": True, "trust_remote_code": options.trust_remote_code}
    theirs = {x.code for x in verify(other, **settings).findings}
    own_notes = [*report.findings, *(x for x in notes if x.code not in theirs)]
    return verify_written(folder, plan.source.nbytes, own_notes, report.plan, **settings)


def _as_carried_out(plan: Plan, other: Checkpoint, record: Record) -> Plan:
    """With the cache and the mix that calibration chose."""
    if plan.kv_scales and record.options.kv_cache == "none":
        plan = with_16_bit_cache(plan)
    if plan.is_mixed and (contents := check_static(other, "auto", plan.deployment.server).contents):
        moved = (x for x in plan.schemes if contents.schemes.get(x) != plan.schemes[x])
        if units := {plan.layout.linears[x].unit: contents.schemes.get(x) for x in moved}:
            plan = reassigned(plan, units)
    was_calibrated = record.options.samples is not None
    if plan.arrangement.stored_specs(plan.outputs) != other.stored.specs or (
        plan.is_mixed and not was_calibrated
    ):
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
