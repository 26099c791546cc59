"""The product for many rows and a large weight: torch's fp32 matmul, panel by decoded panel."""

import torch
from torch import Tensor

from qconvert.formats.base import Gemm
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.int8 import EXACT_TERMS
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.cpu.inputs import input_operands, padded_width, round_input
from qconvert.kernels.cpu.outputs import accumulate, write_panel
from qconvert.kernels.cpu.weights import decode_panel, stored_operands
from qconvert.kernels.simd.jit import threads_for

# These bound the scratch memory: 32 MB of rounded input, 4 MB of weights and 24 MB of sums.
_MOST_INPUT_ELEMENTS = 1 << 23
_MOST_INPUT_ROWS = 2048
_PANEL_ROWS = 1024


def linear_into(
    y: Tensor, gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None
) -> None:
    (n, k), m = weight.shape, x.numel() // x.shape[-1]
    pieces = -(-m // max(1, min(_MOST_INPUT_ROWS, _MOST_INPUT_ELEMENTS // k)))
    for x_piece, y_piece in zip(
        x.reshape(m, k).chunk(pieces), y.view(m, n).chunk(pieces), strict=True
    ):
        _multiply(y_piece, rounded_input(gemm, x_piece, weight), weight, bias)


def rounded_input(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Tensor:
    """The matrix that `inputs.RoundedInput` describes."""
    m, k = x.shape
    rounded = _scratch(m, k)
    operands = x.contiguous(), *input_operands(gemm, weight)
    round_input(*operands, m, k, rounded, rounded.stride(0), threads=threads_for(m * k))
    return rounded


def _multiply(y: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> None:
    m, (n, k) = len(x), weight.shape
    height, depth = _even_step(n, _PANEL_ROWS), _even_step(k, EXACT_TERMS)
    threads = threads_for(m * height)
    panel, sums = _scratch(height, depth), _scratch(m, height)
    # int8 sums are exact in fp32 within a panel, and in float64 across panels.
    is_integer = weight.codes.dtype == torch.int8 and weight.format.has_row_scales
    totals = _scratch(m, height, torch.float64) if is_integer and k > depth else sums
    stored = stored_operands(weight, y.dtype)
    output = weight.storage, weight.scale, x, x.stride(0), bias, y, m, n
    for first in range(0, n, height):
        rows = min(height, n - first)
        for start in range(0, k, depth):
            length = min(depth, k - start)
            place = first, rows, start, length
            decode_panel(
                *place, panel, panel.stride(0), *stored, threads=threads_for(rows * length)
            )
            kept = 1 if start and totals is sums else 0
            sums[:, :rows].addmm_(x[:, start : start + length], panel[:rows, :length].T, beta=kept)
            if totals is not sums:
                accumulate(sums, sums.numel(), totals, start, threads=threads)
        write_panel(*output, first, rows, totals, totals.stride(0), threads=threads)


def _scratch(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(rows, padded_width(columns), dtype=dtype, device="cpu")


def _even_step(length: int, most: int) -> int:
    """A step of whole scale blocks that leaves no thin last piece."""
    pieces = -(-length // most)
    return -(-length // (pieces * FP8_BLOCK)) * FP8_BLOCK
