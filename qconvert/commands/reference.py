"""Finds the original model that a checkpoint is compared with."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qconvert import rules
from qconvert.adapters.base_model import are_same, open_named
from qconvert.adapters.read import open_adapter
from qconvert.checkpoint.card import base_model
from qconvert.checkpoint.duplicate_weights import check_second_copy
from qconvert.checkpoint.fingerprint import fingerprint
from qconvert.checkpoint.location import Location, is_spelled_as_hub_id, locate
from qconvert.checkpoint.output.redaction import without_noted_paths
from qconvert.checkpoint.quantization.quantized_source import decoded_from
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, Source, read_record
from qconvert.checks.contents import Contents
from qconvert.checks.reference.run import check_original
from qconvert.checks.reference.same_model import another_model, shares_embeddings, why_another
from qconvert.commands.side_files import as_recorded, changed_since, completed_by, with_adapter
from qconvert.errors import QconvertError, first_line
from qconvert.findings import Finding, has_fault
from qconvert.models.config_limits import check_limits
from qconvert.models.layout import Layout
from qconvert.planning.source_model import read_original
from qconvert.reports.report import Report
from qconvert.reports.text import size
from qconvert.servers.versions import parse_server
from qconvert.servers.vllm.dtypes import stated_dtype
from qconvert.targets.gpus import TARGETS, Target, find_target

_UNASKED_DOWNLOAD_BYTES = 10**9
_CHANGED = "its weights have changed since the checkpoint was made from them"


class NoReference(Exception):
    """There is none to be had without asking. Says what to pass."""


def find_reference(
    given: str | Path | None,
    record: Record | None,
    checkpoint: Checkpoint,
    adapter: str | Path | None = None,
) -> Checkpoint:
    reference = _find(given, record, checkpoint).trusting(checkpoint.is_trusted)
    check_second_copy(reference)
    reference = as_trained(reference, adapter, record, checkpoint)
    if completed := as_recorded(reference, record):
        return completed
    assert record
    if changed := changed_since(checkpoint, record, reference):
        raise NoReference(
            f"{changed[0]} has changed since it was taken from {record.options.tokenizer}, which "
            "is not to be had as it was; pass a --reference that holds the right one"
        )
    return completed_by(reference, checkpoint.location)


def as_trained(
    base: Checkpoint, given: str | Path | None, record: Record | None, checkpoint: Checkpoint
) -> Checkpoint:
    """With the `given` adapter, or the recorded one unless `base` is itself a merged model."""
    recorded = record.source.merged if record else None
    is_base = bool(record and recorded and is_source(base, record.source))
    if given is not None:
        adapter = open_adapter(given)
        return with_adapter(base, adapter, is_base and adapter.digest == recorded)
    if not (record and is_base):
        return base
    name = record.options.adapter or ""
    nearby = (folder / Path(name).name for folder in (checkpoint.location.root.parent, Path.cwd()))
    for place in (name, *map(str, nearby)):
        with suppress(QconvertError, OSError, ValueError):  # the name comes from a file
            if (adapter := open_adapter(place)).digest == recorded:
                return with_adapter(base, adapter, is_known=True)
    raise NoReference(f"the adapter {name:.200} is not to be had as it was merged; pass --adapter")


def is_source(model: Checkpoint, source: Source) -> bool:
    """Or a copy of it. With nothing to compare it with, only its fingerprint or commit can tell."""
    if source.revision and model.location.revision == source.revision:
        return True
    is_at_hand = source.fingerprint and not model.bytes_to_download
    if is_at_hand and fingerprint(model) == source.fingerprint:
        return True
    known = open_named(str(source))
    if known and source.fingerprint and not known.bytes_to_download:
        known = known if fingerprint(known) == source.fingerprint else None
    return bool(known and are_same(model, known))


def _find(given: str | Path | None, record: Record | None, checkpoint: Checkpoint) -> Checkpoint:
    if given is not None:
        reference = open_checkpoint(given)
        is_named = record and record.has_original and reference.name == record.source.model
        if record and is_named and _has_changed(reference, record.source, checkpoint):
            raise another_model(reference.name, _CHANGED)
        return reference
    if record and record.has_original:
        return _from_record(record.source, checkpoint)
    if name := base_model(checkpoint.location):
        return _from_card(name, checkpoint)
    raise NoReference("pass --reference with the original model, or --no-reference")


def _from_record(source: Source, checkpoint: Checkpoint) -> Checkpoint:
    """A folder that has moved, or is another machine's, may lie beside the checkpoint, or here."""
    if is_spelled_as_hub_id(source.model):
        return _unasked(str(source), locate)
    path = Path(source.model)
    known = [path] * path.is_absolute()
    nearby = [checkpoint.location.root.parent / path.name, Path.cwd() / path.name]
    for folder in (*known, *nearby) if source.fingerprint else ():
        with suppress(QconvertError, OSError, ValueError):  # the name comes from a file
            if fingerprint(found := open_checkpoint(folder)) == source.fingerprint:
                return found
    if source.fingerprint and not known:
        raise NoReference(f"its source, {path}, is no folder that is known here; pass --reference")
    reference = _unasked(source.model, locate)
    if _has_changed(reference, source, checkpoint):
        raise NoReference(f"{path} is another model now ({_CHANGED}); pass --reference")
    return reference


