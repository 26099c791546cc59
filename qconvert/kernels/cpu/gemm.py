"""Checks the operands, and chooses the loop that multiplies them."""

import torch
from torch import Tensor

from qconvert.formats.schemes import FP8_BLOCK, GEMM_STORAGE, NVFP4_GROUP, Gemm
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels import plain
from qconvert.kernels.cpu import direct, pairs, panels
from qconvert.kernels.simd.jit import can_compile

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_CODE_TYPES = {
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "fp8-block": torch.float8_e4m3fn,
    "nvfp4": torch.uint8,
}


def linear(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    n, k = weight.shape
    if not (can_compile() and _is_addressable(gemm, x, weight, bias, n, k)):
        return plain.linear(gemm, x, weight, bias)
    y = x.new_empty(*x.shape[:-1], n)
    if y.numel():
        m = x.numel() // k
        method = direct if direct.suits(m, n, k) else panels
        method = pairs if pairs.suits(gemm, x, m, n, k) else method
        method.linear_into(y, gemm, x, weight, bias, m, n, k)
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
