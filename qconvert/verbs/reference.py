"""Finds the original model that a checkpoint is compared with."""

from pathlib import Path

from qconvert.checkpoint.read import Checkpoint, open_checkpoint
from qconvert.checkpoint.record import Record
from qconvert.checks.contents import Contents
from qconvert.errors import QconvertError
from qconvert.planning.plan import original_layout
from qconvert.reports.text import size

_UNASKED_DOWNLOAD_BYTES = 10**9


class NoReference(Exception):
    """There is none to be had without asking. Says what to pass."""


def find_reference(given: str | Path | None, record: Record | None) -> Checkpoint:
    if given is not None:
        return open_checkpoint(given)
    if record is None:
        raise NoReference("pass --reference with the original model, or --no-reference")
    try:
        reference = open_checkpoint(str(record.source))
    except QconvertError as error:
        raise NoReference(f"{error.message}; pass --reference") from error
    if reference.bytes_to_download > _UNASKED_DOWNLOAD_BYTES:
        download = size(reference.bytes_to_download)
        raise NoReference(f"it is a download of {download}; pass --reference {record.source}")
    return reference


def check_same_model(reference: Checkpoint, contents: Contents) -> None:
    original, layout = original_layout(reference), contents.layout
    pairs = {
        "layers": (original.layers, layout.layers),
        "hidden size": (original.hidden, layout.hidden),
        "attention heads": (original.heads, layout.heads),
        "vocabulary": (
            reference.config.get("vocab_size"),
            contents.checkpoint.config.get("vocab_size"),
        ),
        "linear layers": (len(original.linears), len(layout.linears)),
    }
    for what, (theirs, ours) in pairs.items():
        if theirs != ours:
            raise QconvertError(
                f"the reference {reference.name} is another model ({what}: {theirs}, "
                f"and {ours} in the checkpoint)",
                "pass the model that the checkpoint was made from as --reference",
            )
