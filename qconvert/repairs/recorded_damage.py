"""Damage that only the old record or index shows. A copy gets new ones, which would hide it."""

from qconvert.checkpoint.json_files import loosely
from qconvert.checkpoint.record import Record
from qconvert.checks.static.shards import check_checksums, check_shards
from qconvert.findings import Finding
from qconvert.models.completeness import check_complete
from qconvert.repairs.state import RepairState


def hidden_damage(state: RepairState, record: Record | None, has_reference: bool) -> list[Finding]:
    checkpoint, layout = state.checkpoint, state.layout
    # The copy's own checks find these again. Scales and leftovers are repaired, or found too.
    found_again = {x.where for x in check_complete(state.view, layout)}

    def is_lost_for_good(name: str) -> bool:
        is_restored = has_reference and layout.is_multimodal(name)
        is_there = name in checkpoint.specs or name in found_again
        return name.endswith((".weight", ".bias")) and not (is_there or is_restored)

    faults = (x for x in check_shards(checkpoint.stored) if x.severity == "error")
    lost = [x for x in faults if x.code == "index-mismatch" and is_lost_for_good(x.where)]
    return [*check_checksums(checkpoint.stored, record), *lost]


def is_failure_open(record: Record | None, no_verify: bool, was_compared: bool) -> bool:
    """Whether the checkpoint failed when it was run, and its copy was not put to the same test."""
    if not record or record.verdict != "fail" or not isinstance(record.report, dict):
        return False
    was_run = bool(loosely(record.report, "execution", dict).get("device"))
    return was_run and (no_verify or (bool(record.report.get("reference")) and not was_compared))
