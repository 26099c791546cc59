"""Every stored weight is finite, including rows that no probe would reach."""

from collections.abc import Iterator

import numpy as np

from qconvert import rules
from qconvert.checkpoint.floats import SCALE_SUFFIXES
from qconvert.checkpoint.read import Checkpoint
from qconvert.findings import Finding
from qconvert.progress import progress

_PIECE_BYTES = 1 << 22

# By type: the integer of its width, its bits without the sign, and the least that is not finite.
_NOT_FINITE = {
    "F8_E4M3": (np.uint8, 0x7F, 0x7F),
    "F8_E5M2": (np.uint8, 0x7F, 0x7C),
    "F16": (np.uint16, 0x7FFF, 0x7C00),
    "BF16": (np.uint16, 0x7FFF, 0x7F80),
    "F32": (np.uint32, 0x7FFFFFFF, 0x7F800000),
}


def check_weights(checkpoint: Checkpoint) -> Iterator[Finding]:
    specs = {
        name: spec
        for name, spec in checkpoint.specs.items()
        if spec.dtype in _NOT_FINITE and not name.endswith(SCALE_SUFFIXES)
    }
    with progress("Scanning weights", sum(spec.nbytes for spec in specs.values())) as advance:
        for name, spec in specs.items():
            integer, magnitude, least = _NOT_FINITE[spec.dtype]
            least += spec.is_bound and spec.dtype != "F8_E4M3"  # then only NaN counts
            starts = range(0, spec.nbytes, _PIECE_BYTES)
            pieces = (checkpoint.read(name, start, _PIECE_BYTES).view(integer) for start in starts)
            if bad := sum(np.count_nonzero(piece & magnitude >= least) for piece in pieces):
                message = f"{name} holds NaN or infinity ({bad} of {spec.size} values)"
                yield rules.finding("weight-not-finite", name, message)
            advance(spec.nbytes)
