"""What a release does with AWQ and GPTQ checkpoints: which kernels it has, and what they take."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qconvert.servers.qweight import facts

from ..source import Source, Unreadable, parsed
from ..syntax import function

SERVERS = ("vllm", "sglang")

_FOLDERS = {"vllm": "model_executor/layers/quantization", "sglang": "srt/layers/quantization"}
# The classes that a config gets when Marlin does not take it, and when it does. vLLM merged them.
_PLAIN = {"gptq": ("GPTQConfig",), "awq": ("AWQConfig", "AutoAWQConfig")}
_MARLIN = {
    "gptq": ("GPTQMarlinConfig", "AutoGPTQConfig"),
    "awq": ("AWQMarlinConfig", "AutoAWQConfig"),
}


def read(source: Source) -> dict[str, Any]:
    folder = _FOLDERS[source.name]
    files = source.files(*(f"{folder}/{x}" for x in ("*gptq*.py", "gptq/**/*.py")))
    files += source.files("srt/hardware_backend/gpu/quantization/gptq*.py")
    gptq = _text(files)
    files += source.files(*(f"{folder}/{x}" for x in ("*awq*.py", "awq/**/*.py")))
    classes = {
        x.name: x for file in files for x in parsed(file).body if isinstance(x, ast.ClassDef)
    }

    def code(names: Iterable[str]) -> str:
        return "\n".join(ast.unparse(classes[x]) for x in names if x in classes)

    utilities = _text(source.files(f"{folder}/utils/gptq_utils.py", f"{folder}/utils.py"))
    marlin = _text(source.files(f"{folder}/**/marlin_utils.py"))
    if not (least := re.search(r"device_capability < (\d+)", marlin)) or not code(_MARLIN["gptq"]):
        raise Unreadable("it has no class for GPTQ on Marlin, or no least capability for that")
    calls = re.findall(r"\bgptq_gemm\((.*?)\n\s*\)", gptq, re.S)
    has_exllama = "gptq_gemm(" in gptq and "kernel has been removed" not in gptq
    cpu = (f"{folder}/cpu_wna16.py", "model_executor/**/mixed_precision/cpu.py")
    found: dict[str, Any] = {
        facts.MARLIN_FROM: int(least[1]),
        facts.MARLIN_PADS: "def marlin_padded_nk" in marlin,
        facts.ONLY_MARLIN: not code(_PLAIN["gptq"]),
        facts.EXLLAMA: has_exllama,
        facts.EXLLAMA_READS_V2: has_exllama and any("v2" in x for x in calls),
        facts.TRITON_GPTQ: "GPTQTritonLinearScheme" in classes,
        facts.ON_CPU: bool(source.files(*cpu)) or "CPUGPTQConfig" in classes,
        facts.AWQ_IN_BF16: _takes_bf16(next(classes[x] for x in _PLAIN["awq"] if x in classes)),
        facts.AWQ_MARLIN_ON_ROCM: "is_cuda_alike" in code(_MARLIN["awq"]),
        facts.REFUSES_DESC_ACT: "desc_act=True) is no longer" in utilities,
        facts.SKIPS_PLAIN_EXPERTS: "def is_moe_layer_gptq_quantized" in utilities,
        facts.MATCHES_PARTS: "def resolve_dynamic_fused_shards" in utilities,
        facts.LOW_BIT_AUTO_ROUND: "humming" in _text(source.files(f"{folder}/inc/**/*wna16*.py")),
    }
    for packing in _PLAIN:
        plain, fast = code(_PLAIN[packing]), code(_MARLIN[packing])
        found[facts.PLAIN_EXPERTS.format(packing)] = "MoeWNA16Config" in plain
        found[facts.UNTILED_EXPERTS.format(packing)] = "MoeWNA16Config" in fast
        skips = "maybe_update_config" in fast or "CheckpointMixin" in fast
        found[facts.SKIPS_PLAIN.format(packing)] = skips
    return {key: value for key, value in found.items() if value}


def _text(files: Iterable[Path]) -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def _takes_bf16(config: ast.ClassDef) -> bool:
    """SGLang's answer has a branch for NPUs, after that for GPUs."""
    returned = function(config, "get_supported_act_dtypes").body[-1]
    assert isinstance(returned, ast.Return) and returned.value
    value = returned.value
    return "bfloat16" in ast.unparse(value.body if isinstance(value, ast.IfExp) else value)
