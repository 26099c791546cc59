"""The kernels of vLLM's routed experts, which are gated. Laid out like linear_kernels.py."""

from dataclasses import replace

from qconvert.formats.mx import AMD_FP4
from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel
from qconvert.servers.vllm.linear_kernels import (
    FROM_AMPERE,
    MX8_EMULATED,
    MX8_MARLIN,
    MX8_TURING,
    MX_MARLIN,
    UTILS,
)
from qconvert.targets.gpus import BLACKWELL, NVIDIA, ROCM

_MOE = "model_executor/layers/fused_moe"

_INT8_CHOICE = Evidence(f"{_MOE}/oracle/int8.py")
_FP8_CHOICE = Evidence(f"{_MOE}/oracle/fp8.py")
_FP4_CHOICE = Evidence(f"{_MOE}/oracle/nvfp4.py")
_BLOCK_RULE = Evidence(f"{_MOE}/oracle/fp8.py, {UTILS}/fp8_utils.py")
_FP4_LAYOUT = f"{UTILS}/flashinfer_fp4_moe.py"
_CPU = Evidence(f"{_MOE}/experts/cpu_moe.py")
_NOT_KNOWN_TO_RUN = "vLLM picks it, but it is not known to run"

_INT8 = (
    KernelRow(
        f"{NVIDIA} {ROCM}",
        ServingKernel("Triton", "int8"),
        _INT8_CHOICE,
    ),
    KernelRow(
        "cpu",
        ServingKernel(
            "AMX, Arm, POWER or ZenDNN",
            "int8",
            needs_hidden=32,
            prefers=32,
            unconfirmed="on x86 it needs AMX or zentorch",
        ),
        _CPU,
    ),
)

_FP8_TRITON = ServingKernel("Triton", "fp8")
_FP8_MARLIN = ServingKernel("Marlin", "fp8-weight-only", "weight-only", needs_hidden=64, prefers=64)

_FP8 = (
    KernelRow(
        "turing ampere",
        replace(_FP8_MARLIN, needs_width=64, prefers=128),
        Evidence(f"{UTILS}/marlin_utils_fp8.py", until=Release(0, 25)),
    ),
    KernelRow("turing ampere", _FP8_MARLIN, Evidence(f"{UTILS}/marlin_utils_fp8.py")),
    KernelRow(
        "hopper blackwell-dc",
        ServingKernel("CUTLASS", "fp8", needs_width=16, needs_hidden=16),
        replace(_FP8_CHOICE, doubt="vLLM checks no shape here, but dense CUTLASS needs 16"),
    ),
    KernelRow("ada blackwell-rtx cdna4", _FP8_TRITON, _FP8_CHOICE),
    KernelRow("cdna3", replace(_FP8_TRITON, gemm="fp8-fnuz"), _FP8_CHOICE),
    KernelRow("cdna2", replace(_FP8_TRITON, unconfirmed=_NOT_KNOWN_TO_RUN), _FP8_CHOICE),
)

# The loader checks the width before any kernel could pad it.
_BLOCK = ServingKernel("Triton", "fp8-block", needs_width=128, needs_hidden=128, prefers=128)

_FP8_BLOCK = (
    KernelRow(
        "turing ampere",
        replace(_FP8_MARLIN, gemm="fp8-block-weight-only", needs_width=128, prefers=128),
        _BLOCK_RULE,
    ),
    KernelRow("ada hopper cdna4", _BLOCK, _BLOCK_RULE),
    KernelRow("blackwell-dc", replace(_BLOCK, name="FlashInfer TRT-LLM"), _BLOCK_RULE),
    KernelRow("blackwell-rtx", replace(_BLOCK, name="DeepGEMM or Triton"), _BLOCK_RULE),
    KernelRow("cdna3", replace(_BLOCK, gemm="fp8-block-fnuz"), _BLOCK_RULE),
    KernelRow("cdna2", replace(_BLOCK, unconfirmed=_NOT_KNOWN_TO_RUN), _BLOCK_RULE),
    KernelRow(
        "cpu", replace(_BLOCK, name="AMX", unconfirmed="it runs only on CPUs with AMX"), _CPU
    ),
)

_FP4 = ServingKernel("FlashInfer TRT-LLM", "nvfp4", needs_width=16, needs_hidden=16, prefers=64)
# Block scales come in tiles of 128 rows, and gate and up cannot be padded as one matrix.
_FP4_CUTLASS = replace(_FP4, name="FlashInfer CUTLASS", needs_width=64)
_FP4_WEIGHTS = replace(_FP4, gemm="nvfp4-weight-only", mode="weight-only")
_FP4_HUMMING = replace(_FP4_WEIGHTS, name="Humming", prefers=128)
_FP4_MARLIN = replace(_FP4_WEIGHTS, name="Marlin", needs_hidden=64)
_FP4_MARLIN_UNPADDED = replace(_FP4_MARLIN, needs_width=64, prefers=128)
_FP4_MARLIN_RULE = Evidence(f"{UTILS}/marlin_utils_fp4.py")
_FP4_MARLIN_OLD = replace(_FP4_MARLIN_RULE, until=Release(0, 24))

