"""Compile the kernels for a GPU that need not be present, and inspect the result."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from qconvert.checkpoint.tensors import TORCH_DTYPES
from qconvert.errors import first_line
from qconvert.formats.base import Gemm, is_weight_only
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.gpu.architectures import DECODE_ROWS, Operand, architecture_named
from qconvert.kernels.gpu.launches import Launch, describe
from qconvert.kernels.interface import BUNDLED_GEMMS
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
    "fp16": r"\.f16\.f16|kind::f16|[\d_]f16$",
    "bf16": r"\.bf16\.bf16|kind::f16|bf16(_1k)?$",
}


@dataclass(frozen=True)
class Compiled:
    """`instruction` is None for a quantizer, and for what sm75 multiplies without tensor cores."""

    kernel: str
    gemm: Gemm
    config: str
    shared_bytes: int
    shared_limit: int
    instruction: str | None
    ok: bool
    problem: str
    target: str = ""


def compile_all(target_name: str, gemms: Iterable[Gemm] = tuple(BUNDLED_GEMMS)) -> list[Compiled]:
    """Every kernel and tile that `linear` launches on this target."""
    gpu = architecture_named(target_name)
    usual = torch.bfloat16 if TARGETS[target_name].has_bf16 else torch.float16
    results = []
    for gemm in gemms:
        inputs = [(1, usual), (DECODE_ROWS + 1, usual)]
        if is_weight_only(gemm):
            inputs.append((1, torch.float32))
        launches = {}
        for rows, dtype in inputs:
            x = torch.empty(rows, _WIDTH, dtype=dtype, device="meta")
            weight = empty_weight(gemm, _WIDTH, _WIDTH)
            for launch in describe(gemm, x, weight, x.new_empty(_WIDTH), gpu)[1]:
                launches[launch.config] = launch
        results += [inspect_launch(launch, gemm, target_name) for launch in launches.values()]
    return results


def empty_weight(gemm: Gemm, rows: int, columns: int) -> QuantizedWeight:
    """A weight with shapes and types, but no memory."""
    format = BUNDLED_GEMMS[gemm].format
    specs = [
        (format.code_dtype, (rows, columns // format.codes_per_byte)),
        (format.scale_dtype, format.scale_shape(rows, columns)),
        *[("F32", (1,))] * 2 * format.has_global_scale,
    ]
    tensors = (torch.empty(shape, dtype=TORCH_DTYPES[x], device="meta") for x, shape in specs)
    return QuantizedWeight(format, *tensors)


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
