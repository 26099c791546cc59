"""Where and how a checkpoint is to be served."""

from dataclasses import dataclass

from qconvert.servers.versions import NEWEST, Release
from qconvert.targets.gpus import Target


@dataclass(frozen=True)
class Deployment:
    """`memory` is that of one card in bytes, where it is known.

    `may_keep_16_bit_kv` lets calibration take `fp8_kv` back.
    """

    target: Target
    tp: int
    fp8_kv: bool
    per_head_kv: bool = False
    server: Release = NEWEST
    memory: int | None = None
    may_keep_16_bit_kv: bool = False
