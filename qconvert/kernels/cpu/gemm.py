"""Checks the operands, and chooses the loop that multiplies them."""

from dataclasses import replace

import torch
from torch import Tensor

from qconvert.checkpoint.tensors import TORCH_DTYPES
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.inputs import InputRounding, shared_scale
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels import plain
from qconvert.kernels.cpu import direct, pairs, panels
from qconvert.kernels.interface import can_multiply, has_fitting_scales
from qconvert.kernels.simd.jit import can_compile

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def linear(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    n, k = weight.shape
    if not (can_compile() and _is_addressable(gemm, x, weight, bias, n, k)):
        return plain.linear(gemm, x, weight, bias)
    y = x.new_empty(*x.shape[:-1], n)
    if y.numel():
        m = x.numel() // k
        if weight.inputs and weight.inputs.is_per_tensor:  # the loops see some rows at a time
            weight = replace(weight, inputs=InputRounding(weight.format, shared_scale(x).item()))
        method = direct if direct.suits(m, n, k) else panels
        method = pairs if pairs.suits(gemm, x, weight, m) else method
        method.linear_into(y, gemm, x, weight, bias)
    return y


def _is_addressable(
    gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, n: int, k: int
) -> bool:
    """Whether all is laid out as documented. The compiled loops check no bounds; torch does."""
    format, divisors = weight.format, [weight.global_scale]
    divisors += [] if is_weight_only(gemm) else [weight.input_global_scale]
    return (
        can_multiply(gemm, weight)
        and has_fitting_scales(weight)
        and _is(weight.codes, TORCH_DTYPES[format.code_dtype], weight.codes.shape)
        and _is(weight.scale, TORCH_DTYPES[format.scale_dtype], weight.scale.shape)
        and (weight.zero_point is None or _is(weight.zero_point, torch.float32, weight.scale.shape))
        and (not format.has_global_scale or all(_is(x, torch.float32, (1,)) for x in divisors))
        and (bias is None or (bias.dtype in _FLOATS and _is(bias, bias.dtype, (n,))))
        and x.is_cpu
        and x.dtype in _FLOATS
        and x.shape[-1] == k > 0
        and (weight.group_index is None or _is_index(weight.group_index, weight.scale.shape[1], k))
    )


def _is_index(index: Tensor, groups: int, k: int) -> bool:
    return _is(index, torch.int64, (k,)) and 0 <= int(index.min()) <= int(index.max()) < groups


def _is(tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return (
        tensor is not None
        and tensor.dtype == dtype
        and tensor.shape == shape
        and tensor.is_cpu
        and tensor.is_contiguous()
    )
