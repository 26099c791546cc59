"""The kernel that SGLang gives a scheme, and the shapes that it takes.

Which class a release picks for compressed-tensors on each GPU, or the error that it raises, is
generated. What each class's kernel needs is written here.
"""

import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple, get_args

from qconvert.checkpoint.quantization.modelopt_algorithms import ModelOptScheme
from qconvert.formats.mx import FP4_BY_FP8
from qconvert.formats.schemes import WRITTEN, Scheme
from qconvert.servers.base import KernelRow, Release, ServingKernel
from qconvert.servers.generated import Part, part
from qconvert.servers.sglang.versions import sglang
from qconvert.targets.gpus import BLACKWELL, NVIDIA, ROCM, Generation, Target

FP8_ON_MARLIN = "runs FP8 with Marlin"  # a key of the part `modelopt`

_QUANTIZATION = "layers/quantization"
_SCHEMES = f"{_QUANTIZATION}/compressed_tensors/schemes"
_FROM_AMPERE = NVIDIA.removeprefix("turing ")
_WITH_FP8 = f"ada hopper {BLACKWELL} cdna3 cdna4"
_CAPABILITIES = {"turing": 75, "ampere": 80, "ada": 89, "hopper": 90}  # later ones meet any need
# The last whose kernel package is known to have no int8 code for Blackwell.
_INT8_FAILS_THROUGH = sglang(0, 5, 22)
# The generated table has no W4A8.
_W4AFP8, _W4AFP8_SINCE = WRITTEN["w4afp8-g128"], sglang(0, 5, 16)
_NO_INT8 = "`No implemented int8_scaled_mm for current compute capability`"
_NOT_KNOWN_TO_RUN = "SGLang picks it, but it is not known to run"
_NEEDS_AMX = "it runs only on CPUs with AMX"
_MARLIN_GROUPS = (0, 32, 64, 128)


class _Used(NamedTuple):
    kernel: ServingKernel
    source: str
    doubt: str = ""  # about its needs


# A string says why there is no kernel, and may be empty.
_Outcome = _Used | str

# Marlin's tiles are 64 x 128 or 128 x 64, and SGLang pads few matrices to them.
_MARLIN = ServingKernel(
    "Marlin", "fp8-weight-only", "weight-only", 64, 64, prefers=128, needs_either=128
)
_MARLIN_EXPERTS = ServingKernel(
    "Marlin", "nvfp4-weight-only", "weight-only", prefers=64, needs_width=64, needs_hidden=128
)
_MX_MARLIN = ServingKernel(
    "Marlin", "mxfp4-weight-only", "weight-only", prefers=64, needs_bf16=True
)
_BLOCK = ServingKernel("Triton", "fp8-block", needs_columns=128, prefers=128)


def dispatch() -> Part:
    return part("sglang", "dispatch")


def dispatch_key(scheme: Scheme, experts: bool) -> str:
    """Its name in the generated table. The choice depends on no group's size, nor on its order."""
    return re.sub(r"-g\d+", "-g128", scheme.name).removesuffix("-actorder") + " experts" * experts


def has(release: Release, feature: str) -> bool:
    return feature in dispatch().get(release, "features")


@cache
def kernel_rows(scheme: Scheme, experts: bool) -> tuple[KernelRow, ...]:
    rows = []
    for generation in get_args(Generation):
        outcomes = {x: _outcome(scheme, generation, x, experts) for x in dispatch().releases}
        for used in dict.fromkeys(x for x in outcomes.values() if isinstance(x, _Used)):
            releases = {release for release, x in outcomes.items() if x == used}
            for run in dispatch().runs(releases.__contains__, used.source):
                evidence = replace(run, doubt=used.doubt, unread_from=None)
                rows.append(KernelRow(generation, used.kernel, evidence))
    return tuple(rows)


def why_no_kernel(scheme: Scheme, target: Target, release: Release, experts: bool) -> str:
    outcome = _outcome(scheme, target.generation, release, experts)
    return outcome if isinstance(outcome, str) else ""


