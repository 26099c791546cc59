"""Which kernel vLLM gives each scheme on each target, and the shapes that it wants.

Read from vLLM 0.35: model_executor/kernels/linear/ and the compressed-tensors schemes.
"""

from dataclasses import dataclass, replace
from typing import Literal

from qconvert.formats.schemes import FP8_DYNAMIC, INT8, Gemm, Scheme
from qconvert.targets.gpus import Target
from qconvert.targets.servers import NEWEST, Server

VLLM_VERSION = "0.35"

Mode = Literal["native", "weight-only", "dequantized"]


@dataclass(frozen=True)
class ServingKernel:
    """Multiples apply to one rank's matrix.

    A matrix that misses `needs_*` cannot run. One that misses `prefers` is padded on every
    forward pass, or gets a slower kernel.
    """

    name: str
    gemm: Gemm
    mode: Mode = "native"
    needs_rows: int = 1
    needs_columns: int = 1
    prefers: int = 16
    server_flags: tuple[str, ...] = ()
    unconfirmed: str = ""
    source: str = ""
    needs_width: int = 1
    needs_hidden: int = 1
    shapes_unconfirmed: str = ""


_INT8_CUTLASS = ServingKernel("CUTLASS", "int8")
_INT8_TRITON = ServingKernel("Triton", "int8")
# CUTLASS claims every CUDA device, then raises "Int8 not supported on SM..." on Blackwell.
_INT8_BLACKWELL = replace(_INT8_TRITON, server_flags=("--linear-backend", "triton"))

_FP8_MARLIN = ServingKernel("Humming or Marlin", "fp8-weight-only", "weight-only", prefers=128)
_FP8_ROCM = ServingKernel("torch._scaled_mm", "fp8", needs_rows=16, needs_columns=16)

_BLOCK = ServingKernel("DeepGEMM or CUTLASS", "fp8-block", needs_columns=128, prefers=128)
_BLOCK_TRITON = replace(_BLOCK, name="Triton")
_BLOCK_MARLIN = replace(_FP8_MARLIN, gemm="fp8-block-weight-only")

_FP4 = ServingKernel("FlashInfer CUTLASS", "nvfp4", prefers=32)
_FP4_MARLIN = replace(_FP4, name="Marlin", gemm="nvfp4-weight-only", mode="weight-only", prefers=64)
_FP4_HUMMING = replace(_FP4_MARLIN, name="Humming", prefers=128)

# By scheme, then by targets. A target that is not listed refuses the scheme.
_KERNELS: dict[str, dict[str, ServingKernel]] = {
    "int8": {
        "sm75 sm80 sm86 sm89 sm90": _INT8_CUTLASS,
        "sm100 sm103 sm120 sm121": _INT8_BLACKWELL,
        "gfx90a gfx942 gfx950": _INT8_TRITON,
        "cpu": ServingKernel("oneDNN", "int8"),
    },
    "fp8-dynamic": {
        "sm75 sm80 sm86": _FP8_MARLIN,
        "sm89 sm90 sm100 sm103 sm120 sm121": ServingKernel("CUTLASS", "fp8"),
        "gfx942": replace(_FP8_ROCM, gemm="fp8-fnuz"),
        "gfx950": _FP8_ROCM,
        "cpu": ServingKernel("torch._scaled_mm", "fp8", "dequantized", prefers=32),
    },
    "fp8-block": {
        "sm75 sm80 sm86 sm89": _BLOCK_MARLIN,
        "sm90 sm100 sm103": _BLOCK,
        "sm120 sm121": replace(_BLOCK, needs_rows=128),
        "gfx90a": replace(_BLOCK_TRITON, unconfirmed="vLLM picks it, but it is not known to run"),
        "gfx942": replace(_BLOCK_TRITON, gemm="fp8-block-fnuz"),
        "gfx950": _BLOCK_TRITON,
        "cpu": replace(_BLOCK, name="AMX", unconfirmed="it runs only on CPUs with AMX"),
    },
    "nvfp4": {
        "sm75 sm80 sm86 sm89": _FP4_MARLIN,
        "sm90": _FP4_HUMMING,
        "sm100 sm103": replace(_FP4, name="FlashInfer CuTe-DSL"),
        "sm120 sm121": _FP4,
        "gfx90a gfx942 gfx950": replace(_FP4, name="emulation", mode="dequantized", prefers=16),
    },
    "nvfp4a16": {
        "sm75 sm80 sm86 sm89 sm120 sm121": _FP4_MARLIN,
        "sm90": _FP4_HUMMING,
        "sm100 sm103": replace(_FP4_MARLIN, name="FlashInfer CuTe-DSL"),
    },
}


def serving_kernel(
    scheme: Scheme, target: Target, server: Server = NEWEST, experts: bool = False
) -> ServingKernel | None:
    """None where vLLM refuses the scheme."""
    for names, kernel in _KERNELS[scheme.name].items():
        if target.name in names.split():
            return kernel
    return None


def default_scheme(target: Target) -> Scheme:
    kernel = serving_kernel(FP8_DYNAMIC, target)
    return FP8_DYNAMIC if kernel and kernel.mode == "native" else INT8


def served_gemm(scheme: Scheme, target: Target | None, experts: bool = False) -> Gemm:
    """The arithmetic that `target` applies; with no target or no kernel, the scheme's own."""
    kernel = serving_kernel(scheme, target, experts=experts) if target else None
    return kernel.gemm if kernel else scheme.gemm
