"""fp8 (e4m3): weights scaled per channel or per block, and the KV cache. Arguments are fp32."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.formats.minifloat import round_to
from qconvert.formats.number_types import E4M3, Minifloat
from qconvert.formats.scales import divide, weight_scale
from qconvert.formats.schemes import FP8_BLOCK


def to_codes(scaled: Tensor) -> Tensor:
    # e4m3 has no infinity: some versions of torch turn an overflow into NaN.
    return scaled.clamp_(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn)


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes `[N, K]` and scales `[N, 1]`."""
    scale = weight_scale(weight.abs().amax(1, keepdim=True), E4M3.largest)
    return to_codes(weight / scale), scale


def encode_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes `[N, K]` and one scale for each 128 x 128 block, partial ones included."""
    scale = block_scales(weight)
    return to_codes(weight / spread_blocks(scale, *weight.shape)), scale


def block_scales(weight: Tensor) -> Tensor:
    rows, columns = weight.shape
    whole = pad(weight.abs(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
    amax = whole.view(len(whole) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK).amax((1, 3))
    return weight_scale(amax, E4M3.largest)


def spread_blocks(scale: Tensor, rows: int, columns: int) -> Tensor:
    """Block scales repeated to one for each weight."""
    return scale.repeat_interleave(FP8_BLOCK, 0)[:rows].repeat_interleave(FP8_BLOCK, 1)[:, :columns]


def round_input(x: Tensor, kind: Minifloat = E4M3) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, 1]`, as vLLM's default, compiled quantizer computes them."""
    scale = divide(x.abs().amax(1, keepdim=True), kind.largest)
    scale = scale.clamp_(min=1 / (kind.largest * 512))
    return round_to(x * scale.reciprocal(), kind), scale


def round_input_groups(x: Tensor, kind: Minifloat = E4M3) -> tuple[Tensor, Tensor]:
    """Codes (as fp32) and scales `[M, ceil(K / 128)]`, for block-scaled weights."""
    columns = x.shape[1]
    groups = pad(x, (0, -columns % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scale = divide(groups.abs().amax(2, keepdim=True).clamp_(min=1e-10), kind.largest)
    return round_to(groups / scale, kind).flatten(1)[:, :columns], scale.squeeze(2)


def through_cache(x: Tensor, scale: Tensor, kind: Minifloat = E4M3) -> Tensor:
    """What is read back after `x` is written to an fp8 cache."""
    return round_to(x / scale, kind).mul_(scale)
