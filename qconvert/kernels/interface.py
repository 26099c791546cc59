"""The one function that every backend offers, and the products for which they have kernels."""

from typing import Protocol

from torch import Tensor

from qconvert.formats.base import Gemm
from qconvert.formats.schemes import FP8_BLOCKWISE, FP8_DYNAMIC, INT8, NVFP4, Scheme
from qconvert.formats.weight import QuantizedWeight

# Each with a scheme whose weights it multiplies. `plain.linear` computes any other product.
BUNDLED_GEMMS: dict[Gemm, Scheme] = {
    "int8": INT8,
    **dict.fromkeys(["fp8", "fp8-fnuz", "fp8-weight-only"], FP8_DYNAMIC),
    **dict.fromkeys(["fp8-block", "fp8-block-fnuz", "fp8-block-weight-only"], FP8_BLOCKWISE),
    **dict.fromkeys(["nvfp4", "nvfp4-weight-only"], NVFP4),
}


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
