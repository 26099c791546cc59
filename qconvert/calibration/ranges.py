"""The largest activations seen, and the scales that follow from them."""

import json

import torch
from torch import Tensor

from qconvert.formats import nvfp4
from qconvert.formats.number_types import E4M3, weight_scale

# Unseen text goes beyond what calibration saw, and clipping costs far more than spare range does
# in a floating-point format. docs/benchmarks.md has the measurements.
KV_HEADROOM = 2.0
INPUT_HEADROOM = 2.0
_SMALLEST_KV_SCALE = 2.0**-24  # a loader may hold scales in fp16


class Ranges:
    """An observer for the runtime. A point is a linear's `input`, or attention's `q`, `k`, `v`."""

    def __init__(self) -> None:
        self._largest: dict[tuple[str, str], Tensor] = {}

    def __call__(self, module: str, point: str, values: Tensor) -> None:
        seen = torch.stack(values.aminmax()).abs().amax().float()
        self._largest[module, point] = seen.maximum(
            self._largest.get((module, point), seen).to(seen)
        )

    def to_bytes(self) -> bytes:
        return json.dumps([(*point, x.item()) for point, x in self._largest.items()]).encode()

    def add_bytes(self, stored: bytes) -> None:
        for module, point, largest in json.loads(stored):
            self(module, point, torch.tensor([largest]))

    def saw(self, module: str, point: str) -> bool:
        return (module, point) in self._largest

    def largest(self, module: str, point: str) -> float:
        return self._largest[module, point].item()

    def by_module(self) -> dict[str, float]:
        """The largest value at any of each module's points."""
        found: dict[str, float] = {}
        for (module, _), seen in self._largest.items():
            found[module] = max(seen.item(), found.get(module, 0.0))
        return found

    def kv_scale(self, attention: str, kind: str) -> Tensor:
        covered = torch.tensor([self.largest(attention, kind) * KV_HEADROOM])
        return weight_scale(covered, E4M3.largest).clamp(min=_SMALLEST_KV_SCALE)

    def input_global_scale(self, *linears: str) -> Tensor:
        """One NVFP4 scale for linears that share their input."""
        return nvfp4.global_scale(max(self.largest(x, "input") for x in linears) * INPUT_HEADROOM)
