"""Which kernels a product takes, and with what arguments: run on a GPU, or compiled without one.

The fnuz kinds need no quantizer of their own. vLLM's fnuz inputs stop at 224 where e4m3fn's stop
at 448, and the type's exponent bias is one more: the same bytes under a doubled scale. So it is
the GPU, not the kind, that decides which fp8 instruction runs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qconvert.formats import mx
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.inputs import InputRounding, shared_scale
from qconvert.formats.number_types import E2M1
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.gpu import gemms, quantizers, turing
from qconvert.kernels.gpu.architectures import (
    DECODE_ROWS,
    SCALAR_TILES,
    Architecture,
    Operand,
    Tile,
    operand_of,
)
from qconvert.kernels.interface import can_multiply, has_fitting_scales

# Rows of activation codes are padded to this, which every tile's `k` divides.
_PADDED_MULTIPLE = 256
_QUANTIZER_STEP = 2048
_QUANTIZER_WARPS = 4

# By format: the kernel that rounds the input, and the one that multiplies.
_KERNELS: dict[str, tuple[Any, Any]] = {
    "int8": (quantizers.quantize_int8, gemms.gemm_per_channel),
    "fp8": (quantizers.quantize_fp8, gemms.gemm_per_channel),
    "fp8-block": (quantizers.quantize_fp8_groups, gemms.gemm_blocks),
    "nvfp4": (quantizers.quantize_nvfp4, gemms.gemm_nvfp4),
    **dict.fromkeys(["mxfp4", "mxfp8"], (quantizers.quantize_mx, gemms.gemm_mx)),
    "packed-int": (None, gemms.gemm_integers),
}
_OTHER_QUANTIZERS = {
    **dict.fromkeys(["static", "tensor"], quantizers.quantize_static),
    "asymmetric": quantizers.quantize_asymmetric,
}
# By the codes in a byte, as `tl.dot_scaled` names them.
_ELEMENTS = {1: "e4m3", 2: "e2m1"}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    config: str
    operand: Operand | None = None  # None for a quantizer

    def run(self) -> None:
        self.kernel[(self.programs,)](**self.arguments)


@dataclass(frozen=True)
class _Input:
    """What the GEMM reads: codes and their scales, or for the weight-only kinds just `x`."""

    values: Tensor
    columns: int
    row_scales: Tensor | None = None
    group_scales: Tensor | None = None
    zero_points: Tensor | None = None

    @property
    def per_byte(self) -> int:
        return self.columns // self.values.shape[1]


def describe(
    gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, gpu: Architecture
) -> tuple[Tensor, list[Launch]]:
    """The output, not yet filled, and the launches that fill it."""
    _check(gemm, x, weight, bias)
    n, k = weight.shape
    y = x.new_empty((*x.shape[:-1], n))
    if y.numel() == 0:
        return y, []
    flat = x.reshape(-1, k).contiguous()
    launches = []
    source = _Input(flat, k)
    if not is_weight_only(gemm):
        source, quantizer = _quantize(gemm, flat, weight)
        launches.append(quantizer)
    operand = operand_of(gemm, x.dtype, gpu)
    return y, [*launches, _multiply(source, weight, bias, y, operand, gpu)]


def _check(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> None:
    """A kernel would notice none of these: it would misread memory, or read someone else's."""
    n, k = weight.shape
    if not can_multiply(gemm, weight):
        inputs = f" for {weight.inputs.mode} inputs" if weight.inputs else ""
        raise ValueError(f"a {gemm} product cannot read one stored as {weight.storage}{inputs}")
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"the input must be bf16, fp16 or fp32, not {x.dtype}")
    if x.shape[-1] != k or (bias is not None and bias.shape != (n,)):
        raise ValueError(f"the input or the bias does not fit a weight of {n} x {k}")
    format = weight.format
    if not has_fitting_scales(weight):
        raise ValueError(f"scales of {list(weight.scale.shape)} do not fit a weight of {n} x {k}")
    if format.has_global_scale and not is_weight_only(gemm) and weight.input_global_scale is None:
        raise ValueError(f"an {gemm} product needs the input's global scale")
    if any(t is not None and t.device != x.device for t in (*weight.tensors().values(), bias)):
        raise ValueError(f"the weight and the bias must be on the input's device, {x.device}")


def _tile(source: _Input, weight: QuantizedWeight, operand: Operand, gpu: Architecture) -> Tile:
    if source.values.dtype == torch.float32:
        return SCALAR_TILES.prefill if operand == "fp32" else gpu.fp32_input_tile
    if operand == "fp32":
        tiles = SCALAR_TILES
    elif operand == "nvfp4" and gpu.nvfp4_tiles:
        tiles = gpu.nvfp4_tiles
    elif operand == "mx" and gpu.mx_tiles:
        tiles = gpu.mx_tiles
    elif operand in ("int8", "e4m3", "e4m3fnuz"):
        tiles = gpu.bytes_tiles
    else:
        tiles = gpu.widened_tiles
    tile = tiles.decode if len(source.values) <= DECODE_ROWS else tiles.prefill
    if operand == "mx":
        return replace(tile, k=tile.k * source.per_byte)
    if weight.group_index is not None:  # a step in flight would hold a scale for each value
        return replace(tile, stages=1)
    if (block := weight.format.block) and block[0] > 1:  # a tile must lie within one
        return replace(tile, n=min(tile.n, block[0]), k=min(tile.k, block[1]))
    return tile


