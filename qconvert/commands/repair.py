"""`repair`: fixes a quantized checkpoint into a new folder, without quantizing it again."""

from dataclasses import replace
from pathlib import Path

from qconvert.adapters.channels import repaired_channels
from qconvert.calibration.data.sources import calibration_rows
from qconvert.checkpoint.duplicate_weights import check_second_copy
from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.output.destination import check_output, check_outside
from qconvert.checkpoint.output.permissions import restrict
from qconvert.checkpoint.output.staging import staged
from qconvert.checkpoint.output.write import note_left_out, written_checksums
from qconvert.checkpoint.read import open_checkpoint
from qconvert.checkpoint.record import Record, RecordedOptions, Source, read_record
from qconvert.checks.static.shards import check_shards
from qconvert.commands.build import write_metadata
from qconvert.commands.device import resolve_fleet
from qconvert.commands.publish import check_push, push_if_passed
from qconvert.commands.reference import NoReference, as_trained, check_same_model
from qconvert.commands.side_files import as_recorded
from qconvert.commands.verify_output import passed_on, record_verdict, verify_written
from qconvert.errors import QconvertError, failing_as
from qconvert.findings import Finding
from qconvert.formats.schemes import UNQUANTIZED
from qconvert.kernels.devices import parse_devices
from qconvert.methods.calibrate import Data
from qconvert.options import RepairOptions, with_keywords
from qconvert.planning.audio import audio_status
from qconvert.planning.plan import require_kv_scales
from qconvert.planning.source_model import read_original
from qconvert.progress import say
from qconvert.repairs import recorded_damage
from qconvert.repairs.run import RepairRequest, repair_files, repaired_config
from qconvert.repairs.state import read_state
from qconvert.reports.report import Report, conclude
from qconvert.reports.text import printable
from qconvert.runtime.model import Machine
from qconvert.servers.deployment import Deployment
from qconvert.servers.releases.misread_files import spelled_for
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.architectures.runner import is_pooling
from qconvert.version import versions

_ROOM_FOR_PADDING = 1.1


