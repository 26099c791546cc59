"""What the kernels need to know of each generation of GPUs: its tensor cores and tile sizes."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch

from qconvert.errors import QconvertError
from qconvert.formats import mx
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.kernels.devices import architecture_name
from qconvert.kernels.interface import BUNDLED_GEMMS
from qconvert.targets.gpus import TARGETS, Generation

# Up to this many rows, reading the weights takes longer than multiplying them.
DECODE_ROWS = 64

# The type in which codes reach the matrix instruction; fp32 stands for scalar multiply-adds.
Operand = Literal["int8", "e4m3", "e4m3fnuz", "nvfp4", "mx", "fp16", "bf16", "fp32"]
_FLOAT_OPERANDS: dict[torch.dtype, Operand] = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_CODE_OPERANDS: dict[Gemm, Operand] = {
    "int8": "int8",
    "fp8": "e4m3",
    "fp8-fnuz": "e4m3fnuz",
    "fp8-block": "e4m3",
    "fp8-block-fnuz": "e4m3fnuz",
    "nvfp4": "nvfp4",
    **dict.fromkeys(["mxfp4", mx.AMD_FP4, mx.FP4_BY_FP8, "mxfp8"], "mx"),
}


@dataclass(frozen=True)
class Tile:
    """One program computes `m x n` outputs, `k` terms a step, with `stages` steps in flight."""

    m: int
    n: int
    k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}, {self.warps} warps, {self.stages} stages"


@dataclass(frozen=True)
class Tiles:
    decode: Tile
    prefill: Tile


@dataclass(frozen=True)
class Architecture:
    """A format that the tensor cores lack is widened to 16 bits, which hold it exactly."""

    bytes_tiles: Tiles  # for 8-bit operands
    widened_tiles: Tiles  # for codes that are widened by hand
    fp32_input_tile: Tile  # weight-only with fp32 input, which takes twice the room
    fp8: Operand = "fp16"
    nvfp4_tiles: Tiles | None = None  # where there is a block-scaled instruction
    mx_tiles: Tiles | None = None  # the same for e8m0 scales; `k` counts bytes of the input
    mixes_mx: bool = True  # Triton has an instruction for MXFP8 inputs by MXFP4 weights
    short_fp8_sums: bool = False  # the fp8 instruction keeps about 14 bits of its sum
    is_turing: bool = False  # its matrix instructions are reached by `turing.py`, not `tl.dot`


# `turing.py` needs exactly one warp for each 16 x 8 outputs.
_TURING_TILES = Tiles(Tile(16, 32, 128, 4, 1), Tile(64, 32, 128, 16, 1))
# Triton unrolls scalar multiply-adds: keep these small.
SCALAR_TILES = Tiles(Tile(16, 32, 32, 4, 1), Tile(64, 64, 32, 8, 1))
_TURING = Architecture(
    bytes_tiles=_TURING_TILES,
    widened_tiles=_TURING_TILES,
    fp32_input_tile=SCALAR_TILES.prefill,
    is_turing=True,
)
_AMPERE = Architecture(
    bytes_tiles=Tiles(Tile(16, 32, 256, 4, 4), Tile(128, 128, 128, 8, 3)),
    widened_tiles=Tiles(Tile(16, 32, 128, 4, 4), Tile(128, 128, 64, 8, 3)),
    fp32_input_tile=Tile(64, 64, 64, 4, 2),
)
# The 8-bit instructions of sm90 and sm100 take 64 rows or more, and the block-scaled one 128.
_HOPPER = replace(
    _AMPERE,
    bytes_tiles=Tiles(Tile(64, 32, 256, 4, 4), Tile(128, 128, 128, 8, 4)),
    fp8="e4m3",
    short_fp8_sums=True,
)
_BLACKWELL = replace(
    _HOPPER,
    nvfp4_tiles=Tiles(Tile(128, 128, 256, 4, 4), Tile(128, 256, 256, 8, 3)),
    mx_tiles=Tiles(Tile(128, 128, 128, 4, 4), Tile(128, 256, 128, 8, 3)),
    short_fp8_sums=False,
)
# Block-scaled tiles have shapes that Triton's own tests run on hardware, so none under 128 rows.
_BLACKWELL_RTX = replace(
    _AMPERE,
    fp8="e4m3",
    nvfp4_tiles=Tiles(Tile(128, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3)),
    mx_tiles=Tiles(Tile(128, 64, 128, 4, 3), Tile(128, 128, 128, 8, 3)),
    mixes_mx=False,
)
_CDNA = Architecture(
    bytes_tiles=Tiles(Tile(16, 64, 256, 4, 2), Tile(128, 128, 128, 8, 2)),
    widened_tiles=Tiles(Tile(16, 64, 128, 4, 2), Tile(128, 128, 64, 8, 2)),
    fp32_input_tile=Tile(64, 64, 64, 4, 2),
)

ARCHITECTURES: dict[Generation, Architecture] = {
    "turing": _TURING,
    "ampere": _AMPERE,
    "ada": replace(_AMPERE, fp8="e4m3", short_fp8_sums=True),
    "hopper": _HOPPER,
    "blackwell-dc": _BLACKWELL,
    "blackwell-rtx": _BLACKWELL_RTX,
    "cdna2": _CDNA,
    "cdna3": replace(_CDNA, fp8="e4m3fnuz"),
    "cdna4": replace(
        _CDNA, fp8="e4m3", mx_tiles=Tiles(Tile(32, 64, 128, 4, 2), Tile(128, 128, 128, 8, 2))
    ),
}
GPUS = {x.name: x.generation for x in TARGETS.values() if x.generation in ARCHITECTURES}


def architecture_named(name: str) -> Architecture:
    if name not in GPUS:
        raise QconvertError(
            f"there are no GPU kernels for {name}", f"they exist for {', '.join(GPUS)}"
        )
    # Until 3.8, Triton gives sm121 no fp8 instruction and crashes on a block-scaled product.
    if name == "sm121" and triton_version() < (3, 8):
        return _AMPERE
    return ARCHITECTURES[GPUS[name]]


def operand_of(gemm: Gemm, dtype: torch.dtype, gpu: Architecture) -> Operand:
    """What reaches this GPU's multiplier."""
    own, format = own_operand(gemm, dtype), BUNDLED_GEMMS[gemm].format
    if format.is_packed_in_words and own == "fp32":  # its weights then have more bits than bf16
        return own
    if format.has_e8m0_scales:  # these reach beyond fp16's range
        is_native = own == "mx" and gpu.mx_tiles and (gpu.mixes_mx or gemm != mx.FP4_BY_FP8)
        return "mx" if is_native else "fp32" if gpu.is_turing else "bf16"
    if own in ("int8", "fp16"):
        return own
    if gpu.is_turing:
        return "fp32"
    if is_weight_only(gemm):
        return "bf16"
    if own == "nvfp4":
        return own if gpu.nvfp4_tiles else "fp16"
    return gpu.fp8


def own_operand(gemm: Gemm, dtype: torch.dtype) -> Operand:
    """What the name of `gemm` implies."""
    return _FLOAT_OPERANDS.get(dtype, "fp32") if is_weight_only(gemm) else _CODE_OPERANDS[gemm]


def triton_version() -> tuple[int, ...]:
    import triton

    return tuple(int(part) for part in triton.__version__.split(".")[:2])


@cache
def architecture_of(device: torch.device) -> Architecture:
    return architecture_named(architecture_name(device))
