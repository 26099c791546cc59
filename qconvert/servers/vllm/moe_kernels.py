"""The kernels of vLLM's routed experts, which are gated. Laid out like linear_kernels.py."""

from dataclasses import replace

from qconvert.servers.base import Evidence, KernelRow, Release, ServingKernel
from qconvert.servers.vllm.linear_kernels import UTILS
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

EXPERT_KERNELS: dict[str, tuple[KernelRow, ...]] = {
    "int8": _INT8,
    "fp8-dynamic": _FP8,
    "fp8-block": _FP8_BLOCK,
    "nvfp4": _NVFP4,
    "nvfp4a16": _NVFP4A16,
}
