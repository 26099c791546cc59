"""Finds the original model that a checkpoint is compared with."""

from pathlib import Path

from qconvert.checkpoint.fp8_source import is_decoded
from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record
from qconvert.checks.contents import Contents
from qconvert.errors import QconvertError
from qconvert.findings import Finding
from qconvert.layout.model import Layout
from qconvert.planning.original import read_original
from qconvert.reports.text import size

_UNASKED_DOWNLOAD_BYTES = 10**9


class NoReference(Exception):
    """There is none to be had without asking. Says what to pass."""


def find_reference(given: str | Path | None, record: Record | None) -> Checkpoint:
    if given is not None:
        return open_checkpoint(given)
    if record is None or not record.has_original:
        raise NoReference("pass --reference with the original model, or --no-reference")
    try:
        reference = open_checkpoint(str(record.source))
    except QconvertError as error:
        raise NoReference(f"{error.message}; pass --reference") from error
    if reference.bytes_to_download > _UNASKED_DOWNLOAD_BYTES:
        download = size(reference.bytes_to_download)
        raise NoReference(f"it is a download of {download}; pass --reference {record.source}")
    return reference


def as_reference(opened: Checkpoint, contents: Contents) -> tuple[Checkpoint, list[Finding]]:
    """The view that the checkpoint is compared with, and what to say about it."""
    reference, layout = read_original(opened)
    check_same_model(reference, layout, contents.layout)
    if not is_decoded(reference):
        return reference, []
    if reference.location.root == contents.checkpoint.location.root:
        raise QconvertError(
            f"the reference {reference.name} is already quantized: it is the checkpoint itself",
            "pass the original model as --reference, or --no-reference",
        )
    message = "the reference is itself in fp8: KL is measured from it, not from a 16-bit model"
    fix = "if the model has a 16-bit release, use that"
    return reference, [Finding("source-quantized", "warning", reference.name, message, fix)]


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
            raise QconvertError(
                f"the reference {reference.name} is another model ({what}: {theirs[what]}, "
                f"and {ours[what]} in the checkpoint)",
                "pass the model that the checkpoint was made from as --reference",
            )


def another_model(reference_name: str, why: str) -> QconvertError:
    return QconvertError(
        f"the reference {reference_name} is another model ({why})",
        "pass the model that the checkpoint was made from as --reference",
    )
