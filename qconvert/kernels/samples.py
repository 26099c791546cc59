"""Seeded operands with a model's statistics, quick to make at any size.

An output is about as large as the values in its row of the input.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qconvert.formats.inputs import InputRounding, mode_of
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight, encode

# Rows repeat with these periods. They are prime, so that no tile's rows stand in for another's.
INPUT_PERIOD = 61
_WEIGHT_PERIOD = 251
_LARGEST_INPUT = 12.0
# Under a static scale, the largest inputs saturate.
_STATIC_RANGE, _ZERO_POINT = 4.0, -19


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _factors(seed: int, *shape: int) -> Tensor:
    """From 0.5 to 1.5, so that a scale taken from the wrong place shows."""
    return torch.rand(shape, generator=_generator(seed)) + 0.5


def repeat_rows(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count, device=rows.device) % len(rows)]


def sample_input(m: int, k: int, dtype: torch.dtype) -> Tensor:
    rows = min(m, INPUT_PERIOD)
    x = torch.randn(rows, k, generator=_generator(1)) * _factors(2, rows, 1)
    return repeat_rows(x.to(dtype), m)


def sample_bias(n: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(n, generator=_generator(3)).to(dtype)


def sample_weight(scheme: Scheme, n: int, k: int) -> QuantizedWeight:
    format = scheme.format
    values = torch.randn(min(n, _WEIGHT_PERIOD), k, generator=_generator(4)) / k**0.5
    input_divisor = format.global_scale(_LARGEST_INPUT) if scheme.has_input_scale else None
    few = encode(scheme, values, input_global_scale=input_divisor)
    scale_rows = format.scale_shape(n, k)[0]
    codes, scale = (
        repeat_rows(x.view(torch.uint8), rows).view(x.dtype)
        for x, rows in ((few.codes, n), (few.scale, scale_rows))
    )
    if scale.dtype == torch.float32:
        scale *= _factors(5, *scale.shape)
    elif format.has_e8m0_scales:  # rounding to nearest gives nearly all groups the same
        scale -= (_factors(5, *scale.shape) > 1.2).to(scale.dtype)
    zero_point = None if few.zero_point is None else repeat_rows(few.zero_point, n)
    index = few.group_index
    if scheme.weights.reordered:
        index = torch.randperm(k, generator=_generator(6)) // (scheme.weights.group or k)
    groups: dict[str, Any] = {"scale": scale, "zero_point": zero_point, "group_index": index}
    return replace(few, codes=codes, inputs=sample_rounding(scheme), **groups)


def sample_rounding(scheme: Scheme) -> InputRounding | None:
    format, mode = scheme.format, mode_of(scheme)
    if mode == "static":
        zero_point = _ZERO_POINT if scheme.asymmetric_inputs else 0
        return InputRounding(format, _STATIC_RANGE / format.largest_code, zero_point)
    return InputRounding(format, is_per_tensor=mode == "tensor") if mode else None
