"""The platform's own quantized GEMMs, torch's and vLLM's, called as a server calls them.

They are given codes that `formats/` has rounded, so only the matrix product is theirs. Padding and
layouts follow vLLM 0.36: model_executor/kernels/linear/.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qconvert.checkpoint.quantization.packing import pack
from qconvert.formats import fp8, int8, mx, nvfp4
from qconvert.formats.base import Gemm
from qconvert.formats.fp8 import FP8_BLOCK
from qconvert.formats.inputs import codes_of
from qconvert.formats.number_types import E4M3_FNUZ
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.arranging import has_four_bits
from qconvert.kernels.interface import BUNDLED_GEMMS
from qconvert.targets.gpus import BLACKWELL, ROCM, Target

_VLLM_OPS = "vllm._custom_ops"
_VLLM_QUANTIZATION = "vllm.model_executor.layers.quantization"

_BYTE_INPUTS: dict[Gemm, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "int8": int8.round_input,
    "fp8": fp8.round_input,
    "fp8-fnuz": partial(fp8.round_input, kind=E4M3_FNUZ),
    "fp8-block": fp8.round_input_groups,
    "fp8-block-fnuz": partial(fp8.round_input_groups, kind=E4M3_FNUZ),
}


class NotInThisVersion(Exception):
    """The installed vLLM keeps a kernel elsewhere, which says nothing against the machine."""


@dataclass(frozen=True)
class Product:
    """`run` is the platform's call alone; `finish` applies the scales that it does not take."""

    run: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda y: y


def _has_no_zero_point(scheme: Scheme) -> bool:
    return not scheme.asymmetric_inputs


def _has_zero_point(scheme: Scheme) -> bool:
    return scheme.asymmetric_inputs


def _suits_marlin(scheme: Scheme) -> bool:
    how = scheme.weights
    has_type = how.bits == 4 or (how.bits == 8 and how.symmetric)
    return has_type and not how.reordered and how.group in (0, 32, 64, 128)


@dataclass(frozen=True)
class PlatformKernel:
    """A `LinearKernel` for 2-D inputs. A server never sends it a shape that misses `needs`."""

    name: str
    prepare: Callable[[Gemm, Tensor, QuantizedWeight], Product]
    gemm: Gemm
    targets: str
    needs: tuple[int, int] = (1, 1)  # multiples of N and K
    least_cuda: tuple[int, int] = (0, 0)
    takes: Callable[[Scheme], bool] = _has_no_zero_point

    def __call__(
        self, gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None
    ) -> Tensor:
        product = self.prepare(gemm, x, weight)
        y = product.finish(product.run())[: len(x), : weight.shape[0]]
        return (y if bias is None else y + bias).to(x.dtype)


def platform_kernels(
    gemm: Gemm, target: Target, n: int, k: int, dtype: torch.dtype, variant: Scheme | None = None
) -> list[PlatformKernel]:
    """Those that must work on a sound machine, vLLM's first. This does not import vLLM."""
    if dtype != torch.float16 and not (dtype == torch.bfloat16 and target.has_bf16):
        return []
    has_vllm = find_spec("vllm") is not None
    cuda = tuple(int(part) for part in (torch.version.cuda or "0.0").split(".")[:2])
    return [
        kernel
        for kernel in _KERNELS
        if kernel.gemm == gemm
        and kernel.takes(variant or BUNDLED_GEMMS[gemm])
        and target.is_in(kernel.targets)
        and n % kernel.needs[0] == k % kernel.needs[1] == 0
        and cuda >= kernel.least_cuda
        and (has_vllm or not kernel.name.startswith("vLLM"))
    ]


