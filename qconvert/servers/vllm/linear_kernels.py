"""The kernels of vLLM's linear layers.

By scheme; the first row that fits wins, so older releases come first. A target with no row
refuses the scheme.
"""

from dataclasses import replace

from qconvert.formats.mx import AMD_FP4
from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel
from qconvert.targets.gpus import BLACKWELL, NVIDIA, ROCM

_LINEAR = "model_executor/kernels/linear"
_CHOICE = f"{_LINEAR}/__init__.py"
UTILS = "model_executor/layers/quantization/utils"
FROM_AMPERE = NVIDIA.removeprefix("turing ")

_CUTLASS = Evidence(f"{_LINEAR}/*/cutlass.py, _custom_ops.py")
_TRITON = Evidence(f"{_LINEAR}/*/triton.py")
_CPU = Evidence(f"{_LINEAR}/*/cpu.py")
_TORCH = Evidence(f"{_LINEAR}/fp8/pytorch.py")
_MARLIN = Evidence(f"{_CHOICE}, {UTILS}/marlin_utils.py")
_HUMMING = Evidence(f"{UTILS}/humming/priority.py")
_FLASHINFER = Evidence(f"model_executor/kernels/linear/nvfp4/flashinfer.py, {UTILS}/nvfp4_utils.py")
_MARLIN_UNPADDED = Evidence(f"{UTILS}/marlin_utils.py, #45295", until=Release(0, 24))
_FP4_UNPADDED = Evidence(f"{UTILS}/nvfp4_utils.py, #31099", until=Release(0, 16))


def _unpadded(marlin: ServingKernel) -> ServingKernel:
    """Marlin's tiles are 64 x 128 or 128 x 64, so a width of 128 fits with any hidden size."""
    return replace(marlin, name="Marlin", needs_rows=64, needs_columns=64, prefers=128)


_INT8_TRITON = ServingKernel("Triton", "int8")


def _int8_without(kernel: str, since: Release, until: Release) -> KernelRow:
    avoiding = replace(_INT8_TRITON, server_env=(f"VLLM_DISABLED_KERNELS={kernel}",))
    return KernelRow(BLACKWELL, avoiding, Evidence("envs.py, #54311", since, until))


_INT8 = (
    # CUTLASS claims every CUDA device, but has no int8 code for Blackwell.
    _int8_without("CutlassScaledMMLinearKernel", Release(0, 13), Release(0, 15)),
    _int8_without("CutlassInt8ScaledMMLinearKernel", Release(0, 15), Release(0, 22)),
    KernelRow(
        BLACKWELL,
        replace(_INT8_TRITON, server_flags=("--linear-backend", "triton")),
        Evidence(f"{_CHOICE}, #54311", since=Release(0, 22)),
    ),
    KernelRow(NVIDIA, ServingKernel("CUTLASS", "int8"), _CUTLASS),
    KernelRow(ROCM, _INT8_TRITON, _TRITON),
    KernelRow("cpu", ServingKernel("oneDNN", "int8"), _CPU),
)

_FP8_MARLIN = ServingKernel("Humming or Marlin", "fp8-weight-only", "weight-only", prefers=128)
_FP8_TORCH = ServingKernel("torch._scaled_mm", "fp8")
_FP8_ROCM = replace(_FP8_TORCH, needs_rows=16, needs_columns=16)

_FP8 = (
    KernelRow("turing ampere", _unpadded(_FP8_MARLIN), _MARLIN_UNPADDED),
    KernelRow("turing ampere", _FP8_MARLIN, _MARLIN),
    # No release needs 16: since 0.21 CUTLASS pads, and before that Triton took such a matrix.
    KernelRow(f"ada hopper {BLACKWELL}", ServingKernel("CUTLASS", "fp8"), _CUTLASS),
    KernelRow("cdna3", replace(_FP8_ROCM, gemm="fp8-fnuz"), _TORCH),
    KernelRow("cdna4", _FP8_ROCM, _TORCH),
    KernelRow("cpu", replace(_FP8_TORCH, mode="dequantized", prefers=32), _CPU),
)

