"""Matrices that each scheme holds exactly, so that what a loader makes of them can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qconvert.checkpoint.quantization import compressed_tensors
from qconvert.formats.schemes import SCHEMES

TRIED = ("fp8-dynamic", "int8", "fp8-block", "nvfp4")
BLOCK, GROUP = 128, 16
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_SCALES = torch.tensor([1, 0.5, 0.25])


def quantization_config(scheme: str, kv_cache: bool) -> dict[str, Any]:
    return compressed_tensors.build({SCHEMES[scheme]: ["Linear"]}, [], kv_cache)


def signs(shape: Sequence[int]) -> Tensor:
    return (torch.randint(2, tuple(shape), dtype=torch.int8) * 2 - 1).bfloat16()


def fits(scheme: str, rows: Sequence[int], columns: int) -> bool:
    """`rows` are those of each part of a fused matrix."""
    if scheme == "fp8-block":
        return not any(size % BLOCK for size in (*rows[:-1], columns))
    return columns % GROUP == 0


def encode(matrix: Tensor, scheme: str) -> dict[str, Tensor]:
    """By suffix. The scales vary, so one that lands in the wrong place shows."""
    *stack, rows, columns = matrix.shape
    grid = {"fp8-block": (-(-rows // BLOCK), columns // BLOCK), "nvfp4": (rows, columns // GROUP)}
    down, across = grid.get(scheme, (rows, 1))
    picks = torch.randint(len(_SCALES), (*stack, 1 if scheme == "fp8-block" else down, 1))
    # So few blocks could be symmetric by chance.
    picks = picks + torch.arange(down)[:, None] + 2 * torch.arange(across)
    scales = _SCALES[picks % len(_SCALES)]
    codes = matrix / _spread(scales, matrix, scheme)
    if scheme != "nvfp4":
        dtype = torch.int8 if scheme == "int8" else torch.float8_e4m3fn
        return {"weight": codes.to(dtype), "weight_scale": scales}
    nibbles = (2 + 2 * codes.abs().log2() + 8 * (codes < 0)).to(torch.uint8)
    return {
        "weight_packed": nibbles[..., ::2] | nibbles[..., 1::2] << 4,
        "weight_scale": scales.to(torch.float8_e4m3fn),
        "weight_global_scale": torch.ones(*stack, 1),
        "input_global_scale": torch.ones(*stack, 1),
    }


def decode(parameters: Mapping[str, Tensor], weight: str, scheme: str) -> Tensor:
    """The matrix that vLLM's parameters now stand for. `weight` is its name in 16 bits."""
    if (packed := parameters.get(f"{weight}_packed")) is not None:
        nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
        values = torch.cat([_E2M1, -_E2M1])[nibbles]
        values = values * parameters[f"{weight}_global_scale"].max()
    else:
        values = parameters[weight].float()
    scales = parameters.get(f"{weight}_scale")
    return values if scales is None else values * _spread(scales.float(), values, scheme)


def _spread(scales: Tensor, matrix: Tensor, scheme: str) -> Tensor:
    if scheme == "fp8-block":
        scales = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
        return scales[..., : matrix.shape[-2], : matrix.shape[-1]]
    return scales.repeat_interleave(GROUP, -1) if scheme == "nvfp4" else scales
