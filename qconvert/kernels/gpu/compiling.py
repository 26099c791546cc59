"""Compile the kernels for a GPU that need not be present, and inspect the result."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from qconvert.checkpoint.tensors import TORCH_DTYPES
from qconvert.errors import first_line
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.schemes import Scheme
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.arranging import NIBBLES
from qconvert.kernels.gpu.architectures import DECODE_ROWS, Operand, architecture_named
from qconvert.kernels.gpu.launches import Launch, describe
from qconvert.kernels.interface import BUNDLED_GEMMS, VARIANTS, kind_name
from qconvert.kernels.samples import sample_rounding
from qconvert.targets.gpus import TARGETS

# Aligned, so that every load is pipelined: that takes the most shared memory.
_WIDTH = 4096
_TENSOR_MEMORY_COLUMNS = 512

_MMA = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)[\w.:]+")
# How the mnemonics of mma.sync and wgmma, of tcgen05 and of MFMA name each operand type.
_OPERAND_MARKS: dict[Operand, str] = {
    "int8": r"\.s8\.s8|kind::i8|_?i8$",
    "e4m3": r"\.e4m3\.e4m3|kind::f8f6f4|_f8f6f4$",
    "e4m3fnuz": r"_fp8_fp8$",
    "nvfp4": r"kind::mxf4nvf4",
    "mx": r"kind::mxf\w+\.block_scale|^v_mfma_scale_",
    "fp16": r"\.f16\.f16|kind::f16|[\d_]f16$",
    "bf16": r"\.bf16\.bf16|kind::f16|bf16(_1k)?$",
}


@dataclass(frozen=True)
class Compiled:
    """`instruction` is None for a quantizer, and for a product without tensor cores."""

    kernel: str
    gemm: Gemm
    config: str
    shared_bytes: int
    shared_limit: int
    instruction: str | None
    ok: bool
    problem: str
    target: str = ""
    variant: str = ""

    @property
    def kind(self) -> str:
        return kind_name(self.gemm, self.variant)


def compile_all(target_name: str, gemms: Iterable[Gemm] = tuple(BUNDLED_GEMMS)) -> list[Compiled]:
    """Every kernel and tile that `linear` launches on this target, in each of their variants."""
    kinds = ((gemm, x) for gemm in gemms for x in (None, *VARIANTS.get(gemm, ())))
    return [result for kind in kinds for result in compile_kind(target_name, *kind)]


def compile_kind(target_name: str, gemm: Gemm, variant: Scheme | None = None) -> list[Compiled]:
    gpu = architecture_named(target_name)
    usual = torch.bfloat16 if TARGETS[target_name].has_bf16 else torch.float16
    inputs = [(1, usual), (DECODE_ROWS + 1, usual)]
    if is_weight_only(gemm) and not variant:
        inputs.append((1, torch.float32))
    launches = {}
    for rows, dtype in inputs:
        x = torch.empty(rows, _WIDTH, dtype=dtype, device="meta")
        weight = empty_weight(gemm, _WIDTH, _WIDTH, variant)
        for launch in describe(gemm, x, weight, x.new_empty(_WIDTH), gpu)[1]:
            launches[launch.config] = launch
    results = (inspect_launch(launch, gemm, target_name) for launch in launches.values())
    return [replace(x, variant=variant.name if variant else "") for x in results]


def empty_weight(
    gemm: Gemm, rows: int, columns: int, variant: Scheme | None = None
) -> QuantizedWeight:
    """A weight as a GPU holds it, with shapes and types but no memory."""
    scheme = variant or BUNDLED_GEMMS[gemm]
    format, how = scheme.format, scheme.weights
    scale_shape, extras = format.scale_shape(rows, columns), dict[str, Any]()

    def empty(dtype: str, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="meta")

    if format.has_global_scale:
        extras = {"global_scale": empty("F32", 1), "input_global_scale": empty("F32", 1)}
    if format.is_packed_in_words:
        group = how.group or columns
        format = NIBBLES if how.bits == 4 and columns % 2 == 0 else format
        scale_shape = rows, -(-columns // group)
        extras["zero_point"] = None if how.symmetric else empty("F32", *scale_shape)
        extras["group_index"] = empty("I64", columns) if how.reordered or columns % group else None
    codes = empty(format.code_dtype, rows, columns // format.codes_per_byte)
    scale = empty(format.scale_dtype, *scale_shape)
    return QuantizedWeight(format, codes, scale, inputs=sample_rounding(scheme), **extras)


def inspect_launch(launch: Launch, gemm: Gemm, target_name: str) -> Compiled:
    limit = TARGETS[target_name].shared_kib * 1024
    shared, instruction, problem = 0, None, ""
    try:
        binary = compile_launch(launch, target_name)
    except Exception as error:  # Triton's passes and assemblers raise many types
        problem = f"does not compile: {_reason(error)}"
    else:
        shared = binary.metadata.shared
        instruction = _native_instruction(binary, launch.operand)
        if shared > limit:
            problem = f"needs {shared} bytes of shared memory, and has {limit}"
        elif (getattr(binary.metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
            problem = f"needs more than {_TENSOR_MEMORY_COLUMNS} columns of tensor memory"
        elif launch.operand in _OPERAND_MARKS and not instruction:
            problem = f"the assembly holds no {launch.operand} matrix instruction"
    name = launch.kernel.__name__
    return Compiled(name, gemm, launch.config, shared, limit, instruction, not problem, problem)


def compile_launch(launch: Launch, target_name: str) -> Any:
    """The binary that `launch.run()` would use: Triton's own binder specialises the arguments."""
    target = triton_target(target_name)
    backend, kernel, arguments = make_backend(target), launch.kernel, launch.arguments
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, arguments, *binder(**arguments))
    return triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))


def triton_target(target_name: str) -> GPUTarget:
    if target_name.startswith("gfx"):
        return GPUTarget("hip", target_name, 64)
    return GPUTarget("cuda", int(target_name.removeprefix("sm")), 32)


def _native_instruction(binary: Any, operand: Operand | None) -> str | None:
    if operand not in _OPERAND_MARKS:
        return None
    found = _MMA.findall(binary.asm.get("ptx") or binary.asm["amdgcn"])
    return next((name for name in found if re.search(_OPERAND_MARKS[operand], name)), None)


def _reason(error: BaseException) -> str:
    """Triton wraps an error once for each function, and opens each text with a source listing."""
    if error.__cause__:
        return _reason(error.__cause__)
    return getattr(error, "error_message", None) or first_line(error)