_BLOCK = ServingKernel("DeepGEMM or CUTLASS", "fp8-block", needs_columns=128, prefers=128)
_BLOCK_TRITON = replace(_BLOCK, name="Triton")
_BLOCK_MARLIN = replace(_FP8_MARLIN, gemm="fp8-block-weight-only")
_BLOCK_RULE = Evidence(f"{_LINEAR}/fp8/deep_gemm.py, {UTILS}/fp8_utils.py")

_FP8_BLOCK = (
    KernelRow("ada", _BLOCK_TRITON, Evidence(f"{_LINEAR}/*/marlin.py", until=Release(0, 29))),
    KernelRow("turing ampere", _unpadded(_BLOCK_MARLIN), _MARLIN_UNPADDED),
    KernelRow("turing ampere ada", _BLOCK_MARLIN, _MARLIN),
    KernelRow("hopper blackwell-dc", _BLOCK, _BLOCK_RULE),
    KernelRow(
        "blackwell-rtx",
        replace(_BLOCK, name="CUTLASS", needs_rows=128),
        Evidence("platforms/cuda.py, #47990", until=Release(0, 24)),
    ),
    # DeepGEMM takes rows in multiples of 64. The rest go to CUTLASS, which crashes on them.
    KernelRow(
        "blackwell-rtx",
        replace(_BLOCK, needs_rows=64),
        Evidence("utils/deep_gemm.py, #47990", until=Release(0, 36)),
    ),
    # Since then CUTLASS declines them, and a later kernel takes them.
    KernelRow("blackwell-rtx", _BLOCK, Evidence(f"{_LINEAR}/fp8/cutlass.py")),
    KernelRow(
        "cdna2",
        replace(_BLOCK_TRITON, unconfirmed="vLLM picks it, but it is not known to run"),
        _TRITON,
    ),
    KernelRow("cdna3", replace(_BLOCK_TRITON, gemm="fp8-block-fnuz"), _TRITON),
    KernelRow("cdna4", _BLOCK_TRITON, _TRITON),
    KernelRow(
        "cpu", replace(_BLOCK, name="AMX", unconfirmed="it runs only on CPUs with AMX"), _CPU
    ),
)

_FP4 = ServingKernel("FlashInfer CUTLASS", "nvfp4", needs_columns=16, prefers=32)
_FP4_EMULATED = replace(_FP4, name="emulation", mode="dequantized", prefers=16)
_FP4_MARLIN = replace(_FP4, name="Marlin", gemm="nvfp4-weight-only", mode="weight-only", prefers=64)
_FP4_HUMMING = replace(_FP4_MARLIN, name="Humming", prefers=128)

_NVFP4 = (
    KernelRow("turing ampere ada hopper", _unpadded(_FP4_MARLIN), _MARLIN_UNPADDED),
    KernelRow("turing ampere ada", _FP4_MARLIN, _MARLIN),
    KernelRow("hopper", _FP4_HUMMING, _HUMMING),
    KernelRow(
        BLACKWELL, replace(_FP4, name="CUTLASS", needs_rows=32, needs_columns=32), _FP4_UNPADDED
    ),
    KernelRow(
        "blackwell-dc",
        replace(_FP4, name="FlashInfer CuTe-DSL"),
        replace(_FLASHINFER, since=Release(0, 24)),
    ),
    KernelRow(BLACKWELL, _FP4, _FLASHINFER),
    KernelRow(ROCM, _FP4_EMULATED, Evidence(_CHOICE)),
)

_NVFP4A16 = (
    KernelRow(NVIDIA, _unpadded(_FP4_MARLIN), _MARLIN_UNPADDED),
    KernelRow("turing ampere ada blackwell-rtx", _FP4_MARLIN, _MARLIN),
    KernelRow("hopper", _FP4_HUMMING, _HUMMING),
    KernelRow("blackwell-dc", replace(_FP4_MARLIN, name="FlashInfer CuTe-DSL"), _FLASHINFER),
)

