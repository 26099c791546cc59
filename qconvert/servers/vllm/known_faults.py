"""The table of faults: what a release lacks or gets wrong, in the words that users see."""

from collections.abc import Callable
from functools import partial
from typing import Any

from qconvert.servers.base import REPORTED, UPGRADE, Evidence, Fault, Release, ServedModel
from qconvert.servers.releases.faults import parser_faults
from qconvert.servers.vllm.attention_faults import KV_FAULTS
from qconvert.targets.gpus import BLACKWELL, ROCM

_Test = Callable[[ServedModel], bool]

_CT = "model_executor/layers/quantization/compressed_tensors"
_ONLINE = "model_executor/layers/quantization/fp8.py"

_fault = partial(Fault, "server-fault")


def _uses(*schemes: str) -> _Test:
    return lambda s: s.is_compressed_tensors and not s.schemes.isdisjoint(schemes)


def _in_scheme(scheme: str, targets: str, evidence: Evidence, message: str, fix: str) -> Fault:
    def applies(s: ServedModel) -> bool:
        return (s.is_compressed_tensors or s.is_online) and scheme in s.schemes

    return _fault(scheme, applies, evidence, message, fix, targets)


def _in_experts(scheme: str, targets: str, evidence: Evidence, message: str) -> Fault:
    def applies(s: ServedModel) -> bool:
        return s.is_compressed_tensors and scheme in s.expert_schemes

    where = f"{scheme} experts"
    return Fault("server-fault-experts", where, applies, evidence, message, targets=targets)


def _lacks_groups(s: ServedModel) -> bool:
    declared = s.quantization_config or {}
    return "quant_method" in declared and "config_groups" not in declared


def _is_torchao_fp8(s: ServedModel) -> bool:
    # The type is spelled in many ways, and may differ by module. With none given, assume fp8.
    kind = str((s.quantization_config or {}).get("quant_type") or "float8").lower()
    return s.quant_method == "torchao" and ("float8" in kind or "fp8" in kind)


_INT8_FIX = (
    "upgrade to vLLM 0.22.0 or later and serve with `--linear-backend triton` (0.13.0 is the first "
    "with that kernel), or quantize with --scheme fp8-dynamic, which needs 0.9.2 on sm120"
)

