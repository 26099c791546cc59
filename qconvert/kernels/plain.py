"""The serving kernels' arithmetic in plain fp32 torch: the definition that other backends match.

Codes of every format are exact in fp32, so this needs no special instruction and runs anywhere.
"""

import torch
from torch import Tensor

from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.inputs import rounded
from qconvert.formats.weight import QuantizedWeight

# Only this many weights are decoded at a time, so no fp32 copy of a large matrix exists.
_PIECE_ELEMENTS = 1 << 22


def linear(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    rows, columns = weight.shape
    flat = x.reshape(-1, columns).float()

    if weight.inputs:
        flat = rounded(flat, weight.inputs)

    def dequantized(piece: QuantizedWeight) -> Tensor:
        return flat @ piece.format.dequantize(piece, x.dtype).T

    is_final = is_weight_only(gemm) or weight.inputs
    product = dequantized if is_final else weight.format.product(gemm, flat, weight)
    step = max(1, _PIECE_ELEMENTS // columns // FP8_BLOCK) * FP8_BLOCK
    y = torch.cat([product(weight.rows(row, row + step)) for row in range(0, rows, step)], dim=1)
    if bias is not None:
        y += bias
    return y.to(x.dtype).view(*x.shape[:-1], rows)
