"""The one function that every backend offers."""

from typing import Protocol

from torch import Tensor

from qconvert.formats.schemes import Gemm
from qconvert.formats.weight import QuantizedWeight


class LinearKernel(Protocol):
    def __call__(
        self, gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None
    ) -> Tensor:
        """`x @ weight.T + bias` in the arithmetic of `gemm`, which `plain.linear` defines.

        `x` is `[..., K]` in bf16, fp16 or fp32, with any strides, on the weight's device. The
        result is `[..., N]` in the type of `x`, rounded once. A row of `x` that holds a NaN or
        an infinity gives a row that is not finite, so that a fault stays visible. For the fnuz
        kinds the weight is still the stored e4m3fn one.
        """
        ...