_DENSE = (
    # Towers and transformers' code give a linear layer a batch dimension, which the kernel refuses.
    # Before 0.28 it was used only with VLLM_CPU_SGL_KERNEL=1.
    Fault(
        "server-fault-cpu",
        "int8",
        lambda s: _uses("int8")(s) and (s.runs_transformers or "int8" in s.tower_schemes),
        Evidence("model_executor/kernels/linear/scaled_mm/cpu.py", Release(0, 28), Release(0, 33)),
        "on a CPU with AMX, {server} fails with `mat1 must be a 2D tensor` on int8 layers in a "
        "tower, or in a model that it serves through transformers' code",
        UPGRADE + ", or try it on that machine with `qconvert verify --serve`",
        "cpu",
        "warning",
    ),
    _in_scheme(
        "fp8-dynamic",
        "blackwell-rtx",
        Evidence("_C.abi3.so, #17280, #20221", until=Release(0, 9, 2)),
        "{server} has no CUTLASS fp8 kernel for {target} (cutlass_scaled_mm_sm120), and fails "
        "with `Expected a.dtype() == torch::kInt8`",
        UPGRADE + "; the checkpoint need not change",
    ),
    _in_scheme(
        "int8",
        "blackwell-rtx",
        Evidence("_C.abi3.so, #20221", until=Release(0, 10)),
        '{server} has no int8 kernel for {target}: it prints only "!!!!", or fails with '
        "`Int8 not supported for this architecture`",
        _INT8_FIX,
    ),
    *(
        _in_scheme(
            "int8",
            targets,
            Evidence("_C.abi3.so, #28856", since, Release(0, 13)),
            "{server} has no int8 kernel for {target}, and fails with "
            "`Int8 not supported for this architecture` or `Int8 not supported on SM...`",
            _INT8_FIX,
        )
        for targets, since in (("blackwell-rtx", Release(0, 10)), ("blackwell-dc", None))
    ),
    _in_scheme(
        "nvfp4",
        "blackwell-rtx",
        Evidence("_C.abi3.so, #29711, #29715", until=Release(0, 12)),
        "the CUTLASS NVFP4 kernel of {server} runs sm100 code on {target}, and fails with "
        "`Error Internal` unless FlashInfer takes its place",
        UPGRADE + ", or quantize with --scheme nvfp4a16",
    ),
    _in_scheme(
        "fp8-block",
        "",
        Evidence(f"{_CT}/schemes/compressed_tensors_w8a8_fp8.py", until=Release(0, 11)),
        "{server} cannot load fp8-block from a compressed-tensors checkpoint",
        UPGRADE + ", or quantize with --scheme fp8-dynamic",
    ),
    _in_scheme(
        "fp8-block",
        "ampere",
        Evidence(f"{_CT}/schemes/compressed_tensors_w8a16_fp8.py", until=Release(0, 16)),
        "{server} has no fp8-block kernel for {target}: `Unsupported weight strategy`",
        UPGRADE + ", or quantize with --scheme int8",
    ),
    _fault(
        "fp8 and NVFP4",
        _uses("fp8-dynamic", "fp8-block", "nvfp4", "nvfp4a16"),
        Evidence(f"{_CT}/schemes/", until=Release(0, 16)),
        "{server} runs fp8 and NVFP4 weights only on sm80 and later",
        UPGRADE + ", or quantize with --scheme int8",
        targets="turing",
    ),
    _in_scheme(
        "nvfp4",
        ROCM,
        Evidence("model_executor/layers/quantization/utils/nvfp4_utils.py", until=Release(0, 20)),
        "{server} picks no NVFP4 kernel on {target}",
        UPGRADE + ", which emulates it, or quantize with --scheme auto",
    ),
    _in_scheme(
        "fp8-block",
        "cpu",
        Evidence("model_executor/kernels/linear/__init__.py", until=Release(0, 21)),
        "{server} has no fp8-block kernel for CPUs",
        UPGRADE + ", or quantize with --scheme int8",
    ),
    _in_scheme(
        "fp8-dynamic",
        "cpu",
        Evidence(
            "model_executor/kernels/linear/__init__.py",
            until=Release(0, 15),
            doubt="it lists none, but may fall back to torch",
        ),
        "{server} may have no fp8 kernel for CPUs",
        UPGRADE + ", or quantize with --scheme int8",
    ),
    _in_scheme(
        "fp8-dynamic",
        "cpu",
        Evidence(f"{_CT}/compressed_tensors.py", Release(0, 15), Release(0, 24)),
        "on a CPU, {server} takes fp8 for weight-only, which it has only for NVIDIA's GPUs",
        UPGRADE + ", or quantize with --scheme int8",
    ),
    _in_scheme(
        "fp8-dynamic",
        "sm121",
        Evidence("#35568, #40934", Release(0, 9, 2), Release(0, 22), REPORTED),
        "the fp8 kernels in some builds of {server} fail on {target} with "
        "`This kernel only supports sm120` or `Error Internal`",
        "use a recent vLLM that was built for sm121",
    ),
    _in_scheme(
        "fp8-block",
        "blackwell-rtx",
        Evidence("platforms/cuda.py, #47130, #47436, #51884", Release(0, 24), doubt=REPORTED),
        "{server} gives fp8-block to DeepGEMM on {target}, which has crashed at start-up in 0.24 "
        "and 0.27 (`Unknown recipe`, `Unknown SF transformation`)",
        "if it does, serve with VLLM_USE_DEEP_GEMM=0 (before 0.36, every matrix then needs rows "
        "in multiples of 128), or quantize with --scheme fp8-dynamic",
    ),
    _in_scheme(
        "fp8-block",
        "sm121",
        Evidence("#40758, #43367", Release(0, 11), Release(0, 24), REPORTED),
        "the fp8-block kernel in some builds of {server} fails on {target} with `Error Internal`",
        "use a recent vLLM that was built for sm121",
    ),
)

_UNQUANTIZED = (
    _fault(
        "--quantization",
        lambda s: s.is_online,
        Evidence(_ONLINE, until=Release(0, 14)),
        "{server} takes --quantization fp8 only on sm80 and later: "
        "`The quantization method fp8 is not supported for the current GPU`",
        UPGRADE + ", or quantize with --scheme int8",
        targets="turing",
    ),
    Fault(
        "server-fault-kv",
        "--quantization",
        lambda s: s.is_online and s.kv_cache_dtype == "fp8_e5m2",
        Evidence(_ONLINE, until=Release(0, 31)),
        "{server} refuses this cache beside --quantization fp8: "
        "`fp8_e5m2 kv-cache is not supported with fp8 checkpoints`",
        "serve with --kv-cache-dtype auto, or " + UPGRADE,
    ),
    *(
        _fault(
            "--quantization",
            lambda s: s.is_online,
            Evidence("_custom_ops.py", since, until, doubt),
            "{server} rounds the weights with a kernel that its build for CPUs lacks, and stops in "
            "`_C::static_scaled_fp8_quant`",
            "serve it without --quantization fp8, or quantize with --scheme int8",
            targets="cpu",
        )
        for since, until, doubt in (
            (None, Release(0, 32), "it was seen only in 0.32"),
            (Release(0, 32), Release(0, 33), ""),
            (Release(0, 33), None, "it was seen only in 0.32"),
        )
    ),
    _fault(
        "config_groups",
        lambda s: s.is_compressed_tensors and _lacks_groups(s),
        Evidence(f"{_CT}/compressed_tensors.py", Release(0, 15), Release(0, 17)),
        "{server} needs the key config_groups even if no weight is quantized, and stops with "
        "`KeyError: 'config_groups'`",
        "give quantization_config an empty config_groups, or " + UPGRADE,
    ),
)