def _from_vllm(module: str, name: str) -> Any:
    try:
        function = getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # something that vLLM needs is missing: the installation is broken
        function = None
    if function is None:
        raise NotInThisVersion(f"this vLLM has no {module}.{name}")
    return function


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Zeros up to these multiples. torch pads bytes, but not every kind of 8-bit float."""
    plain = matrix.view(torch.uint8) if matrix.element_size() == 1 else matrix
    extra = (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)
    return pad(plain, extra).contiguous().view(matrix.dtype)


def _byte_operands(
    gemm: Gemm, x: Tensor, weight: QuantizedWeight
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The input's codes and scales, then the weight's, in the types that the GPU multiplies."""
    is_fnuz = fp8.input_type(gemm) == E4M3_FNUZ
    if weight.inputs:
        codes, scale, _ = codes_of(x.float(), weight.inputs)
        scale = scale.view(-1, 1)
        codes, scale = (codes / 2, scale * 2) if is_fnuz else (codes, scale)
    else:
        codes, scale = _BYTE_INPUTS[gemm](x.float())
    if not is_fnuz:
        return codes.to(weight.codes.dtype), scale, weight.codes, weight.scale
    # As fnuz the same bytes are worth half, and that of minus zero is NaN.
    stored = weight.codes.view(torch.uint8)
    halved = stored.masked_fill(stored == 0x80, 0).view(torch.float8_e4m3fnuz)
    return codes.to(torch.float8_e4m3fnuz), scale, halved, weight.scale * 2