def _outcome(scheme: Scheme, generation: str, release: Release, experts: bool) -> _Outcome:
    if scheme.dialect == "mxfp4":
        return _gpt_oss(generation, release) if experts else ""
    if scheme.dialect != "compressed-tensors":
        return _of_other_tool(scheme, generation, release, experts)
    if scheme == _W4AFP8 and experts and release >= _W4AFP8_SINCE:
        kernel = ServingKernel(
            "CUTLASS W4A8", scheme.gemm, prefers=128, needs_width=128, needs_hidden=128
        )
        used = _Used(kernel, f"{_SCHEMES}/compressed_tensors_w4a8_fp8_moe.py")
        return used if generation == "hopper" else "its kernel is known only for sm90"
    seen = dispatch().get(release, dispatch_key(scheme, experts), {})
    for error in (x for x, group in seen.get("errors", {}).items() if _is_in(generation, group)):
        return f"`{error}`" if error else ""
    classes = (x for x, group in seen.get("classes", {}).items() if _is_in(generation, group))
    name = next(classes, "")
    if name == "W8A8Int8":
        return _int8(scheme, generation, release)
    if name == "W8A8Fp8":
        return _fp8(scheme, generation)
    if name == "W8A16Fp8":
        return _fp8_weights(scheme, generation)
    if name == "W8A8Fp8MoE":
        return _fp8_experts(scheme, generation)
    if "Mxfp4" in name:
        return _mxfp4(name, generation)
    if name == "W8A8MXFp8":
        return "`compressed-tensors MXFP8 W8A8 is only implemented on XPU`"
    if scheme.format.has_e8m0_scales:  # it was taken for another scheme
        return ""
    if name.startswith(("W4A4", "W4A16")):
        return _nvfp4(name.startswith("W4A4"), generation, release, experts, pads=False)
    if name.startswith("WNA16"):
        return _packed(name, scheme, generation, release)
    return ""


def _is_in(generation: str, group: str) -> bool:
    return generation in group.split()


def _int8(scheme: Scheme, generation: str, release: Release) -> _Outcome:
    source = f"{_SCHEMES}/compressed_tensors_w8a8_int8.py"
    if generation == "cpu":
        amx = ServingKernel("AMX", "int8", "native", 16, 32, prefers=32, unconfirmed=_NEEDS_AMX)
        is_plain = not (scheme.static_inputs or scheme.asymmetric_inputs)
        return _Used(amx, source) if is_plain else "it takes only dynamic, symmetric inputs"
    if _is_in(generation, ROCM):
        return "it imports int8_scaled_mm only for CUDA"
    kernel = ServingKernel("CUTLASS", "int8", needs_rows=8, needs_columns=16)
    if _is_in(generation, BLACKWELL):
        if release <= _INT8_FAILS_THROUGH:
            return _NO_INT8
        why = f"up to SGLang {_INT8_FAILS_THROUGH.version} its only kernel raises {_NO_INT8}"
        kernel = replace(kernel, unconfirmed=why)
    elif scheme.per_tensor:
        kernel = replace(kernel, unconfirmed="its kernel wants a scale for each row")
    return _Used(kernel, f"{source}, int8_gemm_kernel.cu of its kernel package, #28137")


def _fp8(scheme: Scheme, generation: str) -> _Outcome:
    source, fnuz = f"{_QUANTIZATION}/fp8_utils.py", "-fnuz" * (generation == "cdna3")
    if scheme.weights.block:
        names = {"hopper": "DeepGEMM", "blackwell-dc": "DeepGEMM", "blackwell-rtx": "CUTLASS"}
        kernel = replace(_BLOCK, name=names.get(generation, "Triton"), gemm=f"fp8-block{fnuz}")
        doubt = _NOT_KNOWN_TO_RUN * (generation == "cdna2")
        return _Used(replace(kernel, unconfirmed=doubt), source)
    if not _is_in(generation, _WITH_FP8):
        return "it calls torch._scaled_mm, which needs a GPU with fp8"
    if _is_in(generation, ROCM) or (scheme.per_tensor and scheme.dialect == "compressed-tensors"):
        return _Used(ServingKernel("torch._scaled_mm", f"fp8{fnuz}", "native", 16, 16), source)
    return _Used(ServingKernel("CUTLASS", "fp8"), source)  # Triton takes the other shapes


def _fp8_weights(scheme: Scheme, generation: str) -> _Outcome:
    source = f"{_QUANTIZATION}/marlin_utils_fp8.py"
    if _is_in(generation, _FROM_AMPERE):
        gemm = scheme.format.weight_only
        return _Used(replace(_MARLIN, gemm=gemm), source)
    if generation != "cpu":
        return "Marlin runs only on NVIDIA's GPUs"
    if not scheme.per_tensor:
        return "on a CPU it takes only one scale for each tensor"
    amx = ServingKernel("AMX", "fp8-weight-only", "weight-only", 16, 32, 32, unconfirmed=_NEEDS_AMX)
    return _Used(amx, f"{_SCHEMES}/compressed_tensors_w8a16_fp8.py")


