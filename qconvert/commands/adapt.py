"""`adapt`: rewrites a LoRA adapter of the original for a checkpoint whose channels were moved."""

from dataclasses import replace
from pathlib import Path

from qconvert import rules
from qconvert.adapters.base_model import check_base, open_named
from qconvert.adapters.changes import read_changes
from qconvert.adapters.channels import MERGE_INSTEAD, read_channels
from qconvert.adapters.names import Model
from qconvert.adapters.read import Adapter, open_adapter
from qconvert.adapters.rewrite import Rewriter, Rewritten
from qconvert.adapters.write import check_folder, write_adapter
from qconvert.checkpoint.digests import digest
from qconvert.checkpoint.loader_files import FOLDS_FILE
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record, read_record
from qconvert.commands.reference import NoReference, find_reference
from qconvert.errors import TRUST_IT, QconvertError, UntrustedCode, failing_as
from qconvert.findings import Finding
from qconvert.formats.schemes import FLOAT_DTYPES
from qconvert.models.blueprint import UnsupportedLayout
from qconvert.models.lookup import naming_of
from qconvert.models.names import Naming
from qconvert.models.sections import with_values
from qconvert.models.tasks import for_its_task
from qconvert.options import AdaptOptions, with_keywords
from qconvert.reports.report import Report, conclude
from qconvert.servers.vllm.architectures.runner import is_pooling


@with_keywords(AdaptOptions)
def adapt(options: AdaptOptions) -> Report:
    """Write `adapter` to `output`, so that it acts on `checkpoint` as it does on the original.

    What cannot be carried over exactly raises QconvertError, and nothing is written.
    """
    adapter = open_adapter(options.adapter)
    opened = open_checkpoint(options.checkpoint, as_served=True).trusting(options.trust_remote_code)
    folder = Path(options.output).expanduser().resolve()
    check_folder(folder, options.overwrite, [adapter.location.root, opened.location.root])
    record = read_record(opened.location)
    channels, padded = read_channels(opened, record), _model(opened)
    assert record
    if record.source.merged and record.source.merged == adapter.digest:
        message = f"{adapter.name} is merged into {opened.name}, and would be applied twice"
        raise QconvertError(message, "serve the checkpoint without it")
    original = _original(record, opened)
    widths = channels.widths
    if widths is None:
        widths = _model(original).naming.blueprint.widths if original else {}
    widths = {k: x for k, x in widths.items() if padded.naming.blueprint.widths.get(k, x) != x}
    now = {key: padded.naming.blueprint.widths[key] for key in widths}
    mark = digest((record.files or {}).get(FOLDS_FILE), now)

    findings: list[Finding] = []
    tensors: dict[str, Rewritten] = {}
    is_its_own = _has_its_channels(adapter, opened, record, mark)
    unpadded = _model(replace(opened, config=with_values(opened.config, widths)))
    changes = read_changes(adapter, padded if is_its_own else unpadded)
    if changes.vocabulary:
        message = f"{adapter.name} has {changes.vocabulary:,} tokens, which {opened.name} has not"
        raise QconvertError(message, MERGE_INSTEAD)
    if not is_its_own:
        plain = padded.naming.by_neutral(
            k for k, x in opened.specs.items() if x.dtype in FLOAT_DTYPES
        )
        tensors = Rewriter(adapter, unpadded, padded, channels.folds, plain).tensors(changes)
        table = plain.get(f"{padded.naming.blueprint.modules.embeddings}.weight", "")
        findings += check_base(adapter, original or opened, None if original else [table])

    base = {"base_model_name_or_path": opened.name, "revision": opened.location.revision}
    is_rewritten = bool(tensors) or adapter.channels is not None
    facts = {"channels": mark if is_rewritten else None}
    config = adapter.config | base if tensors else None
    write_adapter(folder, adapter, tensors, config, facts, options.overwrite)
    if tensors:
        message = f"{len(tensors)} of its {len(adapter.specs)} tensors were rewritten in {folder}"
        findings.append(rules.finding("adapter-rewritten", adapter.name, message))
    else:
        message = f"it fits {opened.name} as it is, so {folder} is a copy"
        findings.append(rules.finding("adapter-unchanged", adapter.name, message))
    made = record.options
    report = Report(target=made.target, tp=made.tp, checkpoint=opened.name, findings=findings)
    return conclude(report, complete=True, strict=False)


def _model(checkpoint: Checkpoint) -> Model:
    with failing_as(checkpoint.name, "`qconvert verify` says what is wrong", UnsupportedLayout):
        blueprint = for_its_task(
            checkpoint, naming_of(checkpoint).blueprint, is_pooling(checkpoint)
        )
    if blueprint.remedy == TRUST_IT:  # a guess would take the shapes of codes for the weights'
        raise UntrustedCode(f"{checkpoint.name} cannot be built: {blueprint.why_guessed}", TRUST_IT)
    naming = Naming(blueprint, checkpoint.specs)
    return Model(
        checkpoint.name, naming, {naming.neutral(k): x.shape for k, x in checkpoint.specs.items()}
    )


def _original(record: Record, checkpoint: Checkpoint) -> Checkpoint | None:
    """It is only further evidence, so one that is not at hand is no obstacle."""
    try:
        return find_reference(None, record, checkpoint) if record.has_original else None
    except (NoReference, QconvertError):
        return None


def _has_its_channels(adapter: Adapter, checkpoint: Checkpoint, record: Record, mark: str) -> bool:
    """Whether it was rewritten for this checkpoint already, or trained on it."""
    if adapter.channels is not None:
        if adapter.channels != mark:
            message = f"`qconvert adapt` has rewritten {adapter.name} for another checkpoint"
            raise QconvertError(message, "give the adapter as it was trained")
        return True
    base = open_named(adapter.settings.base_model_name_or_path)
    theirs = read_record(base.location) if base else None
    return bool(theirs and theirs.checksums and theirs.checksums == record.checksums)
