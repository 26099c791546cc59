"""A quantized weight, held as it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qconvert.formats import fp8, groups, int8, nvfp4
from qconvert.formats.minifloat import widen_e4m3
from qconvert.formats.number_types import INT8_LARGEST
from qconvert.formats.scales import divide
from qconvert.formats.schemes import FP8_BLOCK, NVFP4_GROUP, Storage

# Encoding a piece that stays in the CPU's cache is several times faster than a whole matrix.
_CPU_PIECE_ELEMENTS = 1 << 18
_GPU_PIECE_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class QuantizedWeight:
    """All tensors are contiguous and on one device.

    | storage   | codes            | scale                             |
    | int8      | int8 `[N, K]`    | fp32 `[N, 1]`                     |
    | fp8       | e4m3 `[N, K]`    | fp32 `[N, 1]`                     |
    | fp8-block | e4m3 `[N, K]`    | fp32 `[ceil(N/128), ceil(K/128)]` |
    | nvfp4     | uint8 `[N, K/2]` | e4m3 `[N, K/16]`                  |
    | packed-int| int8 `[N, K]`    | fp32 `[N, groups]`                |

    The global scales are NVFP4's divisors, fp32 `[1]`; the input's exists only for W4A4.
    Packed integers are held unpacked. They may have fp32 zero points, shaped like the scales, and
    an index `[K]` that gives each column its group.
    """

    storage: Storage
    codes: Tensor
    scale: Tensor
    global_scale: Tensor | None = None
    input_global_scale: Tensor | None = None
    zero_point: Tensor | None = None
    group_index: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, stored_columns = self.codes.shape
        return rows, stored_columns * (2 if self.storage == "nvfp4" else 1)

    def tensors(self) -> dict[str, Tensor]:
        """The tensors by their suffix on disk."""
        named = {
            "weight_packed" if self.storage == "nvfp4" else "weight": self.codes,
            "weight_scale": self.scale,
            "weight_global_scale": self.global_scale,
            "input_global_scale": self.input_global_scale,
        }
        return {suffix: tensor for suffix, tensor in named.items() if tensor is not None}

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        moved: dict[str, Any] = {
            k: v.to(device) for k, v in vars(self).items() if torch.is_tensor(v)
        }
        return replace(self, **moved)

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """A view of some rows. For fp8-block, `start` is a multiple of 128."""
        step = FP8_BLOCK if self.storage == "fp8-block" else 1
        scale = self.scale[start // step : -(-stop // step)]
        zero_point = None if self.zero_point is None else self.zero_point[start:stop]
        return replace(self, codes=self.codes[start:stop], scale=scale, zero_point=zero_point)

    def columns(self, start: int, stop: int) -> "QuantizedWeight":
        """A copy of some columns: one rank's share. `start` lies on the edge of a scale's group."""
        if self.storage == "packed-int":
            index = self.group_index
            if index is None:
                index = torch.arange(self.shape[1], device=self.codes.device)
                index //= self.shape[1] // self.scale.shape[1]
            codes = self.codes[:, start:stop].contiguous()
            return replace(self, codes=codes, group_index=index[start:stop])
        per_byte = 2 if self.storage == "nvfp4" else 1
        group = {"nvfp4": NVFP4_GROUP, "fp8-block": FP8_BLOCK}.get(self.storage)
        scale = self.scale[:, start // group : -(-stop // group)] if group else self.scale
        codes = self.codes[:, start // per_byte : stop // per_byte]
        return replace(self, codes=codes.contiguous(), scale=scale.contiguous())


def from_tensors(storage: Storage, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    """The inverse of `QuantizedWeight.tensors`. Widens 16-bit scales, as vLLM does."""
    if storage != "nvfp4":
        return QuantizedWeight(storage, tensors["weight"], tensors["weight_scale"].float())
    input_scale = tensors.get("input_global_scale")
    return QuantizedWeight(
        storage,
        tensors["weight_packed"],
        tensors["weight_scale"],
        tensors["weight_global_scale"].float().reshape(1),
        None if input_scale is None else input_scale.float().reshape(1),
    )


def encode(
    storage: Storage,
    weight: Tensor,
    global_scale: Tensor | None = None,
    input_global_scale: Tensor | None = None,
) -> QuantizedWeight:
    """Round a finite weight to nearest. NVFP4's global scale defaults to the weight's own."""
    if storage == "nvfp4" and global_scale is None:
        global_scale = nvfp4.global_scale(largest_magnitude(weight))
    step = max(
        1, (_CPU_PIECE_ELEMENTS if weight.is_cpu else _GPU_PIECE_ELEMENTS) // weight.shape[1]
    )
    if storage == "fp8-block":
        step += -step % FP8_BLOCK

    def encode_piece(piece: Tensor) -> tuple[Tensor, Tensor]:
        if storage == "nvfp4":
            assert global_scale is not None
            return nvfp4.encode(piece, global_scale.to(piece.device))
        encoders = {"int8": int8.encode, "fp8": fp8.encode, "fp8-block": fp8.encode_blocks}
        return encoders[storage](piece)

    codes, scales = zip(*(encode_piece(p.float()) for p in weight.split(step)), strict=True)
    encoded = QuantizedWeight(
        storage, torch.cat(codes), torch.cat(scales), global_scale, input_global_scale
    )
    return encoded.to(weight.device)


def encode_groups(weight: Tensor, bits: int, group: int, zero_points: bool) -> QuantizedWeight:
    """Round to packed integers. A `group` of 0 is a whole row."""
    group = group or weight.shape[1]
    codes, scale, zero_point = groups.encode(weight.float(), bits, group, zero_points)
    index = groups.ragged_index(weight.shape[1], group)
    encoded = QuantizedWeight("packed-int", codes, scale, zero_point=zero_point, group_index=index)
    return encoded.to(weight.device)


def encode_tensor(storage: Storage, weight: Tensor, scale: float) -> QuantizedWeight:
    """Round to int8 or fp8 with one given scale, which every channel then carries."""
    scaled = divide(weight.float(), scale)
    if storage == "int8":
        codes = scaled.round_().clamp_(-INT8_LARGEST, INT8_LARGEST).to(torch.int8)
    else:
        codes = fp8.to_codes(scaled)
    return QuantizedWeight(storage, codes, scaled.new_full((len(weight), 1), scale))


def with_scale(weight: QuantizedWeight, scale: float) -> QuantizedWeight:
    """A per-tensor fp8 weight rounded again under another scale, through fp16 as vLLM does it."""
    if weight.scale[0] == scale:
        return weight
    return encode_tensor("fp8", decode(weight).half(), scale)


def decode(weight: QuantizedWeight) -> Tensor:
    """The fp32 matrix that the codes and scales stand for."""
    if weight.storage == "nvfp4":
        assert weight.global_scale is not None
        values = nvfp4.apply_scales(nvfp4.unpack(weight.codes), widen_e4m3(weight.scale))
        return values / weight.global_scale
    if weight.storage == "packed-int":
        return groups.decode(weight.codes, weight.scale, weight.zero_point, weight.group_index)
    values = weight.codes.float() if weight.storage == "int8" else widen_e4m3(weight.codes)
    if weight.storage == "fp8-block":
        return values * fp8.spread_blocks(weight.scale, *weight.shape)
    return values * weight.scale


def largest_magnitude(x: Tensor) -> float:
    """max |x| without a copy of `x`; NaN if it holds one."""
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).item()
