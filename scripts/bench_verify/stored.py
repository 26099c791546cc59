"""Decodes a quantized module's tensors, and packs its codes again, with none of qconvert's code."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .files import Tensors

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BLOCK = 128


def unpack(words: Tensor, bits: int) -> Tensor:
    """The bit patterns that each row holds, one to a byte."""
    data = words.contiguous().view(torch.uint8)
    return data.clone() if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(1)


def pack(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    data = fields if bits == 8 else fields[:, ::2] | (fields[:, 1::2] << 4)
    return data.contiguous().view(dtype)


def scale_values(scale: Tensor) -> Tensor:
    return (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()


def as_scale(values: Tensor, like: Tensor) -> Tensor:
    if like.dtype == torch.uint8:
        return (values.log2().round() + 127).clamp(0, 254).byte()
    return (values.clamp(-448, 448) if like.dtype == E4M3 else values).to(like.dtype)


@dataclass(frozen=True)
class Matrix:
    """A quantized module among `tensors`, which it reads when it is asked."""

    tensors: Tensors
    module: str
    is_transposed: bool

    def name(self, *suffixes: str) -> str | None:
        return next((x for y in suffixes if (x := f"{self.module}.{y}") in self.tensors), None)

    @property
    def codes(self) -> str:
        return self.name("weight_packed") or f"{self.module}.weight"

    @property
    def scale(self) -> str:
        return self.name("weight_scale") or f"{self.module}.weight_scale_inv"

    @property
    def number(self) -> str:
        """int4, int8, fp4 or fp8."""
        codes = self.tensors[self.codes]
        if codes.dtype == torch.int32:
            columns = int(self.tensors[f"{self.module}.weight_shape"][1])
            return f"int{32 * codes.shape[1] // columns}"
        return {torch.uint8: "fp4", torch.int8: "int8", E4M3: "fp8"}[codes.dtype]

    @property
    def bits(self) -> int:
        return int(self.number[-1])

    @property
    def zero(self) -> int:
        """The bit pattern of 0. Integers in words are stored with an offset."""
        return 1 << (self.bits - 1) if self.tensors[self.codes].dtype == torch.int32 else 0

    @property
    def _is_turned(self) -> bool:
        return self.is_transposed and self.codes.endswith(".weight")

    def fields(self) -> Tensor:
        """As `[out, in]`."""
        codes = self.tensors[self.codes]
        return unpack(codes.T if self._is_turned else codes, self.bits)

    def put_fields(self, fields: Tensor) -> None:
        codes = pack(fields, self.bits, self.tensors[self.codes].dtype)
        self.tensors[self.codes] = codes.T if self._is_turned else codes

    def zero_points(self) -> Tensor | None:
        """Their bit patterns, shaped like the scales. They are packed along the rows."""
        name = self.name("weight_zero_point")
        return unpack(self.tensors[name].T, self.bits).T if name else None

    def put_zero_points(self, fields: Tensor) -> None:
        self.tensors[f"{self.module}.weight_zero_point"] = pack(fields.T, self.bits, torch.int32).T

    def decode(self) -> Tensor:
        fields, dtype = self.fields(), self.tensors[self.codes].dtype
        if self.number == "fp4":
            values = _E2M1[fields.long()]
        else:
            values = fields.float() - self.zero if self.zero else fields.view(dtype).float()
        if (zero_points := self.zero_points()) is not None:
            values = values - _spread(zero_points.float() - self.zero, values.shape)
        values = values * _spread(scale_values(self.tensors[self.scale]), values.shape)
        name = self.name("weight_global_scale")
        return values / self.tensors[name].float() if name else values


def _spread(scale: Tensor, shape: torch.Size) -> Tensor:
    if scale.numel() == 1 or scale.shape == (shape[0], 1):
        return scale
    sides = (1, shape[1] // scale.shape[1]) if len(scale) == shape[0] else (_BLOCK, _BLOCK)
    whole = scale.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)
    return whole[: shape[0], : shape[1]]


def quantized_modules(tensors: Tensors) -> list[str]:
    scales = (x for x in tensors if x.endswith((".weight_scale", ".weight_scale_inv")))
    return sorted(x.rpartition(".")[0] for x in scales)


def nearest_e2m1(values: Tensor) -> Tensor:
    grid = _E2M1[:8]
    return grid[torch.bucketize(values.abs(), (grid[1:] + grid[:-1]) / 2)] * values.sign()