MX_MARLIN = ServingKernel("Marlin", "mxfp4-weight-only", "weight-only", prefers=64, needs_bf16=True)
_MX4 = ServingKernel("FlashInfer CuTe-DSL", "mxfp4", prefers=32)
_MX4_EMULATED = replace(_MX4, name="emulation", gemm=AMD_FP4, mode="dequantized")
_MX4_FLASHINFER = Evidence(f"{_LINEAR}/mxfp4/flashinfer.py", since=Release(0, 22))
_MX4_ROCM = Evidence(f"{_LINEAR}/mxfp4/aiter.py, emulation.py", since=Release(0, 27))
_MX4_CPU = replace(
    MX_MARLIN, name="AMX", needs_rows=32, prefers=32, unconfirmed="it runs only on CPUs with AMX"
)
# FlashInfer's kernel claims sm120 too, and stops there: `mm_fp4 does not support backend`.
_MX4_AVOIDING = replace(MX_MARLIN, server_flags=("--linear-backend", "marlin"))
_MX4_REFUSED = replace(_MX4_FLASHINFER, source=f"{_MX4_FLASHINFER.source}, #51783")

# vLLM goes by the weights alone, so where it can, it rounds the inputs of mxfp4a16 too.
_MXFP4 = (
    KernelRow("blackwell-dc", _MX4, _MX4_FLASHINFER),
    KernelRow(
        "blackwell-rtx", _unpadded(_MX4_AVOIDING), replace(_MX4_REFUSED, until=Release(0, 24))
    ),
    KernelRow("blackwell-rtx", _MX4_AVOIDING, _MX4_REFUSED),
    KernelRow(FROM_AMPERE, _unpadded(MX_MARLIN), _MARLIN_UNPADDED),
    KernelRow(FROM_AMPERE, MX_MARLIN, _MARLIN),
    KernelRow("cdna4", replace(_MX4, name="AITER", gemm=AMD_FP4), _MX4_ROCM),
    KernelRow("cdna2 cdna3", _MX4_EMULATED, _MX4_ROCM),
    KernelRow(
        "cpu",
        replace(_MX4_CPU, needs_bf16=False),
        Evidence(f"{_LINEAR}/mxfp4/cpu.py", since=Release(0, 36)),
    ),
)
_MX4_DECODED = replace(_MX4_EMULATED, gemm=MX_MARLIN.gemm)
_MXFP4A16 = (
    KernelRow("cdna2 cdna3", _MX4_DECODED, replace(_MX4_ROCM, since=Release(0, 36))),
    *_MXFP4,
)

MX8_MARLIN = replace(MX_MARLIN, gemm="mxfp8-weight-only")
MX8_TURING = replace(
    MX8_MARLIN,
    needs_bf16=False,
    unconfirmed="vLLM picks Marlin, which is not known to take e8m0 scales without bfloat16",
)
MX8_EMULATED = ServingKernel("emulation", MX8_MARLIN.gemm, "dequantized", prefers=32)
_MX8 = ServingKernel("FlashInfer", "mxfp8", prefers=32)
_MX8_FLASHINFER = Evidence(f"{_LINEAR}/mxfp8/flashinfer.py")

_MXFP8 = (
    # It asserts 128 rows and columns. Later releases give a smaller matrix to Marlin.
    KernelRow(
        BLACKWELL, replace(_MX8, least_size=128), replace(_MX8_FLASHINFER, until=Release(0, 31))
    ),
    KernelRow(BLACKWELL, _MX8, _MX8_FLASHINFER),
    KernelRow("turing", _unpadded(MX8_TURING), _MARLIN_UNPADDED),
    KernelRow("turing", MX8_TURING, _MARLIN),
    KernelRow(NVIDIA, _unpadded(MX8_MARLIN), _MARLIN_UNPADDED),
    KernelRow(NVIDIA, MX8_MARLIN, _MARLIN),
    KernelRow(
        "cdna4",
        replace(_MX8, name="Triton or AITER", prefers=128),
        Evidence(f"{_LINEAR}/mxfp8/rocm_native.py", since=Release(0, 24)),
    ),
    KernelRow(ROCM, MX8_EMULATED, Evidence(f"{_LINEAR}/mxfp8/emulation.py")),
)

DENSE_KERNELS: dict[str, tuple[KernelRow, ...]] = {
    "int8": _INT8,
    "fp8-dynamic": _FP8,
    "fp8-block": _FP8_BLOCK,
    "nvfp4": _NVFP4,
    "nvfp4a16": _NVFP4A16,
    "mxfp4": _MXFP4,
    "mxfp4a16": _MXFP4A16,
    "mxfp8": _MXFP8,
    "mxfp8a16": _MXFP8,
}
