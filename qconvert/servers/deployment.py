"""Where and how a checkpoint is to be served."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from qconvert.formats.base import Gemm
from qconvert.formats.schemes import Scheme
from qconvert.servers.base import Release, ServingKernel
from qconvert.servers.lookup import served_gemm, serving_kernel
from qconvert.targets.fleet import Member, fleet_name
from qconvert.targets.gpus import Target

# Audio is `covered` if the calibration data has some, or if the model takes none.
Audio = Literal["covered", "missing", "not served"]


@dataclass(frozen=True)
class Deployment:
    """`memory` is that of one card in bytes, where it is known.

    `may_keep_16_bit_kv` lets calibration take `fp8_kv` back.

    `fleet` is empty unless several GPUs must serve the checkpoint. `target` is then the first, and
    `memory` the least. A rule that depends on the GPU must be asked of each of the `members`.
    """

    target: Target
    server: Release
    tp: int
    fp8_kv: bool
    memory: int | None = None
    may_keep_16_bit_kv: bool = False
    audio: Audio = "covered"
    fleet: tuple[Member, ...] = ()
    is_float16: bool = False  # it is served so even on a GPU that has bfloat16

    @cached_property
    def members(self) -> tuple["Deployment", ...]:
        """One for each GPU."""
        return tuple(self.on([x]) for x in self.fleet) or (self,)

    @property
    def target_name(self) -> str:
        return fleet_name(self.fleet) or self.target.name

    def on(self, fleet: Sequence[Member]) -> "Deployment":
        memory = min((x.memory for x in fleet if x.memory), default=None)
        several = tuple(fleet) if len(fleet) > 1 else ()
        return replace(self, target=fleet[0].target, memory=memory, fleet=several)

    def kernel(self, scheme: Scheme, experts: bool) -> ServingKernel | None:
        kernel = serving_kernel(scheme, self.target, self.server, experts)
        return kernel.in_float16 or kernel if kernel and self.is_float16 else kernel

    def gemm(self, scheme: Scheme, experts: bool) -> Gemm:
        return served_gemm(scheme, self.target, self.server, experts)
