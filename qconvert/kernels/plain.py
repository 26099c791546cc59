"""The serving kernels' arithmetic in plain fp32 torch: the definition that other backends match.

Codes of every format are exact in fp32, so this needs no special instruction and runs anywhere.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qconvert.formats import fp8, int8, nvfp4
from qconvert.formats.minifloat import widen_e4m3
from qconvert.formats.number_types import E4M3, E4M3_FNUZ
from qconvert.formats.schemes import FP8_BLOCK, Gemm
from qconvert.formats.weight import QuantizedWeight, decode

# Only this many weights are decoded at a time, so no fp32 copy of a large matrix exists.
_PIECE_ELEMENTS = 1 << 22
# 128 x 128 x 1024 = 2^24: sums of this many int8 products are exact in fp32.
_EXACT_INT8_TERMS = 1024

_Product = Callable[[QuantizedWeight], Tensor]


def linear(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    rows, columns = weight.shape
    flat = x.reshape(-1, columns).float()
    product = _product_with(gemm, flat, weight)
    step = max(1, _PIECE_ELEMENTS // columns // FP8_BLOCK) * FP8_BLOCK
    y = torch.cat([product(weight.rows(row, row + step)) for row in range(0, rows, step)], dim=1)
    if bias is not None:
        y += bias
    return y.to(x.dtype).view(*x.shape[:-1], rows)


def _product_with(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> _Product:
    """Round `x` once, and return the function that multiplies it with rows of the weight."""
    if gemm.endswith("weight-only"):
        return lambda piece: x @ decode(piece).T
    if gemm == "int8":
        codes, scale = int8.round_input(x)
        return lambda piece: _exact_sums(codes, piece.codes).mul_(piece.scale.T).mul_(scale)
    if gemm == "nvfp4":
        return _nvfp4_product(x, weight)
    # vLLM's fnuz weights are the stored ones halved, with doubled scales: only inputs differ.
    kind = E4M3_FNUZ if gemm.endswith("fnuz") else E4M3
    if weight.storage == "fp8-block":
        codes, scale = fp8.round_input_groups(x, kind)
        rounded = codes * scale.repeat_interleave(FP8_BLOCK, 1)[:, : x.shape[1]]
        return lambda piece: rounded @ decode(piece).T
    codes, scale = fp8.round_input(x, kind)
    return lambda piece: (codes @ widen_e4m3(piece.codes).T).mul_(piece.scale.T).mul_(scale)


def _exact_sums(x_codes: Tensor, weight_codes: Tensor) -> Tensor:
    """int8 products summed as an int32 accumulator would, then converted to fp32."""
    parts = zip(
        x_codes.split(_EXACT_INT8_TERMS, 1), weight_codes.split(_EXACT_INT8_TERMS, 1), strict=True
    )
    sums = [a @ b.float().T for a, b in parts]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum(0, dtype=torch.float64).float()


def _nvfp4_product(x: Tensor, weight: QuantizedWeight) -> _Product:
    assert weight.global_scale is not None and weight.input_global_scale is not None
    rounded = nvfp4.apply_scales(*nvfp4.round_input(x, weight.input_global_scale))
    alpha = weight.input_global_scale.reciprocal() * weight.global_scale.reciprocal()
    # Rounding saturates, which would hide an infinity.
    alpha = torch.where(x.abs().amax(1, keepdim=True).isfinite(), alpha, torch.nan)

    def product(piece: QuantizedWeight) -> Tensor:
        values = nvfp4.apply_scales(nvfp4.unpack(piece.codes), widen_e4m3(piece.scale))
        return (rounded @ values.T).mul_(alpha)

    return product
