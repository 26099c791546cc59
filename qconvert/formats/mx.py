"""MXFP4 and MXFP8: e2m1 or e4m3 values, and a power of two for each 32. Arguments are fp32.

A scale is held as e8m0: the byte of its fp32 exponent. 255 is NaN.
"""

from dataclasses import replace

from qconvert.formats.base import Arguments, Format, Gemm, Grid, Product
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import E2M1, E4M3, Minifloat, round_to, to_e4m3, widen_e4m3
from qconvert.formats.nvfp4 import pack, unpack
from qconvert.formats.weight import QuantizedWeight, rows_at_once

MX_GROUP = 32
E8M0_NAN = 255

FP4_WEIGHTS, FP8_WEIGHTS = (Arguments("float", bits, "group", MX_GROUP) for bits in (4, 8))
FP4_INPUTS, FP8_INPUTS = (replace(x, dynamic=True) for x in (FP4_WEIGHTS, FP8_WEIGHTS))

# Besides `mxfp4`: AMD's kernels choose an input's scale as that of a weight is chosen, and some
# kernels of experts round their inputs to MXFP8.
AMD_FP4, FP4_BY_FP8 = "mxfp4-amd", "mxfp4-mxfp8"

# Added to a group's largest magnitude, each carries into the exponent where the scale must double.
# For weights that is from 1.75, as in compressed-tensors: in e2m1, values from 6 to 7 are clipped.
NEAREST_CARRY = 1 << 21
COVERING_CARRY = {E2M1: (1 << 22) - 1, E4M3: (1 << 21) - 1}  # just above 1.5 and 1.75
LARGEST_EXPONENT = {E2M1: 2, E4M3: 8}


class Mx(Format):
    scale_dtype, block, column_multiple = "U8", (1, MX_GROUP), MX_GROUP
    searches_scales = True
    element: Minifloat
    weights: Arguments

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        is_other = inputs and replace(inputs, reordered=False) != replace(weights, dynamic=True)
        if weights != self.weights or is_other:
            return None
        return self.name if inputs else f"{self.name}a16"

    def snap(self, x: Tensor) -> Tensor:
        return round_to(x, self.element)

    def encode(self, weight: Tensor, how: Arguments, divisor: Tensor | None) -> QuantizedWeight:
        groups = weight.unflatten(1, (-1, MX_GROUP))
        scale = exponents(groups.abs().amax(2, keepdim=True), self.element, NEAREST_CARRY)
        codes = self.to_codes((groups / widen_e8m0(scale)).flatten(1))
        return QuantizedWeight(self, codes, scale.squeeze(2))

    def decode(self, weight: QuantizedWeight) -> Tensor:
        return apply_scales(self.widen(weight.codes), weight.scale)

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        return apply_scales(*round_input(x, self.name))

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        rounded = apply_scales(*round_input(x, gemm))
        rounded = torch.where(x.isfinite(), rounded, x)  # saturating would hide an infinity
        return lambda piece: rounded @ self.decode(piece).T

    def grid(self, weight: Tensor, column_cost: Tensor, how: Arguments) -> Grid:
        """The least scale that clips nothing is tried, and half of it."""
        tries = weight.new_tensor([1.0, 0.5])[:, None]

        def scales(tiles: Tensor, *_: Tensor) -> Tensor:
            amax = tiles.abs().amax(1)[:, None, None]
            covering = exponents(amax, self.element, COVERING_CARRY[self.element])
            return widen_e8m0(covering.clamp_(min=2)) * tries

        def store(codes: Tensor, chosen: Tensor) -> QuantizedWeight:
            pieces = codes.split(rows_at_once(codes))
            scale = (chosen.view(torch.int32) >> 23).to(torch.uint8)
            return QuantizedWeight(self, torch.cat([self.to_codes(x) for x in pieces]), scale)

        return Grid(self.snap, scales, store, element=self.element)


class Mxfp4(Mx):
    name, code_dtype, largest_code, codes_per_byte = "mxfp4", "U8", E2M1.largest, 2
    element, weights, gains_from_smoothing = E2M1, FP4_WEIGHTS, True

    def to_codes(self, x: Tensor) -> Tensor:
        return pack(self.snap(x))

    def widen(self, codes: Tensor) -> Tensor:
        return unpack(codes)

    def noise(self, squared: Tensor, cost: Tensor) -> Tensor:
        # As in NVFP4, but the peak falls anywhere from 3.5 to 7: the first step is about a tenth
        # of it, and it is rounded as coarsely as the rest.
        share = squared / (squared.amax(-1, keepdim=True) + 1e-20)
        relative = 1 / (1 + share * 12 * 10**2) + 0.009
        return ((squared * relative).flatten(-2) @ cost.flatten(-2)[..., None])[..., 0]


class Mxfp8(Mx):
    """Its relative noise is the same at any size, so smoothing gains nothing."""

    name, code_dtype, largest_code = "mxfp8", "F8_E4M3", E4M3.largest
    element, weights = E4M3, FP8_WEIGHTS

    def to_codes(self, x: Tensor) -> Tensor:
        return to_e4m3(x)

    def widen(self, codes: Tensor) -> Tensor:
        return widen_e4m3(codes)


def exponents(amax: Tensor, element: Minifloat, carry: int) -> Tensor:
    """The e8m0 scales of groups. Never 0: that one is subnormal in fp32, and GPUs flush it."""
    exponent = ((amax.view(torch.int32) + carry) >> 23) - LARGEST_EXPONENT[element]
    return exponent.clamp_(min=1).to(torch.uint8)


def widen_e8m0(scale: Tensor) -> Tensor:
    bits = (scale.int() << 23).clamp_(min=1 << 22)  # the subnormal 2^-127
    return torch.where(scale == E8M0_NAN, torch.nan, bits.view(torch.float32))


def apply_scales(values: Tensor, scale: Tensor) -> Tensor:
    """Each fp32 value times its group's e8m0 scale, which is exact."""
    return (values.unflatten(1, (-1, MX_GROUP)) * widen_e8m0(scale).unsqueeze(2)).flatten(1)


def input_rule(gemm: Gemm) -> tuple[Minifloat, int]:
    """The type of the input's values, and the carry by which their scales are chosen."""
    element = E4M3 if gemm in (Mxfp8.name, FP4_BY_FP8) else E2M1
    return element, NEAREST_CARRY if gemm == AMD_FP4 else COVERING_CARRY[element]


def round_input(x: Tensor, gemm: Gemm) -> tuple[Tensor, Tensor]:
    """Values `[M, K]` as fp32, and e8m0 scales `[M, K / 32]`.

    FlashInfer and vLLM take the least scale under which nothing is clipped.
    """
    element, carry = input_rule(gemm)
    groups = x.unflatten(1, (-1, MX_GROUP))
    scale = exponents(groups.abs().amax(2, keepdim=True), element, carry)
    return round_to(groups / widen_e8m0(scale), element).flatten(1), scale.squeeze(2)