def _quantize(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> tuple[_Input, Launch]:
    m, k = x.shape
    padded = k + -k % _PADDED_MULTIPLE

    def empty(columns: int, dtype: torch.dtype) -> Tensor:
        return x.new_empty((m, columns), dtype=dtype)

    format, kernel = weight.format, _KERNELS[weight.storage][0]
    code_type = torch.int8 if weight.codes.dtype == torch.int8 else torch.uint8
    buffers: dict[str, Any] = {}
    per_byte, config = format.codes_per_byte, f"1x{_QUANTIZER_STEP}, {_QUANTIZER_WARPS} warps"
    if format.has_e8m0_scales:
        element, carry = mx.input_rule(gemm)
        per_byte = 2 if element == E2M1 else 1
        buffers = {"ELEMENT": _ELEMENTS[per_byte], "CARRY": carry}
    if how := weight.inputs:
        kernel, is_shifted = _OTHER_QUANTIZERS[how.mode], how.mode == "asymmetric" or how.zero_point
        buffers["zero_points"] = empty(1, torch.float32) if is_shifted else None
        if "given" in kernel.arg_names:
            buffers["given"] = _given(x, how)
    buffers["codes"] = empty(padded // per_byte, code_type)
    if format.block:
        scale_type = torch.float32 if format.scale_dtype == "F32" else torch.uint8
        buffers["group_scales"] = empty(padded // format.block[1], scale_type)
    if "row_scales" in kernel.arg_names:
        buffers["row_scales"] = empty(1, torch.float32)
    if format.has_global_scale:
        buffers["global_scale"] = weight.input_global_scale
    sizes = {"K": k, "PADDED_K": padded, "STEP": _QUANTIZER_STEP, "num_warps": _QUANTIZER_WARPS}
    results = map(buffers.get, ("row_scales", "group_scales", "zero_points"))
    launch = Launch(kernel, m, {"x": x, **buffers, **sizes}, config)
    return _Input(buffers["codes"], padded, *results), launch


def _given(x: Tensor, how: InputRounding) -> Tensor:
    """The scale, then any zero point. Filled on the device, since a copy would wait for it."""
    if how.scale is None:
        return shared_scale(x)
    given = x.new_full((2,), how.scale, dtype=torch.float32)
    given[1:].fill_(how.zero_point)
    return given


def _multiply(
    source: _Input,
    weight: QuantizedWeight,
    bias: Tensor | None,
    y: Tensor,
    operand: Operand,
    gpu: Architecture,
) -> Launch:
    m, (n, k) = len(source.values), weight.shape
    tile = _tile(source, weight, operand, gpu)
    # Below sm89 even a pointer to e4m3 is refused: pass bytes unless the instruction reads e4m3.
    e4m3 = torch.float8_e4m3fn if operand in ("e4m3", "nvfp4") else torch.uint8
    x, x_scales = source.values, source.group_scales
    w, w_scales = weight.codes.contiguous(), weight.scale.contiguous()
    if w.dtype == torch.float8_e4m3fn:
        x, w = x.view(e4m3) if operand == "e4m3" else x, w.view(e4m3)
    if w_scales.dtype == torch.float8_e4m3fn:
        x_scales, w_scales = None if x_scales is None else x_scales.view(e4m3), w_scales.view(e4m3)
    kernel = _KERNELS[weight.storage][1]
    if gpu.is_turing and operand != "fp32":
        kernel, x, w = turing.gemm_turing, _as_words(x), _as_words(w) if operand == "int8" else w
    offered = {
        "x_row_scales": source.row_scales,
        "x_group_scales": x_scales,
        "x_zero_points": source.zero_points,
        "w_global_scale": weight.global_scale,
        "w_zero_points": None if weight.zero_point is None else weight.zero_point.contiguous(),
        "w_group_index": None if weight.group_index is None else weight.group_index.contiguous(),
        "PER_BYTE": weight.format.codes_per_byte,
        "GROUPS": weight.scale.shape[1],
        "RUN": _run_length(weight, tile),
        "X_ELEMENT": _ELEMENTS[source.per_byte],
        "W_ELEMENT": _ELEMENTS[weight.format.codes_per_byte],
        "STORAGE": weight.storage,
        "SHORT_SUMS": operand == "e4m3" and gpu.short_fp8_sums,
    }
    own = {name: value for name, value in offered.items() if name in kernel.arg_names}
    arguments = {
        "x": x,
        "w": w,
        "w_scales": w_scales,
        "bias": None if bias is None else bias.contiguous(),
        "y": y,
        "M": m,
        "N": n,
        "K": k,
        "X_K": source.columns,
        "OPERAND": operand,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    programs = -(-m // tile.m) * -(-n // tile.n)
    config = f"{'no tensor cores' if operand == 'fp32' else operand}, {tile}"
    if x.dtype == torch.float32:
        config += ", fp32 input"
    return Launch(kernel, programs, arguments | own, config, operand)


def _run_length(weight: QuantizedWeight, tile: Tile) -> int:
    """The most columns of a tile that always lie in one group."""
    if weight.group_index is not None:
        return 1
    groups = weight.scale.shape[1]
    return tile.k if groups == 1 else math.gcd(weight.shape[1] // groups, tile.k)


def _as_words(matrix: Tensor) -> Tensor:
    """As int32 if every row starts on a word, so that one load fills a register."""
    per_word = 4 // matrix.itemsize
    if matrix.shape[1] % per_word or matrix.storage_offset() % per_word:
        return matrix
    return matrix.view(-1).view(torch.int32)
