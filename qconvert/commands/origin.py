"""A report's `source`: the model that the checkpoint was made from, and its digest."""

from qconvert.checkpoint.fingerprint import source_of
from qconvert.checkpoint.read import Checkpoint
from qconvert.checkpoint.record import Record, Source


def described(source: Source) -> dict[str, str] | None:
    """The digest is the one in the record: a Hub commit, or the fingerprint of the weights."""
    digest = source.revision or source.fingerprint
    return {"model": source.model, "digest": digest} if digest else None


def origin_of(
    checkpoint: Checkpoint, record: Record | None, original: Checkpoint | None
) -> dict[str, str] | None:
    """With no original to name, the checkpoint is all that the report was made from."""
    recorded = record and described(record.source)
    return recorded or described(source_of(original or checkpoint))
