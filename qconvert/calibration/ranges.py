"""The largest activations seen, and the scales that follow from them."""

import json

import torch
from torch import Tensor

from qconvert.formats import int8, nvfp4
from qconvert.formats.number_types import E4M3, weight_scale
from qconvert.formats.schemes import Scheme

# Unseen text goes beyond what calibration saw, and clipping costs far more than spare range does
# in a floating-point format. docs/benchmarks.md has the measurements.
KV_HEADROOM = 2.0
INPUT_HEADROOM = 2.0
_SMALLEST_KV_SCALE = 2.0**-24  # a loader may hold scales in fp16


class Ranges:
    """An observer for the runtime. A point is a linear's `input`, or attention's `q`, `k`, `v`."""

    def __init__(self) -> None:
        self._reach: dict[tuple[str, str], Tensor] = {}  # below zero, and above it
        self._by_head: dict[tuple[str, str], Tensor] = {}

    def __call__(self, module: str, point: str, values: Tensor) -> None:
        if point in ("q", "k", "v") and values.ndim == 4:  # [batch, heads, tokens, head size]
            _widen(self._by_head, (module, point), values.abs().amax((0, 2, 3)).float())
        low, high = values.aminmax()
        _widen(self._reach, (module, point), torch.stack([-low, high]).float())

    def add(self, other: "Ranges") -> None:
        for own, theirs in ((self._reach, other._reach), (self._by_head, other._by_head)):
            for point, values in theirs.items():
                _widen(own, point, values)

    def to_host(self) -> None:
        """In one copy: to read each number from a GPU would make the host wait each time."""
        if self._reach:
            on_host = torch.stack(list(self._reach.values())).cpu()
            self._reach = dict(zip(self._reach, on_host, strict=True))

    def to_bytes(self) -> bytes:
        return json.dumps([(*point, self.largest(*point)) for point in self._reach]).encode()

    def add_bytes(self, stored: bytes) -> None:
        for module, point, largest in json.loads(stored):
            self(module, point, torch.tensor([-largest, largest]))

    def saw(self, module: str, point: str) -> bool:
        return (module, point) in self._reach

    def largest(self, module: str, point: str) -> float:
        return self._reach[module, point].max().abs().item()

    def by_module(self) -> dict[str, float]:
        """The largest value at any of each module's points."""
        found: dict[str, float] = {}
        for module, point in self._reach:
            found[module] = max(self.largest(module, point), found.get(module, 0.0))
        return found

    def kv_scale(self, attention: str, kind: str, grid: float | None = None) -> Tensor:
        """With a `grid`, it is raised to that times a power of two."""
        scale = _cache_scale(torch.tensor([self.largest(attention, kind)]))
        return scale if grid is None else grid * (scale / grid).log2().ceil().exp2()

    def head_scales(self, attention: str, kind: str) -> Tensor:
        """`[heads, 1, 1]`, as compressed-tensors stores them."""
        return _cache_scale(self._by_head[attention, kind].cpu()).view(-1, 1, 1)

    def input_global_scale(self, *linears: str) -> Tensor:
        """One NVFP4 scale for linears that share their input."""
        return nvfp4.global_scale(max(self.largest(x, "input") for x in linears) * INPUT_HEADROOM)

    def input_scales(self, scheme: Scheme, *linears: str) -> dict[str, Tensor]:
        """By suffix, what a scheme stores for the input of linears that share its scale."""
        if scheme.has_input_scale:
            return {"input_global_scale": self.input_global_scale(*linears)}
        if not scheme.static_inputs:
            return {}
        below, above = torch.stack([self._reach[x, "input"].cpu() for x in linears]).amax(0)
        if scheme.asymmetric_inputs:
            scale, zero_point = int8.static_range(-below.item(), above.item())
            zero_points = torch.tensor([zero_point], dtype=torch.int8)
            return {"input_scale": torch.tensor([scale]), "input_zero_point": zero_points}
        # Integers get no headroom: their steps are even, so it would coarsen every value.
        covered = max(below, above).item() * (1 if scheme.integer_inputs else INPUT_HEADROOM)
        return {"input_scale": torch.tensor([scheme.format.tensor_scale(covered)])}


def _widen(table: dict[tuple[str, str], Tensor], point: tuple[str, str], seen: Tensor) -> None:
    table[point] = seen.maximum(table[point].to(seen)) if point in table else seen


def _cache_scale(largest: Tensor) -> Tensor:
    return weight_scale(largest * KV_HEADROOM, E4M3.largest).clamp(min=_SMALLEST_KV_SCALE)
