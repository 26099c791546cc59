"""The half of `quantize` that does the arithmetic: carries a plan out."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qconvert.adapters.channels import planned_channels
from qconvert.calibration.data.rows import Row, rows_digest
from qconvert.checkpoint.digests import checksum, stamps
from qconvert.checkpoint.duplicate_weights import check_second_copy
from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.hub.prefetch import prefetching
from qconvert.checkpoint.json_files import write_json
from qconvert.checkpoint.loader_files import FOLDS_FILE
from qconvert.checkpoint.output.permissions import restrict
from qconvert.checkpoint.output.redaction import without_noted_paths
from qconvert.checkpoint.output.staging import Stage
from qconvert.checkpoint.output.write import copy_side_files, writing, written_checksums
from qconvert.checkpoint.record import Record, RecordedOptions, write_record
from qconvert.checkpoint.tokenizer_config import respell_tokenizer
from qconvert.commands.device import machine_for
from qconvert.commands.publish import begin_card
from qconvert.commands.side_files import file_notes
from qconvert.errors import BadSource
from qconvert.findings import Finding, merge
from qconvert.methods.nearest import write_nearest
from qconvert.options import QuantizeOptions, flag
from qconvert.planning.plan import Plan
from qconvert.planning.resources import work_bytes
from qconvert.progress import say
from qconvert.reports.plan import search_facts
from qconvert.reports.text import printable

if TYPE_CHECKING:
    from qconvert.methods.calibrate import Data
    from qconvert.methods.target_kl.run import Judge


@dataclass(frozen=True)
class BuildRequest:
    plan: Plan
    record: Record
    rows: Sequence[Row]
    options: QuantizeOptions


def unrecorded(options: QuantizeOptions) -> dict[str, Any]:
    """Options that may change the shards, though no record holds them: any that is added later."""
    declared = options.declared()
    # The memory counts only through the plan, and the work of release 0.2.0 does not name it.
    known = {"model", "gpu_memory", *(x.name for x in fields(RecordedOptions))}
    return {k: x for k, x in options.changed().items() if declared[k].in_shards and k not in known}


def identity(request: BuildRequest) -> dict[str, Any]:
    """All that the shards depend on, under the names that a user knows."""
    plan, options = request.plan, asdict(request.record.options)
    del options["columns"]  # the rows' digest shows what it did
    del options["adapter"]  # the source's stamps hold its content
    for key in ("without_audio", "distill"):
        if not options[key]:  # as in the work of releases that lacked the option
            del options[key]
    # All the work is of use for another target too, as after one that could not be met.
    if options.pop("target_kl"):
        options["target_kl"] = True
    options["tokenizer"] = request.record.borrowed
    if plan.needs_calibration:
        options["calibration"] = rows_digest(request.rows)
    if plan.needs_calibration or plan.layout.blueprint.has_own_code:
        options["trust_remote_code"] = request.options.trust_remote_code
    if plan.method.recipe:
        options["method"] = checksum(plan.method.recipe.path)
    flags = {flag(key): value for key, value in (options | unrecorded(request.options)).items()}
    # Release 0.2.0 kept fp32. Its shards are told by their headers, but its mix had other sizes.
    if plan.budget and plan.cast.names:
        flags["type for unquantized tensors"] = plan.cast.dtype
    # Without calibration, to start anew costs no more than to read the source.
    return json.loads(json.dumps(stamps(plan.source, plan.needs_calibration) | flags, default=str))


def build(
    request: BuildRequest, stage: Stage, begun_with: dict[str, Any]
) -> tuple[Plan, list[Finding]]:
    """Returns the plan as carried out, and the method's notes. `begun_with` is its `identity`."""
    plan, record, work = request.plan, request.record, stage.work
    options, dates = record.options, stamps(plan.source, by_content=False)
    check_second_copy(plan.source, thorough=True)
    notes, source = file_notes(plan.source), source_of(plan.source)
    for note in notes:
        say(printable(f"  {note.message}"))
    stage.check_room(work_bytes(plan, (options.samples or 0) * (options.seq_len or 0)), plan.source)
    if options.calibration:  # the scales tell of it
        restrict(work.checkpoint, [Path(options.calibration).expanduser()])
    copy_side_files(plan.source, work.checkpoint)
    (work.checkpoint / FOLDS_FILE).unlink(missing_ok=True)  # a source's are not this run's
    respell_tokenizer(work.checkpoint)
    if plan.needs_calibration:
        with machine_for(request.options) as machine, prefetching(plan.source):
            # Only a calibrated plan pays for importing torch and transformers.
            from qconvert.methods.calibrate import Data
            from qconvert.methods.calibrated import check_conditions, write_calibrated

            assert options.samples and options.seq_len
            data = Data(request.rows, options.samples, options.seq_len, options.calibration is None)
            notes += check_conditions(work, machine)
            data, judge, remarks = _judged(request, data)
            plan, seen = write_calibrated(plan, data, machine, work, judge)
        kv_cache = "fp8" if plan.kv_scales else "none"  # calibration may have ruled fp8 out
        options = replace(options, samples=seen.samples, kv_cache=kv_cache)
        notes += [*remarks, *seen.findings]
    else:
        with writing(work, plan.outputs, plan.arrangement) as writer:
            write_nearest(plan, {}, writer)
    _check_unchanged(request.plan, dates, begun_with)  # `plan` may no longer need calibration
    record = replace(record, source=source, options=options, checksums=written_checksums(work))
    record = replace(record, channels=planned_channels(plan, work.checkpoint))
    write_metadata(stage, replace(record, search=search_facts(plan)), plan.config)
    return plan, merge(notes)


def _judged(request: BuildRequest, data: "Data") -> tuple["Data", "Judge | None", list[Finding]]:
    """For `--target-kl`: the data that is left to calibration, and what measures on the rest."""
    if not request.plan.kl_target:
        return data, None, []
    from qconvert.calibration.held_out import hold_out
    from qconvert.checks.forward.reference_run import ReferenceRun
    from qconvert.commands.verify_forward import measure_kl
    from qconvert.methods.target_kl.run import Judge

    plan, trusted = request.plan, request.options.trust_remote_code
    split = hold_out(plan.source, data.rows, data.samples, data.seq_len, trusted)
    run = ReferenceRun(plan.source, is_shared=True)
    judge = Judge(split.held, partial(measure_kl, run, split.held, plan.deployment))
    return replace(data, rows=split.rows, samples=split.samples), judge, split.findings


def write_metadata(stage: Stage, record: Record, config: dict[str, Any]) -> None:
    folder = stage.work.checkpoint
    write_record(folder, record)
    begin_card(folder, record, stage.output.name)
    # Last, since without it no loader takes the folder for a model.
    write_json(folder / "config.json", without_noted_paths(config))


def _check_unchanged(plan: Plan, dates: dict[str, str], begun_with: dict[str, Any]) -> None:
    now = stamps(plan.source, by_content=False)
    if plan.needs_calibration:  # known by its content, which is read again only if a date has moved
        now = stamps(plan.source, by_content=True) if now != dates else {}
    for file in (x for x in now if now[x] != begun_with.get(x)):
        message = f"{file} of {plan.source.name} changed while it was being quantized"
        raise BadSource(message, "let its download or training finish, then run this again")
