"""fp8 (e4m3): weights scaled per channel or per block, and the KV cache. Arguments are fp32."""

from qconvert.formats.base import Arguments, Format, Gemm, Product, is_per_row, named
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import (
    E4M3,
    E4M3_FNUZ,
    Minifloat,
    divide,
    round_to,
    to_e4m3,
    widen_e4m3,
)
from qconvert.formats.weight import QuantizedWeight, rows_at_once

FP8_BLOCK = 128

PER_TENSOR = Arguments("float", 8, "tensor")
PER_CHANNEL = Arguments("float", 8, "channel")
PER_BLOCK = Arguments("float", 8, "block", block=(FP8_BLOCK, FP8_BLOCK))
PER_TOKEN = Arguments("float", 8, "token", dynamic=True)
PER_GROUP = Arguments("float", 8, "group", FP8_BLOCK, dynamic=True)

# The solver moves weights beyond their first range. That is free in floating point.
_HEADROOM = 1.1
_TRIED_SCALES = 8


class Fp8(Format):
    """Its relative noise is the same at any size, so smoothing gains nothing."""

    name, code_dtype, largest_code = "fp8", "F8_E4M3", E4M3.largest
    element = E4M3

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        if not is_per_row("float8", weights, inputs) or (inputs and not inputs.symmetric):
            return None
        is_tensor = weights.strategy == "tensor"
        if inputs is None:
            return named("fp8a16", tensor=is_tensor)
        return named("fp8", tensor=is_tensor, static=not inputs.dynamic, dynamic=inputs.dynamic)

    def snap(self, x: Tensor) -> Tensor:
        return round_to(x, E4M3)

    def to_codes(self, x: Tensor) -> Tensor:
        return to_e4m3(x)

    def widen(self, codes: Tensor) -> Tensor:
        return widen_e4m3(codes)

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        return torch.Tensor.mul_(*round_input(x))

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        codes, scale = round_input(x, input_type(gemm))
        return lambda piece: (codes @ widen_e4m3(piece.codes).T).mul_(piece.scale.T).mul_(scale)

    def solver_scales(self, weight: Tensor, column_cost: Tensor) -> Tensor:
        """Any scale in an octave covers a row: the best puts its costliest weights near codes."""
        steps = torch.arange(_TRIED_SCALES, device=weight.device) / _TRIED_SCALES
        shifts = _HEADROOM * 2**steps
        found = []
        for piece in weight.split(rows_at_once(weight), 1):
            tried = self.scales(piece.flatten(0, 1)).view(len(piece), -1, 1) * shifts
            errors = (self.snap(piece / x) * x - piece for x in tried.split(1, 2))
            losses = torch.cat([error.square_() @ column_cost[..., None] for error in errors], 2)
            found.append(tried.gather(2, losses.argmin(2, keepdim=True)))
        return torch.cat(found, 1).flatten(0, 1)


class Fp8Block(Fp8):
    """Its kernels scale inputs by group. `round_input`, by token, has as much noise."""

    name, block = "fp8-block", (FP8_BLOCK, FP8_BLOCK)

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        """vLLM groups the inputs by the block, whatever their strategy."""
        if weights != PER_BLOCK or (inputs and inputs.number != "float8"):
            return None
        return "fp8-block" if inputs else "fp8a16-block"

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        codes, scale = round_input_groups(x, input_type(gemm))
        rounded = codes * scale.repeat_interleave(FP8_BLOCK, 1)[:, : x.shape[1]]
        return lambda piece: rounded @ self.decode(piece).T

    def solver_scales(self, weight: Tensor, column_cost: Tensor) -> Tensor:
        return self.scales(weight.flatten(0, 1)) * _HEADROOM


def input_type(gemm: Gemm) -> Minifloat:
    """vLLM's fnuz weights are the stored ones halved, with doubled scales: only inputs differ."""
    return E4M3_FNUZ if gemm.endswith("-fnuz") else E4M3


def input_scale(amax: Tensor, kind: Minifloat = E4M3) -> Tensor:
    return divide(amax, kind.largest).clamp_(min=1 / (kind.largest * 512))


def round_input(x: Tensor, kind: Minifloat = E4M3) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, 1]`, as vLLM's default, compiled quantizer computes them."""
    scale = input_scale(x.abs().amax(1, keepdim=True), kind)
    return round_to(x * scale.reciprocal(), kind), scale


def round_input_groups(x: Tensor, kind: Minifloat = E4M3) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, ceil(K / 128)]`, for block-scaled weights."""
    columns = x.shape[1]
    groups = torch.nn.functional.pad(x, (0, -columns % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scale = divide(groups.abs().amax(2, keepdim=True).clamp_(min=1e-10), kind.largest)
    return round_to(groups / scale, kind).flatten(1)[:, :columns], scale.squeeze(2)


def through_cache(x: Tensor, scale: Tensor, kind: Minifloat = E4M3) -> Tensor:
    """What is read back after `x` is written to an fp8 cache."""
    return round_to(x / scale, kind).mul_(scale)
