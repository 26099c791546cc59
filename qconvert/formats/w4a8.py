"""int4 weights, held as in packed_int.py, whose kernels round their inputs to int8 or to e4m3.

A file has the codes in words, or one to a byte. Other classes load each, so they are two formats.
"""

from dataclasses import replace

from qconvert.formats import fp8, int8
from qconvert.formats.base import Arguments, Format, Gemm, Product, named
from qconvert.formats.lazy_torch import Tensor, torch
from qconvert.formats.number_types import E4M3, round_to
from qconvert.formats.packed_int import PackedInt
from qconvert.formats.weight import QuantizedWeight

_LOWEST_CODE = 8  # its size: CUTLASS leaves that much room above a scale


class W4a8(PackedInt):
    """`of_inputs` is the format whose rounding its inputs get."""

    name, prefix, largest_code = "w4a8", "w4a8", int8.Int8.largest_code
    of_inputs: Format = int8.Int8()
    usual_inputs = int8.PER_TOKEN

    def takes(self, weights: Arguments, inputs: Arguments) -> bool:
        return inputs == self.usual_inputs

    def scheme_name(self, weights: Arguments, inputs: Arguments | None) -> str | None:
        is_int4 = weights.number == "int4" and weights.strategy in ("channel", "group")
        if not (is_int4 and inputs and self.takes(weights, inputs)):
            return None
        return named(
            f"{self.prefix}-{f'g{weights.group}' if weights.group else 'channel'}",
            asym=not weights.symmetric,
            actorder=weights.reordered,
            static=not inputs.dynamic,
            unpacked=not self.is_packed_in_words,
        )

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        return self.of_inputs.round_input(x, divisor)

    def static_codes(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return self.of_inputs.static_codes(x, scale, zero_point)


class UnpackedW4a8(W4a8):
    """Only torch's kernel for CPUs runs it. That gives each token a zero point, asked or not."""

    name, is_packed_in_words = "w4a8-unpacked", False

    def takes(self, weights: Arguments, inputs: Arguments) -> bool:
        is_plain = weights.symmetric and not weights.reordered
        return is_plain and replace(inputs, symmetric=True) == self.usual_inputs

    def round_input(self, x: Tensor, divisor: Tensor | None) -> Tensor:
        scale, zero_point = int8.asymmetric_scale(torch.nn.functional.pad(x, (0, 1)))  # spans 0
        return self.static_codes(x, scale, zero_point).sub_(zero_point).mul_(scale)


class W4afp8(W4a8):
    name, prefix, largest_code = "w4afp8", "w4afp8", E4M3.largest
    of_inputs, usual_inputs = fp8.Fp8(), fp8.PER_TOKEN

    def takes(self, weights: Arguments, inputs: Arguments) -> bool:
        return weights.symmetric and inputs in (self.usual_inputs, fp8.PER_TENSOR)

    def product(self, gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
        codes, scale = fp8.round_input(x)

        def multiply(piece: QuantizedWeight) -> Tensor:
            values, row_scale = self.as_e4m3(piece)
            return (codes @ values.T).mul_(row_scale.T).mul_(scale)

        return multiply

    def as_e4m3(self, weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
        """What CUTLASS multiplies, and each row's scale. It rounds the groups' scales to e4m3, and
        then their products with the codes.
        """
        groups = torch.ones_like(weight.codes)
        scale, row_scale = fp8.round_input(self.decode(replace(weight, codes=groups)))
        scale = round_to(scale.div_(_LOWEST_CODE), E4M3)
        return round_to(scale.mul_(weight.codes), E4M3), row_scale * _LOWEST_CODE


class UnpackedW4afp8(W4afp8):
    """As llm-compressor saves W4AFP8 unless it is told to pack it."""

    name, is_packed_in_words = "w4afp8-unpacked", False

    def takes(self, weights: Arguments, inputs: Arguments) -> bool:
        return not weights.reordered and super().takes(weights, inputs)


FORMATS = (W4a8(), UnpackedW4a8(), W4afp8(), UnpackedW4afp8())
