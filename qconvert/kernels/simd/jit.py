"""Compiles a kernel for this CPU when it is first called, and runs it on torch's own threads."""

import ctypes
import platform
import threading
from array import array
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from llvmlite import binding, ir

from qconvert.kernels.simd.vectors import (
    F16,
    F32,
    F64,
    FIRST_ARGUMENT,
    I8,
    I16,
    I64,
    Code,
    Pointer,
    Value,
)

if TYPE_CHECKING:
    from torch import Tensor

# By the names of torch's and numpy's types.
_ELEMENTS = {
    **dict.fromkeys(["int8", "uint8", "float8_e4m3fn"], I8),
    **dict.fromkeys(["bfloat16", "uint16"], I16),
    "int64": I64,
    "float16": F16,
    "float32": F32,
    "float64": F64,
}
# For fewer values than this, waking the threads costs more than it saves.
_LEAST_SHARED_WORK = 1 << 16

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Argument: TypeAlias = "Tensor | np.ndarray | int | str | None"
_COMPILING = threading.Lock()


@cache
def can_compile() -> bool:
    """The kernels decode through fp16, which this CPU must convert in hardware."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return True
    return bool(_host_features().get("f16c"))


def register_lanes() -> int:
    """The fp32 values to keep in each of 16 accumulators. ARM has 32 registers of 4."""
    return 16 if _host_features().get("avx512f") else 8


@cache
def has_fast_bf16_pairs() -> bool:
    """AVX-512's instruction. Its speed is measured only on AMD's CPUs, which alone have SSE4a."""
    return all(_host_features().get(feature) for feature in ("avx512bf16", "sse4a"))


@cache
def _host_features() -> binding.FeatureMap:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        return binding.get_host_cpu_features()
    except RuntimeError:
        return binding.FeatureMap()


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    """The entry to the OpenMP that torch links. A second pool would spin on the same cores."""
    import torch

    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [_Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def threads_for(values: int) -> int:
    """All of torch's threads or one: OpenMP ends the threads that a smaller team leaves out."""
    import torch

    return torch.get_num_threads() if values >= _LEAST_SHARED_WORK else 1


class Kernel:
    """Decorates a function that emits a loop. There is one compilation for each set of types.

    A tensor or an array arrives as a `Pointer` and an integer as a `Value`; strings and None arrive
    as they are. Nothing checks bounds.
    """

    def __init__(self, emit: Callable[..., None]) -> None:
        self._emit = emit
        self._entries: dict[tuple[object, ...], Callable[[int], None]] = {}
        self._engines: list[binding.ExecutionEngine] = []  # they own the machine code

    def __call__(self, *arguments: Argument, threads: int = 1) -> None:
        words = [0] * FIRST_ARGUMENT
        types: list[object] = []
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
                types.append(int)
            elif argument is None or isinstance(argument, str):
                types.append(argument)
            elif isinstance(argument, np.ndarray):
                words.append(argument.ctypes.data)
                types.append(argument.dtype)
            else:
                words.append(argument.data_ptr())
                types.append(argument.dtype)
        key = tuple(types)
        if (entry := self._entries.get(key)) is None:
            with _COMPILING:
                entry = self._entries.get(key) or self._entries.setdefault(key, self._compile(key))
        packed = array("q", words)
        address = packed.buffer_info()[0]
        if threads > 1 and (parallel := _openmp_parallel()):
            parallel(entry, address, threads, 0)
        else:
            entry(address)

    def _compile(self, types: tuple[object, ...]) -> Callable[[int], None]:
        features = _host_features().flatten()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), features, opt=2, jit=True
        )
        module = binding.parse_assembly(str(self._trace(types)))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The loops are already vectors, so a light optimization is enough, and quick.
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        self._engines.append(engine)
        return _Entry(engine.get_function_address("kernel"))

    def _trace(self, types: tuple[object, ...]) -> ir.Module:
        module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])
        code = Code(ir.Function(module, signature, "kernel"))
        words = ((code.words + index).load() for index in count(FIRST_ARGUMENT))
        self._emit(code, *(_parameter(kind, words) for kind in types))
        code.builder.ret_void()
        return module


def _parameter(kind: object, words: Iterator[Value]) -> object:
    if kind is int:
        return next(words)
    if kind is None or isinstance(kind, str):
        return kind
    word, element = next(words), _ELEMENTS[str(kind).removeprefix("torch.")]
    return Pointer(word.code, word.code.builder.inttoptr(word.llvm, element.as_pointer()), element)
