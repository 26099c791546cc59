"""The tokenizer, templates and settings: those that are lost or broken come from the reference."""

import filecmp
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.json_files import write_at_once
from qconvert.checkpoint.location import Location, list_files
from qconvert.checkpoint.output.write import carried_files, copy_side_files
from qconvert.checkpoint.read import Checkpoint
from qconvert.checks.pooling.files import check_pooling
from qconvert.checks.reference.processor_settings import check_processor
from qconvert.checks.reference.tokenizer_settings import check_tokenizer_files
from qconvert.checks.static.files import check_files
from qconvert.checks.static.generation_settings import check_generation, check_generation_file
from qconvert.checks.static.side_files import TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, read_side_files
from qconvert.repairs.state import RepairState
from qconvert.servers.base import Release

# Any of them can add a token.
_OF_TOKENIZER = {TOKENIZER, TOKENIZER_CONFIG, "added_tokens.json", "special_tokens_map.json"}


def restore_files(state: RepairState, reference: Checkpoint, folder: Path, server: Release) -> None:
    """`folder` holds the checkpoint's own. The reference's card would describe another model."""
    theirs = [file for file in carried_files(reference) if file != "README.md"]
    if lost := [file for file in theirs if not (folder / file).exists()]:
        copy_side_files(reference, folder, lost)
        state.changed.append(f"copied lost files from the reference: {', '.join(lost)}")
    replaced = []
    for _ in range(2):  # a file that cannot be read keeps the others from being compared
        broken = _broken_files(state.checkpoint, reference, folder, server)
        replaced += _replace(broken, reference, theirs, folder)
    if replaced:
        state.changed.append(f"replaced broken files by the reference's: {', '.join(replaced)}")


def _replace(broken: set[str], reference: Checkpoint, theirs: list[str], folder: Path) -> list[str]:
    if broken & _OF_TOKENIZER:
        broken |= _OF_TOKENIZER
    replaced = [
        file
        for file in theirs
        if file in broken and not filecmp.cmp(reference.location.path(file), folder / file, False)
    ]
    copy_side_files(reference, folder, replaced)
    if TOKENIZER in broken and TOKENIZER_CONFIG in theirs:
        for file in _OF_TOKENIZER - {*theirs}:
            (folder / file).unlink(missing_ok=True)
    is_elsewhere = TEMPLATE in broken and TEMPLATE not in theirs
    if templates := is_elsewhere and read_side_files(reference).templates:
        write_at_once(folder / TEMPLATE, next(iter(templates.values())).encode())
        replaced.append(TEMPLATE)
    return replaced


def _broken_files(
    checkpoint: Checkpoint, reference: Checkpoint, folder: Path, server: Release
) -> set[str]:
    location = Location(checkpoint.name, folder, list_files(folder))
    ours, theirs = map(read_side_files, (replace(checkpoint, location=location), reference))
    faults = [*check_files(ours), *check_generation_file(ours, server)]
    for check in (check_tokenizer_files, check_generation):
        faults += check(ours, theirs, server)
    faults += check_processor(ours, theirs)
    faults += check_pooling(ours.checkpoint, reference)
    return {x.where.partition(":")[0] for x in faults if x.severity == "error"}
