"""int8: weights scaled per output channel, inputs per token. All arguments are fp32."""

from qconvert.formats.base import Arguments, Format, Gemm, Product, is_per_row, named
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import INT8_CODES, INT8_LARGEST, divide
from qconvert.formats.weight import QuantizedWeight

PER_TENSOR = Arguments("int", 8, "tensor")
PER_CHANNEL = Arguments("int", 8, "channel")
PER_TOKEN = Arguments("int", 8, "token", dynamic=True)

# 128 x 128 x 1024 = 2^24: sums of this many int8 products are exact in fp32.
EXACT_TERMS = 1024
LOWEST_INPUT, HIGHEST_INPUT = -128, 127


class Int8(Format):
    name, code_dtype, largest_code = "int8", "I8", INT8_LARGEST
    element, weight_only = INT8_CODES, "int-weight-only"
    gains_from_smoothing = True

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        if not (inputs and is_per_row("int8", weights, inputs)):
            return None
        is_tensor = weights.strategy == "tensor"
        return named("int8", tensor=is_tensor, static=not inputs.dynamic, asym=not inputs.symmetric)

    def snap(self, x: Tensor) -> Tensor:
        return x.round_().clamp_(-INT8_LARGEST, INT8_LARGEST)

    def to_codes(self, x: Tensor) -> Tensor:
        return self.snap(x).to(torch.int8)

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        return torch.Tensor.mul_(*round_input(x))

    def static_codes(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x / scale).round_().add_(zero_point).clamp_(LOWEST_INPUT, HIGHEST_INPUT)

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        codes, scale = round_input(x)
        return lambda piece: _exact_sums(codes, piece.codes).mul_(piece.scale.T).mul_(scale)


def round_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, 1]`, as vLLM computes them: a zero row has scale 0."""
    amax = x.abs().amax(1, keepdim=True)
    multiplier = torch.where(amax > 0, amax.new_tensor(INT8_LARGEST) / amax, 0.0)
    return (x * multiplier).round_().clamp_(LOWEST_INPUT, HIGHEST_INPUT), divide(amax, INT8_LARGEST)


def asymmetric_scale(x: Tensor) -> tuple[Tensor, Tensor]:
    """A scale and a zero point for each token. The range of equal values is widened to zero."""
    low, high = torch.aminmax(x, dim=-1, keepdim=True)
    is_flat = low == high
    low, high = low.where(~is_flat, low.clamp(max=0)), high.where(~is_flat, high.clamp(min=0))
    scale = divide(high - low, HIGHEST_INPUT - LOWEST_INPUT)
    scale = torch.where(scale == 0, 1.0, scale)
    return scale, (LOWEST_INPUT - low / scale).round_()


def static_range(low: float, high: float) -> tuple[float, int]:
    """The scale and the zero point under which the codes span these values, and zero."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = (high - low) / (HIGHEST_INPUT - LOWEST_INPUT) or 1.0
    return scale, round(LOWEST_INPUT - low / scale)


def _exact_sums(x_codes: Tensor, weight_codes: Tensor) -> Tensor:
    """int8 products summed as an int32 accumulator would, then converted to fp32."""
    parts = zip(x_codes.split(EXACT_TERMS, 1), weight_codes.split(EXACT_TERMS, 1), strict=True)
    sums = [a @ b.float().T for a, b in parts]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum(0, dtype=torch.float64).float()