@with_keywords(RepairOptions)
def repair(options: RepairOptions) -> Report:
    """Write a repaired copy of `checkpoint`, and verify it. The report's `repair` says how.

    Where a copy would hide damage, the report fails and nothing is written.
    """
    reference, calibration, no_verify = options.reference, options.calibration, options.no_verify
    if options.push_to is not None:
        check_push(options.push_to, options.checkpoint, reference)
    if options.restore_vision and reference is None:
        raise QconvertError("--restore-vision needs the original model", "pass it as --reference")
    if options.adapter is not None and reference is None:
        raise QconvertError("--adapter needs the model to merge it into", "pass it as --reference")
    fleet = resolve_fleet(options.target, options.device)
    stored = open_checkpoint(options.checkpoint, as_served=True).trusting(options.trust_remote_code)
    earlier = read_record(stored.location)
    tp = options.tp or (earlier.options.tp if earlier else 1)
    server = options.server or (earlier.options.server if earlier else None)
    deployment = Deployment(fleet[0].target, parse_server(server), tp, False).on(fleet)
    folder = Path(options.output).expanduser().resolve()
    opened = open_checkpoint(reference).trusting(stored.is_trusted) if reference else None
    if opened:
        with failing_as("the reference cannot be completed", "or drop --reference", NoReference):
            opened = as_trained(opened, options.adapter, earlier, stored)
    original = read_original(as_recorded(opened, earlier) or opened) if opened else None
    inputs = [Path(calibration).expanduser().resolve()] if calibration else []
    if original:
        check_second_copy(original[0])
        check_outside(folder, original[0].location.root)
        inputs.append(original[0].location.root)
    if merge := opened.merge if opened else None:
        inputs.append(merge.adapter.root)
    check_output(folder, options.overwrite, stored.location.root, inputs)

    is_plain_copy = bool(earlier and earlier.options.scheme == UNQUANTIZED.name)
    state = read_state(stored, deployment.server, is_plain_copy)
    if original:
        check_same_model(*original, state.layout)
    if options.kv_cache == "fp8":
        require_kv_scales(state.layout, deployment.server)
    rows = calibration_rows(calibration, options.num_samples, options.columns, is_pooling(stored))
    is_not_served = options.without_audio or bool(earlier and earlier.options.without_audio)
    audio = audio_status(state.layout, any(row.sounds for row in rows), is_not_served)
    deployment = replace(deployment, audio=audio)
    data = Data(rows, options.num_samples, options.max_seq_len, calibration is None)
    devices = tuple(parse_devices(options.device))
    machine = Machine(devices, trust_remote_code=options.trust_remote_code)
    request = RepairRequest(options, deployment, original, data, machine)
    itself = Source(stored.name, stored.location.revision)
    origin = earlier.source if earlier and earlier.has_original else itself
    if original:
        origin = source_of(original[0])

    if damage := recorded_damage.hidden_damage(state, earlier, original is not None):
        return _refusal(damage, itself, deployment)
    if strays := [x.where for x in check_shards(stored) if x.code == "file-stray"]:
        state.changed.append(f"left out weight files that are not shards: {', '.join(strays)}")

    with staged(folder, options.overwrite, None) as stage:
        stage.check_room(int(stored.nbytes * _ROOM_FOR_PADDING), stored)
        restrict(stage.work.checkpoint, inputs)
        for note in (notes := note_left_out(stored)):
            say(f"  {note.message}")
        widths = state.layout.widths
        notes += repair_files(state, request, stage.work)
        is_restored = state.layout.is_multimodal if state.has_original_tower else None
        channels = repaired_channels(
            earlier, stage.work.checkpoint, (widths, state.layout.widths), is_restored
        )
        adapter = earlier.options.adapter if earlier and origin.merged else None
        settings = RecordedOptions(
            target=deployment.target_name,
            tp=tp,
            scheme=state.main_scheme.name,
            kv_cache="fp8" if state.kv_strategy else "none",
            method=earlier.options.method if earlier else "unknown",
            from_auto=bool(earlier and earlier.options.from_auto),
            ignore=earlier.options.ignore if earlier else [],
            server=str(deployment.server),
            quantize_vision=any(map(state.layout.is_multimodal, state.schemes)),
            tokenizer=earlier.options.tokenizer if earlier else None,
            without_audio=is_not_served and state.layout.blueprint.takes_audio,
            adapter=merge.adapter_name if merge else adapter,
        )
        account = {"from": str(itself), "changed": state.changed, "not_mended": state.left}
        checksums, borrowed = written_checksums(stage.work), earlier.borrowed if earlier else None
        record = Record(
            origin,
            settings,
            versions(),
            repair=account,
            checksums=checksums,
            borrowed=borrowed,
            channels=channels,
        )
        write_metadata(
            stage, record, spelled_for(repaired_config(state, deployment), deployment.server)
        )
        stage.place()
    for change in state.changed:
        say(printable(f"  {change}"))
    report = verify_written(folder, stored.nbytes, notes, **passed_on(options, rows))
    is_open = recorded_damage.is_failure_open(earlier, no_verify, report.reference is not None)
    if is_open and report.verdict == "pass":
        report.skipped.append(
            f"the test that {stored.name} failed: verify the copy against its --reference"
        )
        record_verdict(folder, conclude(report, False, options.strict), no_verify)
    return push_if_passed(folder, options.push_to, report)


def _refusal(damage: list[Finding], checkpoint: Source, deployment: Deployment) -> Report:
    report = Report(
        target=deployment.target_name,
        tp=deployment.tp,
        server=str(deployment.server),
        checkpoint=checkpoint.model,
        findings=damage,
        skipped=["repairing: nothing was written, since a copy would hide this damage"],
    )
    left = [x.message for x in conclude(report, True, False).findings]
    report.repair = {"from": str(checkpoint), "changed": [], "not_mended": left}
    return report