def _has_changed(reference: Checkpoint, source: Source, checkpoint: Checkpoint) -> bool:
    if reference.location.revision:
        return False
    if source.fingerprint:
        return fingerprint(reference) != source.fingerprint
    # The first release took no fingerprint.
    is_newer = _last_written(reference) > _last_written(checkpoint)
    return is_newer and shares_embeddings(checkpoint, reference) is False


def _last_written(checkpoint: Checkpoint) -> int:
    shards = (checkpoint.location.root / x for x in set(checkpoint.shard_of.values()))
    return max((x.stat().st_mtime_ns for x in shards if x.exists()), default=0)


def _unasked(name: str, find: Callable[[str], Location]) -> Checkpoint:
    try:
        reference = open_checkpoint(find(name))
    except (QconvertError, OSError, ValueError) as error:  # the name comes from a file
        why = error.message if isinstance(error, QconvertError) else first_line(error)
        raise NoReference(f"{why}; pass --reference") from error
    if reference.bytes_to_download > _UNASKED_DOWNLOAD_BYTES:
        download = size(reference.bytes_to_download)
        raise NoReference(f"it is a download of {download}; pass --reference {name}")
    return reference


def _from_card(name: str, checkpoint: Checkpoint) -> Checkpoint:
    """A card that was copied from the original names the model that *it* was tuned from."""
    from qconvert.checkpoint.hub.download import locate_on_hub

    # Never a folder, even if one has that name.
    reference = _unasked(name, locate_on_hub).trusting(checkpoint.is_trusted)
    try:
        read_original(reference)
        why = why_another(checkpoint, reference, is_consistent=False)
        if not why and shares_embeddings(checkpoint, reference, fetch=True) is False:
            why = "its embeddings differ"
    except QconvertError as error:
        raise NoReference(f"{error.message}; pass --reference") from error
    if why:
        raise NoReference(
            f"the model card's base_model, {name}, seems to be another model ({why}); "
            "pass --reference with the original"
        )
    return reference


def compare_files(
    report: Report, checkpoint: Checkpoint, reference: Checkpoint, contents: Contents | None
) -> None:
    """Adds what the reference's config, small files and headers show."""
    for fault in check_limits(reference.config, allows_none=True):
        raise QconvertError(f"the reference is damaged: {fault.message}", "download it again")
    is_broken = has_fault(report.findings)
    if why := why_another(checkpoint, reference, contents is not None and not is_broken):
        error = another_model(reference.name, why)
        if not is_broken:
            raise error
        # Its faults hold whatever the reference, so they are the answer.
        report.skipped.append(f"the comparison with a reference: {error.message}")
        return
    reported = {
        x.where for x in report.findings if x.severity == "error" or x.code == "mtp-missing"
    }
    report.reference = reference.name
    # An output's config has lost the paths and tokens of its source's, which is no change.
    ours, theirs = (
        replace(x, config=without_noted_paths(x.config)) for x in (checkpoint, reference)
    )
    if (gpu := TARGETS.get(report.target or "")) and _must_take_float16(gpu, checkpoint, reference):
        reported.add("dtype")
    report.findings += check_original(ours, theirs, contents, reported, parse_server(report.server))
    # A changed setting comes first: it is the cause of any tensors that no longer fit.
    report.findings.sort(key=lambda x: (x.code, x.severity) != ("config-changed", "error"))


def _must_take_float16(gpu: Target, checkpoint: Checkpoint, reference: Checkpoint) -> bool:
    """It has no bfloat16, or an fp32 model was stored for a fleet in which another has none."""
    if not gpu.has_bf16:
        return True
    record = read_record(checkpoint.location)
    fleet = [find_target(x) for x in record.options.target.split(",")] if record else []
    is_shared = gpu in fleet and any(x and not x.has_bf16 for x in fleet)
    return is_shared and stated_dtype(reference.config) == "float32"


def as_reference(opened: Checkpoint, contents: Contents) -> tuple[Checkpoint, list[Finding]]:
    """The view that the checkpoint is compared with, and what to say about it."""
    reference, layout = read_original(opened)
    notes = list(opened.merge.notes) if opened.merge else []
    check_same_model(reference, layout, contents.layout)
    if not (form := decoded_from(reference)):
        return reference, notes
    if reference.location.root == contents.checkpoint.location.root:
        raise QconvertError(
            f"the reference {reference.name} is already quantized: it is the checkpoint itself",
            "pass the original model as --reference, or --no-reference",
        )
    message = f"the reference is itself in {form}: KL is measured from it, not from a 16-bit model"
    return reference, [*notes, rules.finding("source-quantized", reference.name, message)]


def check_same_model(reference: Checkpoint, original: Layout, layout: Layout) -> None:
    def facts(of: Layout) -> dict[str, object]:
        return {
            "layers": of.decoder.layers,
            "hidden size": of.decoder.hidden,
            "attention heads": of.decoder.heads,
            "vocabulary": of.decoder.settings.get("vocab_size"),
            "experts": of.experts,
        }

    theirs, ours = facts(original), facts(layout)
    if original.tower and layout.tower:
        theirs["tower layers"], ours["tower layers"] = original.tower.layers, layout.tower.layers
    theirs["kind"], ours["kind"] = original.model_type, layout.model_type
    for what in theirs:
        if theirs[what] != ours[what]:
            why = f"{what}: {theirs[what]}, and {ours[what]} in the checkpoint"
            raise another_model(reference.name, why)
