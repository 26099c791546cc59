"""NVFP4: e2m1 values, an e4m3 scale for each 16, and a global divisor. Arguments are fp32."""

import torch
from torch import Tensor

from qconvert.formats.minifloat import round_to
from qconvert.formats.number_types import E2M1, E4M3, nvfp4_divisor
from qconvert.formats.scales import divide
from qconvert.formats.schemes import NVFP4_GROUP

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN_BIT = 8


def global_scale(amax: float) -> Tensor:
    return torch.tensor([nvfp4_divisor(amax)], dtype=torch.float32)


def encode(weight: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Packed codes `[N, K / 2]` and block scales `[N, K / 16]`."""
    groups = weight.unflatten(1, (-1, NVFP4_GROUP))
    scale = round_to(divide(groups.abs().amax(2, keepdim=True), E2M1.largest) * divisor, E4M3)
    # Never zero, nor subnormal: Marlin would drop the block.
    scale = scale.clamp_(min=E4M3.smallest_normal)
    values = round_to(groups / (scale / divisor), E2M1)
    return pack(values.flatten(1)), scale.squeeze(2).to(torch.float8_e4m3fn)


def pack(values: Tensor) -> Tensor:
    """e2m1 values, two to a byte: the even column is the low nibble."""
    size = values.abs()
    # The index into MAGNITUDES: they step by 0.5 up to 2, by 1 up to 4, then by 2.
    index = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4).to(torch.uint8)
    nibbles = index | (values < 0).to(torch.uint8) * _SIGN_BIT
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    """The e2m1 values `[N, K]` of packed codes, as fp32."""
    values = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)], device=packed.device)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    # Viewed as int64, one look-up fetches both of a byte's values.
    found = pairs.view(torch.int64).flatten().index_select(0, packed.flatten().int())
    return found.view(torch.float32).view(len(packed), -1)


def apply_scales(values: Tensor, scale: Tensor) -> Tensor:
    """Each value times its group's fp32 scale. Exact, and not yet divided by the global scale."""
    return (values.unflatten(1, (-1, NVFP4_GROUP)) * scale.unsqueeze(2)).flatten(1)


def round_input(x: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """e2m1 values `[M, K]` and e4m3 scales `[M, K / 16]`, both as fp32, as vLLM computes them."""
    groups = x.unflatten(1, (-1, NVFP4_GROUP))
    scale = round_to(divisor * (groups.abs().amax(2, keepdim=True) * (1 / E2M1.largest)), E4M3)
    multiplier = torch.where(scale == 0, 0.0, (scale * divisor.reciprocal()).reciprocal())
    return round_to(groups * multiplier, E2M1).flatten(1), scale.squeeze(2)


def through_input(x: Tensor, divisor: Tensor) -> Tensor:
    """The values that a kernel takes `x` for."""
    return apply_scales(*round_input(x, divisor)).div_(divisor)
