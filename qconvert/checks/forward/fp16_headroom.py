"""How far each block's largest value is from overflowing float16."""

from collections.abc import Iterator

from qconvert import rules
from qconvert.calibration.ranges import Ranges
from qconvert.findings import Finding, Severity
from qconvert.models.names import block_of

_FLOAT16_LARGEST = 65504.0


def fp16_headroom(peaks: Ranges) -> dict[str, float]:
    """By block: float16's largest value over the largest input, q, k, v or output seen in it."""
    headroom: dict[str, float] = {}
    for module, largest in peaks.by_module().items():
        if 0 < largest < float("inf"):
            block, room = block_of(module), _FLOAT16_LARGEST / largest
            headroom[block] = min(room, headroom.get(block, room))
    return headroom


def check_headroom(headroom: dict[str, float], server_allows_fp16: bool) -> Iterator[Finding]:
    severity: Severity = "warning" if server_allows_fp16 else "note"
    for block, room in headroom.items():
        if room < 1:
            message = (
                f"values in {block} reach {_FLOAT16_LARGEST / room:.3g}, and float16 ends at "
                f"{_FLOAT16_LARGEST:.0f}"
            )
            yield rules.finding("fp16-overflow", block, message, severity=severity)