_NVFP4 = (
    KernelRow("turing ampere ada hopper", _FP4_MARLIN_UNPADDED, _FP4_MARLIN_OLD),
    KernelRow("turing ampere ada", _FP4_MARLIN, _FP4_MARLIN_RULE),
    KernelRow("hopper", _FP4_HUMMING, _FP4_CHOICE),
    KernelRow(
        BLACKWELL,
        replace(_FP4_CUTLASS, name="CUTLASS"),
        Evidence(_FP4_LAYOUT, until=Release(0, 14), doubt="this release neither pads nor checks"),
    ),
    KernelRow(
        "blackwell-dc",
        replace(_FP4_CUTLASS, name="CUTLASS or TRT-LLM"),
        Evidence(
            _FP4_LAYOUT, until=Release(0, 17), doubt="only the CUTLASS kernel checks the width"
        ),
    ),
    KernelRow("blackwell-dc", _FP4, Evidence(_FP4_LAYOUT)),
    KernelRow("blackwell-rtx", _FP4_CUTLASS, Evidence(_FP4_LAYOUT)),
    KernelRow(ROCM, replace(_FP4, name="emulation", mode="dequantized", prefers=16), _FP4_CHOICE),
)

_NVFP4A16 = (
    KernelRow(NVIDIA, _FP4_MARLIN_UNPADDED, _FP4_MARLIN_OLD),
    KernelRow(f"turing ampere ada {BLACKWELL}", _FP4_MARLIN, _FP4_MARLIN_RULE),
    KernelRow("hopper", _FP4_HUMMING, _FP4_CHOICE),
)

_MX4_CHOICE = Evidence(f"{_MOE}/oracle/mxfp4.py")
_MX4_CHOSEN = replace(_MX4_CHOICE, since=Release(0, 36))  # from then on, it pads any width too
_MX4_FIXED = Evidence(
    "model_executor/layers/quantization/compressed_tensors/compressed_tensors_moe/",
    until=Release(0, 36),
)
_MX4_CUTLASS = ServingKernel("CUTLASS", "mxfp4", prefers=128)
_MX4_UNPADDED = (
    KernelRow(
        "blackwell-dc",
        replace(_MX4_CUTLASS, needs_width=128, needs_hidden=128),
        replace(_MX4_FIXED, since=Release(0, 20), doubt="0.36 pads to it, and these check nothing"),
    ),
    KernelRow(
        FROM_AMPERE, replace(MX_MARLIN, needs_width=64, needs_hidden=64, prefers=128), _MX4_FIXED
    ),
)
_MX4_AMX = replace(MX_MARLIN, name="AMX", prefers=32, unconfirmed="it runs only on CPUs with AMX")
_MX4_WEIGHTS = {
    "blackwell-dc": replace(MX_MARLIN, name="FlashInfer TRT-LLM", prefers=128),
    "hopper": replace(MX_MARLIN, name="Triton"),
    "ampere ada blackwell-rtx": replace(MX_MARLIN, prefers=128),
    ROCM: replace(MX_MARLIN, name="Triton or AITER"),
    "cpu": _MX4_AMX,
}
_MXFP4A16 = (*_MX4_UNPADDED, *(KernelRow(k, x, _MX4_CHOSEN) for k, x in _MX4_WEIGHTS.items()))
_MXFP4 = (
    KernelRow("blackwell-dc", _MX4_CUTLASS, _MX4_CHOSEN),
    # That is with VLLM_ROCM_USE_AITER=1. Without it, inputs stay in 16 bits.
    KernelRow("cdna4", replace(_MX4_CUTLASS, name="AITER", gemm=AMD_FP4), _MX4_CHOSEN),
    *_MXFP4A16,
)

# For `quant_method: mxfp4`. The server pads every size itself.
GPT_OSS_KERNELS = tuple(
    KernelRow(
        targets,
        replace(kernel, prefers=1),
        replace(_MX4_CHOICE, since=Release(0, 22)) if kernel is _MX4_AMX else _MX4_CHOICE,
    )
    for targets, kernel in _MX4_WEIGHTS.items()
)

_MX8_CHOICE = Evidence(f"{_MOE}/oracle/mxfp8.py")
_MX8_ROCM = replace(_MX8_CHOICE, since=Release(0, 24))
_MX8 = ServingKernel("FlashInfer TRT-LLM", "mxfp8", needs_width=128, needs_hidden=128, prefers=128)
_MX8_MARLINS = ("turing", MX8_TURING), ("ampere ada hopper blackwell-rtx", MX8_MARLIN)
_MX8_UNPADDED = Evidence(f"{UTILS}/marlin_utils_fp8.py", until=Release(0, 25))

_MXFP8 = (
    KernelRow(
        "blackwell-dc",
        _MX8,
        replace(_MX8_CHOICE, doubt="vLLM checks no shape here, but its scales lie in such tiles"),
    ),
    *(
        KernelRow(targets, replace(x, needs_width=64, needs_hidden=64, prefers=128), _MX8_UNPADDED)
        for targets, x in _MX8_MARLINS
    ),
    *(KernelRow(targets, replace(x, needs_hidden=64), _MX8_CHOICE) for targets, x in _MX8_MARLINS),
    KernelRow("cdna4", ServingKernel("Triton or AITER", "mxfp8", prefers=128), _MX8_ROCM),
    KernelRow(ROCM, MX8_EMULATED, _MX8_ROCM),
)

EXPERT_KERNELS: dict[str, tuple[KernelRow, ...]] = {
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
