"""NVFP4: e2m1 values, an e4m3 scale for each 16, and a global divisor. Arguments are fp32."""

from dataclasses import replace

from qconvert.formats.base import Arguments, Format, Gemm, Grid, Product
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import E2M1, E4M3, divide, round_to, widen_e4m3
from qconvert.formats.weight import QuantizedWeight, largest_magnitudes, rows_at_once

NVFP4_GROUP = 16

WEIGHTS = Arguments("float", 4, "tensor_group", NVFP4_GROUP)
INPUTS = replace(WEIGHTS, dynamic=True)

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN_BIT = 8
# Keeps the product of two global scales, which kernels invert, far inside fp32's range.
_SMALLEST_RANGE = 2.0**-16
# The solver puts a group's largest value at each of these, about one step of its scale apart.
_PEAKS = (4.0, 4.4, 4.8, 5.25, 5.7, 6.2, 6.8)
# It moves weights beyond their first range. That is free in floating point.
_HEADROOM = 2.0


class Nvfp4(Format):
    name, code_dtype, scale_dtype, largest_code = "nvfp4", "U8", "F8_E4M3", E2M1.largest
    codes_per_byte, block, column_multiple = 2, (1, NVFP4_GROUP), NVFP4_GROUP
    element = E2M1
    has_global_scale = gains_from_smoothing = searches_scales = True

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        is_other = inputs and replace(inputs, dynamic=True, reordered=False) != INPUTS
        if weights != WEIGHTS or is_other:
            return None
        return "nvfp4" if inputs else "nvfp4a16"

    def snap(self, x: Tensor) -> Tensor:
        return round_to(x, E2M1)

    def to_codes(self, x: Tensor) -> Tensor:
        return pack(self.snap(x))

    def divisor(self, amax: float) -> float:
        return E4M3.largest * E2M1.largest / max(amax, _SMALLEST_RANGE) if amax > 0 else 1.0

    def encode(self, weight: Tensor, how: Arguments, divisor: Tensor | None) -> QuantizedWeight:
        assert divisor is not None
        groups = weight.unflatten(1, (-1, NVFP4_GROUP))
        scale = _block_scale(divide(groups.abs().amax(2, keepdim=True), E2M1.largest) * divisor)
        codes = self.to_codes((groups / (scale / divisor)).flatten(1))
        return QuantizedWeight(self, codes, scale.squeeze(2).to(torch.float8_e4m3fn), divisor)

    def decode(self, weight: QuantizedWeight) -> Tensor:
        assert weight.global_scale is not None
        return _undivided(weight) / weight.global_scale

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        assert divisor is not None
        return apply_scales(*round_input(x, divisor)).div_(divisor)

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        assert weight.global_scale is not None and weight.input_global_scale is not None
        rounded = apply_scales(*round_input(x, weight.input_global_scale))
        alpha = weight.input_global_scale.reciprocal() * weight.global_scale.reciprocal()
        # Rounding saturates, which would hide an infinity.
        alpha = torch.where(x.abs().amax(1, keepdim=True).isfinite(), alpha, torch.nan)
        return lambda piece: (rounded @ _undivided(piece).T).mul_(alpha)

    def grid(self, weight: Tensor, column_cost: Tensor, how: Arguments) -> Grid:
        largest = largest_magnitudes(weight, 1, 2).tolist()
        divisors = weight.new_tensor([self.divisor(x * _HEADROOM) for x in largest])
        by_row = divisors[:, None].expand(weight.shape[:2]).reshape(-1, 1)
        peaks = weight.new_tensor(_PEAKS)[:, None]

        def scales(tiles: Tensor, rows: Tensor, _: Tensor) -> Tensor:
            divisor = by_row[rows[:, :1, None]]
            wanted = tiles.abs().amax(1)[:, None, None] * (divisor / peaks)
            return _block_scale(wanted).div_(divisor)

        def store(codes: Tensor, chosen: Tensor) -> QuantizedWeight:
            packed = [pack(x) for x in codes.split(rows_at_once(codes))]
            scale = _block_scale(chosen * by_row).to(torch.float8_e4m3fn)
            return QuantizedWeight(self, torch.cat(packed), scale, divisors)

        return Grid(self.snap, scales, store, element=self.element)

    def noise(self, squared: Tensor, cost: Tensor) -> Tensor:
        # e2m1 steps by a twelfth of the peak at first, and a smaller value is lost whole. Further
        # up the error is relative. The peak itself has only the error of the e4m3 scale.
        share = squared / (squared.amax(-1, keepdim=True) + 1e-20)
        relative = 1 / (1 + share * 12**3) + 0.009 * (1 - share.square().square()) + 0.0007
        return ((squared * relative).flatten(-2) @ cost.flatten(-2)[..., None])[..., 0]


global_scale = Nvfp4().global_scale


def _block_scale(wanted: Tensor) -> Tensor:
    """Never zero, nor subnormal: Marlin would drop the block."""
    return round_to(wanted, E4M3).clamp_(min=E4M3.smallest_normal)


def _undivided(weight: QuantizedWeight) -> Tensor:
    return apply_scales(unpack(weight.codes), widen_e4m3(weight.scale))


def pack(values: Tensor) -> Tensor:
    """e2m1 values, two to a byte: the even column is the low nibble."""
    size = values.abs()
    # The index into MAGNITUDES: they step by 0.5 up to 2, by 1 up to 4, then by 2.
    index = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).to(torch.uint8)
    nibbles = index | (values < 0).to(torch.uint8) * _SIGN_BIT
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    """The e2m1 values `[N, K]` of packed codes, as fp32."""
    values = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)], device=packed.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    # Viewed as int64, one look-up fetches both of a byte's values.
    found = pairs.view(torch.int64).flatten().index_select(0, packed.flatten().int())
    return found.view(torch.float32).view(len(packed), -1)


def apply_scales(values: Tensor, scale: Tensor) -> Tensor:
    """Each value times its group's fp32 scale. Exact, and not yet divided by the global scale."""
    return (values.unflatten(1, (-1, NVFP4_GROUP)) * scale.unsqueeze(2)).flatten(1)


def round_input(x: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """e2m1 values `[M, K]` and e4m3 scales `[M, K / 16]`, both as fp32, as vLLM computes them."""
    groups = x.unflatten(1, (-1, NVFP4_GROUP))
    divisor = divisor[..., None]  # there may be one for each row
    scale = round_to(divisor * (groups.abs().amax(2, keepdim=True) * (1 / E2M1.largest)), E4M3)
    multiplier = torch.where(scale == 0, 0.0, (scale * divisor.reciprocal()).reciprocal())
    return round_to(groups * multiplier, E2M1).flatten(1), scale.squeeze(2)
