"""All that the reference's small files and headers tell about a checkpoint. Imports no torch."""

from collections.abc import Collection, Iterator

from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.contents import Contents
from qconvert.checks.pooling.files import check_pooling
from qconvert.checks.reference.config import check_config
from qconvert.checks.reference.processor_settings import check_processor
from qconvert.checks.reference.tokenizer_settings import check_tokenizer_files
from qconvert.checks.static.files import lost_code, missing_code
from qconvert.checks.static.generation_settings import check_generation
from qconvert.checks.static.inventory import check_against
from qconvert.checks.static.side_files import read_side_files
from qconvert.findings import Finding
from qconvert.models.lookup import takes_audio
from qconvert.models.sections import has_vision
from qconvert.servers.base import Release


def check_original(
    checkpoint: Checkpoint,
    reference: Checkpoint,
    contents: Contents | None,
    reported: Collection[str],
    server: Release,
) -> Iterator[Finding]:
    """`reported` are the places of the errors so far, which need not be said twice."""
    ours, theirs = read_side_files(checkpoint), read_side_files(reference)
    yield from (x for x in check_config(checkpoint, reference) if x.where not in reported)
    yield from (x for x in check_pooling(checkpoint, reference) if x.where not in reported)
    yield from check_against(checkpoint, reference, contents, reported)
    yield from check_tokenizer_files(ours, theirs, server)
    yield from check_generation(ours, theirs, server)
    if has_vision(reference.config) or takes_audio(reference):
        yield from (x for x in check_processor(ours, theirs) if x.where not in reported)
    yield from (lost_code(file, "error") for file in missing_code(ours) if theirs.has(file))