_TOWERS_AND_EXPERTS = (
    Fault(
        "server-fault-tower",
        "vision tower",
        lambda s: s.is_compressed_tensors and "nvfp4" in s.tower_schemes,
        Evidence(f"{_CT}/schemes/compressed_tensors_w4a4_nvfp4.py, #29715", until=Release(0, 12)),
        "the NVFP4 layers of {server} drop a dimension of the 3-D input that a vision tower gives "
        "them, and it fails with `expected 3, got 2`",
        UPGRADE + ", or keep the tower in 16 bits: quantize without --quantize-vision",
        targets=BLACKWELL,  # elsewhere Marlin runs it, which keeps the shape
    ),
    Fault(
        "server-fault-experts",
        "experts",
        lambda s: s.is_compressed_tensors and s.has_mixed_experts,
        Evidence(f"{_CT}/compressed_tensors_moe.py", until=Release(0, 12)),
        "{server} builds all experts in the scheme of the target `Linear`, and some of these are "
        "in another, or in 16 bits",
        UPGRADE + ", or quantize all experts in the main scheme",
    ),
    _in_experts(
        "nvfp4",
        "",
        Evidence(f"{_CT}/compressed_tensors_moe.py", until=Release(0, 9, 2)),
        "{server} cannot load NVFP4 experts",
    ),
    _in_experts(
        "nvfp4",
        "blackwell-rtx",
        Evidence("_C.abi3.so, #29141", until=Release(0, 12)),
        "{server} has no kernel for NVFP4 experts on {target}: `no kernel image is available`",
    ),
    _in_experts(
        "nvfp4a16",
        "",
        Evidence(f"{_CT}/compressed_tensors_moe.py", until=Release(0, 14)),
        "{server} cannot load nvfp4a16 experts",
    ),
    _in_experts(
        "int8",
        ROCM,
        Evidence("model_executor/layers/fused_moe/oracle/int8.py", Release(0, 20), Release(0, 27)),
        "{server} takes int8 experts only on NVIDIA's GPUs: `No Int8 MoE backend supports`",
    ),
    _in_experts(
        "int8",
        "cpu",
        Evidence("model_executor/layers/fused_moe/oracle/int8.py", until=Release(0, 25)),
        "{server} has no kernel for int8 experts on CPUs",
    ),
)

_MX = (
    *(
        _fault(
            name,
            _uses(*schemes),
            Evidence(f"{_CT}/compressed_tensors.py", until=until),
            f"{{server}} cannot load {name} from a compressed-tensors checkpoint",
        )
        for name, schemes, until in (
            ("MXFP4", ("mxfp4", "mxfp4a16"), Release(0, 14)),
            ("MXFP8", ("mxfp8", "mxfp8a16"), Release(0, 20)),
        )
    ),
    *(
        _in_experts(
            scheme,
            "",
            Evidence(f"{_CT}/compressed_tensors_moe.py", until=Release(0, 15)),
            "{server} cannot load MXFP4 experts from a compressed-tensors checkpoint",
        )
        for scheme in ("mxfp4", "mxfp4a16")
    ),
)

_TORCHAO = Fault(
    "torchao-risk",
    "quantization_config",
    lambda s: _is_torchao_fp8(s) and (not s.target or s.target.is_in(BLACKWELL)),
    Evidence(
        "model_executor/layers/quantization/torchao.py, unslothai/unsloth#3902", doubt=REPORTED
    ),
    "fp8 in torchao's format runs on kernels that are not vLLM's, and on Blackwell those of "
    "fbgemm-gpu-genai 1.4.2 have failed with `cutlass cannot initialize`, as in Gemma 3's SigLIP "
    "tower on sm100",
    "install fbgemm-gpu-genai==1.4.1, or quantize the original model with qconvert: "
    "compressed-tensors checkpoints do not use that library",
)

FAULTS = (
    *_DENSE,
    *_UNQUANTIZED,
    *parser_faults("vllm"),
    *_TOWERS_AND_EXPERTS,
    *_MX,
    *KV_FAULTS,
    _TORCHAO,
)

# Between them, these checkpoints meet each fault that no scheme meets by itself.
EXAMPLES: tuple[dict[str, Any], ...] = (
    {"model_type": "qwen2_5_vl", "kv_cache_dtype": "fp8_e5m2"},
    {"quantization_config": {"format": "mixed-precision"}},
    {"quant_method": "torchao"},
    {"quant_method": "fp8", "is_online": True, "kv_cache_dtype": "fp8_e5m2"},
    {"quantization_config": {"quant_method": "compressed-tensors"}},
    {"has_mixed_experts": True},
    {"runs_transformers": True},
)