def _fp8_experts(scheme: Scheme, generation: str) -> _Outcome:
    if not _is_in(generation, f"{_WITH_FP8} cdna2"):
        return "it has no weight-only kernel for them, and Triton has e4m3 only from sm89"
    gemm = scheme.storage + "-fnuz" * (generation == "cdna3")
    kernel = ServingKernel("Triton", gemm, unconfirmed=_NOT_KNOWN_TO_RUN * (generation == "cdna2"))
    if scheme.weights.block:
        kernel = replace(kernel, needs_width=128, needs_hidden=128, prefers=128)
    return _Used(kernel, f"{_SCHEMES}/compressed_tensors_w8a8_fp8_moe.py")


def _nvfp4(
    is_native: bool, generation: str, release: Release, experts: bool, pads: bool
) -> _Outcome:
    """`pads` says whether the class pads a dense matrix for the native kernel."""
    if not _is_in(generation, _FROM_AMPERE):
        return "its NVFP4 kernels run only on NVIDIA's GPUs from sm80"
    source = f"{_QUANTIZATION}/{'fp4_utils' if is_native else 'marlin_utils_fp4'}.py"
    name = "FlashInfer CuTe-DSL" if generation == "blackwell-dc" else "FlashInfer CUTLASS"
    if experts and is_native:
        kernel = ServingKernel("FlashInfer CUTLASS", "nvfp4", prefers=64, needs_width=64)
        return _Used(replace(kernel, needs_hidden=16), f"{_QUANTIZATION}/modelopt_quant.py")
    if experts:
        return _Used(_MARLIN_EXPERTS, f"{_SCHEMES}/compressed_tensors_w4a16_nvfp4_moe.py")
    if is_native and pads:
        return _Used(ServingKernel(name, "nvfp4", needs_columns=16, prefers=32), source)
    if is_native:
        doubt = "SGLang pads such a matrix for ModelOpt's checkpoints alone"
        return _Used(ServingKernel(name, "nvfp4", "native", 32, 32, prefers=32), source, doubt)
    kernel = replace(_MARLIN, gemm="nvfp4-weight-only")
    if has(release, "pads NVFP4 for Marlin"):
        kernel = replace(kernel, needs_rows=1, needs_columns=16, needs_either=1, prefers=64)
    return _Used(kernel, source)


def _mxfp4(name: str, generation: str) -> _Outcome:
    """Inputs stay in 16 bits, whatever the config says."""
    if not _is_in(generation, _FROM_AMPERE):
        return "its MXFP4 kernels run only on NVIDIA's GPUs from sm80"
    kernel = _MX_MARLIN
    if name.endswith("MoE"):
        kernel = replace(kernel, needs_width=64, needs_hidden=128)
    return _Used(kernel, f"{_SCHEMES}/compressed_tensors_w4a16_mxfp4{'_moe' * ('MoE' in name)}.py")


def _gpt_oss(generation: str, release: Release) -> _Outcome:
    """A release that lacks `quant_method: mxfp4` gets a finding of its own."""
    source = f"{_QUANTIZATION}/mxfp4.py, arg_groups/model_overrides/gpt_oss.py"
    kernel = ServingKernel("Triton", _MX_MARLIN.gemm, "weight-only", prefers=1)
    if generation == "turing":
        return "`Minimum capability: 80`"
    if generation in ("cdna2", "cdna3"):
        return "`not support mxfp4 computation`"
    if generation == "cpu":
        amx = _Used(replace(kernel, name="AMX", unconfirmed=_NEEDS_AMX), source)
        return amx if has(release, "gpt-oss on a CPU") else ""
    is_rtx = generation == "blackwell-rtx"
    if generation == "blackwell-dc" or (
        is_rtx and has(release, "gpt-oss with MXFP8 inputs on sm120")
    ):
        return _Used(ServingKernel("FlashInfer", FP4_BY_FP8, prefers=1), source)
    if is_rtx and not has(release, "gpt-oss on sm120"):
        kernel = replace(kernel, unconfirmed=_NOT_KNOWN_TO_RUN)
    names = {"hopper": "Marlin or Triton", "cdna4": "AITER or Triton"}
    return _Used(replace(kernel, name=names.get(generation, kernel.name)), source)


