"""int8: weights scaled per output channel, inputs per token. All arguments are fp32."""

from qconvert.formats.base import Arguments, Format, Gemm, Product, is_per_row, named
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import INT8_LARGEST, divide
from qconvert.formats.weight import QuantizedWeight

PER_TENSOR = Arguments("int", 8, "tensor")
PER_CHANNEL = Arguments("int", 8, "channel")
PER_TOKEN = Arguments("int", 8, "token", dynamic=True)

# 128 x 128 x 1024 = 2^24: sums of this many int8 products are exact in fp32.
EXACT_TERMS = 1024
_LOWEST, _HIGHEST = -128, 127  # of inputs


class Int8(Format):
    name, code_dtype, largest_code = "int8", "I8", INT8_LARGEST
    weight_only = "int-weight-only"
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

    def round_static(self, x: Tensor, scale: float, zero_point: int) -> Tensor:
        low, high = _LOWEST - zero_point, _HIGHEST - zero_point
        return divide(x, scale).round_().clamp_(low, high).mul_(scale)

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        codes, scale = round_input(x)
        return lambda piece: _exact_sums(codes, piece.codes).mul_(piece.scale.T).mul_(scale)


def round_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, 1]`, as vLLM computes them: a zero row has scale 0."""
    amax = x.abs().amax(1, keepdim=True)
    multiplier = torch.where(amax > 0, amax.new_tensor(INT8_LARGEST) / amax, 0.0)
    return (x * multiplier).round_().clamp_(_LOWEST, _HIGHEST), divide(amax, INT8_LARGEST)


def round_asymmetric(x: Tensor) -> Tensor:
    """The values that a kernel takes `x` for, with a scale and a zero point for each token."""
    low, high = torch.aminmax(x, dim=-1, keepdim=True)
    scale = divide(high - low, _HIGHEST - _LOWEST)
    zero_point = (_LOWEST - low / scale).round_()
    codes = ((x / scale).round_() + zero_point).clamp_(_LOWEST, _HIGHEST)
    return torch.where(scale == 0, x, (codes - zero_point) * scale)


def static_range(low: float, high: float) -> tuple[float, int]:
    """The scale and the zero point under which the codes span these values, and zero."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = (high - low) / (_HIGHEST - _LOWEST) or 1.0
    return scale, round(_LOWEST - low / scale)


def _exact_sums(x_codes: Tensor, weight_codes: Tensor) -> Tensor:
    """int8 products summed as an int32 accumulator would, then converted to fp32."""
    parts = zip(x_codes.split(EXACT_TERMS, 1), weight_codes.split(EXACT_TERMS, 1), strict=True)
    sums = [a @ b.float().T for a, b in parts]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum(0, dtype=torch.float64).float()