def _scaled_by(m: int, rows: Tensor, columns: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda sums: sums[:m, : len(columns)].float() * columns.T * rows


def _torch_int8(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    a, a_scale, b, b_scale = _byte_operands(gemm, x, weight)
    # On a GPU it refuses 16 rows or fewer.
    a, b = _padded(a, 1 if x.is_cpu else 32, 16), _padded(b, 16, 16).T
    return Product(lambda: torch._int_mm(a, b), _scaled_by(len(x), a_scale, b_scale))


def _torch_fp8(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    """With unit scales: the one form that every GPU with fp8 has."""
    a, a_scale, b, b_scale = _byte_operands(gemm, x, weight)
    a, b, one = _padded(a, 1, 16), _padded(b, 16, 16).T, a_scale.new_ones(1)
    wide = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32  # fp16 would overflow
    return Product(
        lambda: torch._scaled_mm(a, b, one, one, out_dtype=wide),
        _scaled_by(len(x), a_scale, b_scale),
    )


def _torch_fp8_rocm(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    if x.dtype != torch.bfloat16:  # the only type that hipBLASLt scales by rows
        return _torch_fp8(gemm, x, weight)
    a, a_scale, b, b_scale = _byte_operands(gemm, x, weight)
    a_scale = a_scale.expand(len(x), 1).contiguous()
    return Product(lambda: torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=x.dtype))


def _block_operands(
    gemm: Gemm, x: Tensor, weight: QuantizedWeight
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both scales are column-major, and the rows a multiple of four."""
    a, a_scale, b, b_scale = _byte_operands(gemm, _padded(x, 4, 1), weight)
    column_major = a_scale.new_empty(a_scale.T.shape).T.copy_(a_scale)
    return a, b.T, column_major, b_scale.T


def _torch_fp8_block(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    operands = _block_operands(gemm, x, weight)
    return Product(lambda: torch._scaled_mm(*operands, out_dtype=x.dtype))


def swizzled(scales: Tensor) -> Tensor:
    """Block scales as the instruction reads them: tiles of 128 x 4, each stored as 32 x 4 x 4."""
    whole = _padded(scales, 128, 4).view(torch.uint8)
    tiles = whole.unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
    return tiles.transpose(1, 3).reshape(whole.shape).view(scales.dtype)


def _nvfp4_operands(
    x: Tensor, weight: QuantizedWeight
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Codes padded to 32 values each way, their scales, and the factor of the sums."""
    assert weight.global_scale is not None and weight.input_global_scale is not None
    values, scales = nvfp4.round_input(x.float(), weight.input_global_scale)
    codes = _padded(nvfp4.pack(values), 1, 16), _padded(weight.codes, 32, 16)
    alpha = weight.input_global_scale.reciprocal() * weight.global_scale.reciprocal()
    return *codes, swizzled(scales.to(torch.float8_e4m3fn)), swizzled(weight.scale), alpha


def _torch_nvfp4(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    a, b, a_scale, b_scale, alpha = _nvfp4_operands(x, weight)
    pairs = torch.float4_e2m1fn_x2
    operands = a.view(pairs), b.view(pairs).T, a_scale.flatten(), b_scale.flatten()
    # The sums lack the global scales, so fp16 would overflow.
    return Product(
        lambda: torch._scaled_mm(*operands, out_dtype=torch.bfloat16), lambda y: y.float() * alpha
    )


def _torch_mxfp8(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    values, scales = mx.round_input(x.float(), gemm)
    a = values.to(torch.float8_e4m3fn)
    a_scale, b_scale = (
        swizzled(each).flatten().view(torch.float8_e8m0fnu) for each in (scales, weight.scale)
    )
    return Product(lambda: torch._scaled_mm(a, weight.codes.T, a_scale, b_scale, out_dtype=x.dtype))


def _vllm_cutlass(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    multiply = _from_vllm(_VLLM_OPS, "cutlass_scaled_mm")
    a, a_scale, b, b_scale = _byte_operands(gemm, x, weight)
    if a.is_floating_point():  # int8 is not padded: this very function hands odd shapes to Triton
        a, b, b_scale = _padded(a, 1, 16), _padded(b, 16, 16), _padded(b_scale, 16, 1)
    return Product(lambda: multiply(a, b.T, a_scale, b_scale, x.dtype))


def _vllm_cutlass_shifted(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    """A static zero point is folded into the sums of the weight's codes."""
    multiply = _from_vllm(_VLLM_OPS, "cutlass_scaled_mm_azp")
    assert weight.inputs
    codes, scale, zero_points = codes_of(x.float(), weight.inputs)
    sums = weight.codes.sum(1, dtype=torch.int32)[None]
    is_static = weight.inputs.mode == "static"
    shifts = (sums * weight.inputs.zero_point, None) if is_static else (sums, zero_points.int())
    operands = codes.to(torch.int8), weight.codes.T, scale, weight.scale
    return Product(partial(multiply, *operands, x.dtype, *shifts))


def _vllm_marlin(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    """vLLM's own functions bring the weight into Marlin's layout."""
    (n, k), bits = weight.shape, 4 if has_four_bits(weight.codes) else 8
    types, nothing = _from_vllm("vllm.scalar_type", "scalar_types"), x.new_empty(0).int()
    sizes = {"size_k": k, "size_n": n}

    def utility(name: str) -> Any:
        return _from_vllm(f"{_VLLM_QUANTIZATION}.utils.marlin_utils", name)

    words = torch.from_numpy(pack(weight.codes.cpu().numpy(), bits)).to(x.device).T.contiguous()
    repack = _from_vllm(_VLLM_OPS, "gptq_marlin_repack")
    scales, groups = weight.scale.T.to(x.dtype).contiguous(), weight.scale.shape[1]
    zero_points, code_type = nothing, types.uint4b8 if bits == 4 else types.uint8b128
    if weight.zero_point is not None:
        unsigned, code_type = (weight.zero_point.T + 8).int().contiguous(), types.uint4
        zero_points = utility("marlin_zero_points")(
            unsigned, size_k=groups, size_n=n, num_bits=bits
        )
    # Until 0.30 these functions also took an order of the columns, which was empty for none.
    order = {"g_idx": nothing, "g_idx_sort_indices": nothing, "is_k_full": True}
    multiply = _bound(
        utility("apply_gptq_marlin_linear"),
        order,
        input=x,
        weight=_bound(repack, {"perm": nothing}, b_q_weight=words, num_bits=bits, **sizes)(),
        weight_scale=utility("marlin_permute_scales")(scales, group_size=k // groups, **sizes),
        weight_zp=zero_points,
        workspace=utility("marlin_make_workspace_new")(x.device),
        wtype=code_type,
        output_size_per_partition=n,
        input_size_per_partition=k,
    )
    return Product(multiply)


def _bound(function: Any, if_taken: dict[str, Any], **arguments: Any) -> Callable[[], Tensor]:
    taken = signature(function)
    arguments |= {name: x for name, x in if_taken.items() if name in taken.parameters}
    try:
        taken.bind(**arguments)
    except TypeError as error:
        raise NotInThisVersion(f"this vLLM's {function.__name__} differs: {error}") from error
    return partial(function, **arguments)


def _vllm_triton_int8(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    module = f"{_VLLM_QUANTIZATION}.compressed_tensors.triton_scaled_mm"
    multiply = _from_vllm(module, "triton_scaled_mm")
    a, a_scale, b, b_scale = _byte_operands(gemm, x, weight)
    return Product(lambda: multiply(a, b.T, a_scale, b_scale, x.dtype))


def _vllm_cutlass_block(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    multiply = _from_vllm(_VLLM_OPS, "cutlass_scaled_mm")
    return Product(partial(multiply, *_block_operands(gemm, x, weight), x.dtype))


def _vllm_triton_block(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    multiply = _from_vllm(f"{_VLLM_QUANTIZATION}.utils.fp8_utils", "w8a8_triton_block_scaled_mm")
    a, a_scale, b, b_scale = _byte_operands(gemm, x, weight)
    return Product(lambda: multiply(a, b, a_scale, b_scale, [FP8_BLOCK, FP8_BLOCK], x.dtype))


def _vllm_cutlass_nvfp4(gemm: Gemm, x: Tensor, weight: QuantizedWeight) -> Product:
    multiply = _from_vllm(_VLLM_OPS, "cutlass_scaled_fp4_mm")
    return Product(partial(multiply, *_nvfp4_operands(x, weight), x.dtype))


_CUTLASS, _TRITON, _SCALED_MM = "vLLM CUTLASS", "vLLM Triton", "torch._scaled_mm"

# Weight-only floats have no row: vLLM prepares them for Marlin only as part of a layer.
_KERNELS = (
    PlatformKernel(_CUTLASS, _vllm_cutlass, "int8", "turing ampere ada hopper"),
    PlatformKernel(
        _CUTLASS,
        _vllm_cutlass_shifted,
        "int8",
        "turing ampere ada hopper",
        (16, 16),
        takes=_has_zero_point,
    ),
    PlatformKernel(
        "vLLM Marlin",
        _vllm_marlin,
        "int-weight-only",
        f"ampere ada hopper {BLACKWELL}",
        (64, 128),
        takes=_suits_marlin,
    ),
    PlatformKernel(_TRITON, _vllm_triton_int8, "int8", f"{BLACKWELL} {ROCM}"),
    PlatformKernel(_CUTLASS, _vllm_cutlass, "fp8", f"ada hopper {BLACKWELL}"),
    PlatformKernel(_CUTLASS, _vllm_cutlass_block, "fp8-block", f"hopper {BLACKWELL}", (128, 128)),
    PlatformKernel(_TRITON, _vllm_triton_block, "fp8-block", "cdna2 cdna4", (1, 128)),
    PlatformKernel(_TRITON, _vllm_triton_block, "fp8-block-fnuz", "cdna3", (1, 128)),
    PlatformKernel(_CUTLASS, _vllm_cutlass_nvfp4, "nvfp4", BLACKWELL, (1, 16)),
    PlatformKernel(
        "torch._int_mm", _torch_int8, "int8", f"ampere ada hopper {BLACKWELL} cdna3 cdna4 cpu"
    ),
    PlatformKernel(_SCALED_MM, _torch_fp8, "fp8", f"ada hopper {BLACKWELL} cpu"),
    PlatformKernel(_SCALED_MM, _torch_fp8_rocm, "fp8", "cdna4", (16, 16)),
    PlatformKernel(_SCALED_MM, _torch_fp8_rocm, "fp8-fnuz", "cdna3", (16, 16)),
    # cuBLASLt wants each row of the weight's scales to hold a multiple of four.
    PlatformKernel(_SCALED_MM, _torch_fp8_block, "fp8-block", "hopper", (128, 512), (12, 9)),
    PlatformKernel(_SCALED_MM, _torch_nvfp4, "nvfp4", "blackwell-dc", (1, 16), (12, 8)),
    PlatformKernel(_SCALED_MM, _torch_mxfp8, "mxfp8", "blackwell-dc", (16, 32), (12, 8)),
)
