"""Where and how a checkpoint is to be served."""

from dataclasses import dataclass
from typing import Literal

from qconvert.formats.base import Gemm
from qconvert.formats.schemes import Scheme
from qconvert.servers.base import Release, ServingKernel
from qconvert.servers.lookup import served_gemm, serving_kernel
from qconvert.targets.gpus import Target

# Audio is `covered` if the calibration data has some, or if the model takes none.
Audio = Literal["covered", "missing", "not served"]


@dataclass(frozen=True)
class Deployment:
    """`memory` is that of one card in bytes, where it is known.

    `may_keep_16_bit_kv` lets calibration take `fp8_kv` back.
    """

    target: Target
    server: Release
    tp: int
    fp8_kv: bool
    per_head_kv: bool = False
    memory: int | None = None
    may_keep_16_bit_kv: bool = False
    audio: Audio = "covered"

    def kernel(self, scheme: Scheme, experts: bool) -> ServingKernel | None:
        return serving_kernel(scheme, self.target, self.server, experts)

    def gemm(self, scheme: Scheme, experts: bool) -> Gemm:
        return served_gemm(scheme, self.target, self.server, experts)
