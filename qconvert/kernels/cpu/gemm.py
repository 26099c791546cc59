"""Round the input, multiply, finish. Few rows take our own loop; many take torch's fp32 matmul."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qconvert.formats.schemes import FP8_BLOCK, GEMM_STORAGE, NVFP4_GROUP, Gemm
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels import plain
from qconvert.kernels.cpu import direct, inputs, outputs, weights
from qconvert.kernels.cpu.jit import can_compile
from qconvert.kernels.cpu.vectors import LANES

# These bound the scratch memory: 32 MB of rounded input, 4 MB of decoded weights, and 24 MB
# of sums.
_MAX_INPUT_ELEMENTS = 1 << 23
_MAX_INPUT_ROWS = 2048
_PANEL_ROWS = 1024
_PANEL_COLUMNS = direct.EXACT_TERMS

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CODE_TYPES = {
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "fp8-block": torch.float8_e4m3fn,
    "nvfp4": torch.uint8,
}
_CPU = torch.device("cpu")


def linear(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    n, k = weight.shape
    if not (can_compile() and _is_addressable(gemm, x, weight, bias, n, k)):
        return plain.linear(gemm, x, weight, bias)
    y = x.new_empty((*x.shape[:-1], n))
    m = x.numel() // k
    most_rows = max(1, min(_MAX_INPUT_ROWS, _MAX_INPUT_ELEMENTS // k))
    if m > most_rows:
        pieces = -(-m // most_rows)
        x_pieces, y_pieces = x.reshape(m, k).chunk(pieces), y.view(m, n).chunk(pieces)
        for x_piece, y_piece in zip(x_pieces, y_pieces, strict=True):
            _linear_into(y_piece, gemm, x_piece, weight, bias, len(x_piece), n, k)
    elif m:
        _linear_into(y, gemm, x, weight, bias, m, n, k)
    return y


def _is_addressable(
    gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, n: int, k: int
) -> bool:
    """Whether all is laid out as documented. The compiled loops check no bounds; torch does."""
    storage = weight.storage
    if storage == "nvfp4":
        has_scales = (
            k % NVFP4_GROUP == 0
            and _is(weight.scale, torch.float8_e4m3fn, (n, k // NVFP4_GROUP))
            and _is(weight.global_scale, torch.float32, (1,))
            and (gemm != "nvfp4" or _is(weight.input_global_scale, torch.float32, (1,)))
        )
    else:
        blocks = (-(-n // FP8_BLOCK), -(-k // FP8_BLOCK))
        has_scales = _is(weight.scale, torch.float32, blocks if storage == "fp8-block" else (n, 1))
    return (
        has_scales
        and storage == GEMM_STORAGE[gemm]
        and _is(weight.codes, _CODE_TYPES[storage], weight.codes.shape)
        and (bias is None or (bias.dtype in _FLOATS and _is(bias, bias.dtype, (n,))))
        and x.is_cpu
        and x.dtype in _FLOATS
        and x.shape[-1] == k > 0
    )


def _is(tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return (
        tensor is not None
        and tensor.dtype == dtype
        and tensor.shape == shape
        and tensor.is_cpu
        and tensor.is_contiguous()
    )


def _linear_into(
    y: Tensor,
    gemm: Gemm,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    m: int,
    n: int,
    k: int,
) -> None:
    rounded, row_scales = round_input(gemm, x, weight, m, k)
    channel_scales = weight.scale if weight.storage in ("int8", "fp8") else None
    products = _direct_sums if m <= direct.MAX_ROWS else _panel_sums
    for first, width, sums in products(rounded, weight, m, n, k):
        scaling = channel_scales, row_scales, bias
        outputs.finish(sums, m, width, sums.stride(0), *scaling, y, n, first, work=m * width)


def round_input(
    gemm: Gemm, x: Tensor, weight: QuantizedWeight, m: int, k: int
) -> tuple[Tensor, Tensor]:
    """The fp32 matrix that is multiplied, with spare columns, and each output row's factor."""
    rounded, row_scales = _scratch(m, k), torch.empty(m, dtype=torch.float32, device=_CPU)
    divisors: tuple[Tensor | None, Tensor | None] = None, None
    if weight.storage == "nvfp4":
        divisors = weight.global_scale, weight.input_global_scale if gemm == "nvfp4" else None
    results = rounded, rounded.stride(0), row_scales
    inputs.round_input(gemm, x.contiguous(), m, k, *divisors, *results, work=m * k)
    return rounded, row_scales


def _scratch(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Rows hold an odd number of whole vectors, so that they fall in different cache sets."""
    return torch.empty(rows, (-(-columns // LANES) | 1) * LANES, dtype=dtype, device=_CPU)


def _direct_sums(
    x: Tensor, weight: QuantizedWeight, m: int, n: int, k: int
) -> Iterator[tuple[int, int, Tensor]]:
    sums = _scratch(m, n)
    stored = weight.storage, weight.codes, weight.scale, k
    direct.multiply(*stored, n, x, m, x.stride(0), sums, sums.stride(0), work=n * k)
    yield 0, n, sums


def _panel_sums(
    x: Tensor, weight: QuantizedWeight, m: int, n: int, k: int
) -> Iterator[tuple[int, int, Tensor]]:
    """Each panel's first output column, its width and its sums, which the next one overwrites."""
    stored = weight.storage, weight.codes, weight.scale, k
    height, depth = _even_step(n, _PANEL_ROWS), _even_step(k, _PANEL_COLUMNS)
    panel, sums = _scratch(height, depth), _scratch(m, height)
    # int8 sums are exact in fp32 within a panel, and in float64 across panels.
    totals = _scratch(m, height, torch.float64) if weight.storage == "int8" and k > depth else None
    for first in range(0, n, height):
        rows = min(height, n - first)
        for start in range(0, k, depth):
            length = min(depth, k - start)
            place = first, rows, start, length
            weights.decode_panel(*stored, *place, panel, panel.stride(0), work=rows * length)
            kept = 1 if start and totals is None else 0
            sums[:, :rows].addmm_(x[:, start : start + length], panel[:rows, :length].T, beta=kept)
            if totals is not None:
                outputs.accumulate(sums, sums.numel(), totals, int(start == 0), work=m * rows)
        yield first, rows, sums if totals is None else totals


def _even_step(length: int, most: int) -> int:
    """A step of whole scale blocks that leaves no thin last piece."""
    pieces = max(1, -(-length // most))
    return max(1, -(-length // (pieces * FP8_BLOCK))) * FP8_BLOCK