def _packed(name: str, scheme: Scheme, generation: str, release: Release) -> _Outcome:
    source = f"{_SCHEMES}/compressed_tensors_wNa16{'_moe' * name.endswith('MoE')}.py"
    if "Triton" in name:
        is_usual = scheme.weights.bits == 4 and scheme.weights.group in (32, 128)
        is_usual &= scheme.weights.symmetric
        kernel = ServingKernel("Triton", scheme.gemm, "weight-only", prefers=1)
        return _Used(replace(kernel, unconfirmed="" if is_usual else _NOT_KNOWN_TO_RUN), source)
    if not _is_in(generation, _FROM_AMPERE):
        return "Marlin runs only on NVIDIA's GPUs from sm80"
    if scheme.weights.group not in _MARLIN_GROUPS:
        return f"Marlin takes no groups of {scheme.weights.group}"
    kernel = replace(_MARLIN_EXPERTS if name.endswith("MoE") else _MARLIN, gemm=scheme.gemm)
    if scheme.weights.bits == 8 and not scheme.weights.symmetric:
        kernel = replace(kernel, unconfirmed="Marlin is not known to take 8-bit zero points")
    if not name.endswith("MoE") and has(release, "pads rows for Marlin"):
        kernel = replace(kernel, needs_rows=1)
    return _Used(kernel, source)


def _of_other_tool(scheme: Scheme, generation: str, release: Release, experts: bool) -> _Outcome:
    """`quant_method: fp8` and ModelOpt, whose configs each state a least capability."""
    is_fp4, is_modelopt = scheme.storage == "nvfp4", scheme.dialect == "modelopt"
    is_mixed = isinstance(scheme, ModelOptScheme) and scheme.is_mixed
    if scheme.format.has_e8m0_scales:
        return _modelopt_mxfp8(generation, is_mixed, experts)
    config = f"{'ModelOpt' * is_modelopt}Fp{4 if is_fp4 or is_mixed else 8}Config"
    least = dispatch().get(release, "least capability")[config]
    if _CAPABILITIES.get(generation, least) < least:
        return f"`Minimum capability: {least}`"
    if generation == "cpu":
        kernel = ServingKernel("AMX", scheme.format.weight_only, "weight-only", 16, 32, 32)
        used = _Used(replace(kernel, unconfirmed=_NEEDS_AMX), f"{_QUANTIZATION}/fp8.py")
        return "" if is_modelopt else used
    if is_modelopt and _is_in(generation, ROCM) and (is_fp4 or generation != "cdna4"):
        return "`quantization is currently not supported in ROCm`"
    if is_fp4:
        if not (scheme.inputs or has(release, "ModelOpt's W4A16_NVFP4")):
            return "it does not know that quant_algo"
        is_native = bool(scheme.inputs) and _is_in(generation, BLACKWELL)
        return _nvfp4(is_native, generation, release, experts, pads=True)
    is_native_class = not is_modelopt or (is_mixed and scheme.weights.block)
    if not (is_native_class or scheme.per_tensor):
        return "of ModelOpt's fp8 it reads only the quant_algo FP8"
    if experts:
        return _fp8_experts(scheme, generation)
    has_marlin = is_native_class or part("sglang", "modelopt").get(release, FP8_ON_MARLIN)
    return (_fp8_weights if generation == "ampere" and has_marlin else _fp8)(scheme, generation)


def _modelopt_mxfp8(generation: str, is_mixed: bool, experts: bool) -> _Outcome:
    """Alone, it goes to the method `mxfp8`, for which the loader renames the scales."""
    if _is_in(generation, BLACKWELL):
        doubt = "in a mix, only some classes find its scales under their name" * is_mixed
    elif generation == "cdna4" and not is_mixed:
        doubt = _NOT_KNOWN_TO_RUN
    elif _is_in(generation, "ada hopper") and not experts if is_mixed else generation == "cdna3":
        doubt = "it rounds the weights again, in blocks of 128, which is not emulated"
    else:
        return "`Minimum capability: 100`" * (not is_mixed)
    name = "FlashInfer" if _is_in(generation, BLACKWELL) else "Triton"
    kernel = ServingKernel(name, "mxfp8", needs_columns=32, prefers=32, unconfirmed=doubt)
    return _Used(kernel, f"{_QUANTIZATION}/fp8.py, modelopt_quant.py")
