"""Optional parts of a server. If the error arose in one, the user can do without it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from qconvert.options import flag


class Feature(NamedTuple):
    """`settings` switch it on, and `place` is found in the tracebacks and errors of its code.

    `is_resolved` says that a server's dump of all its settings also shows its own choice.
    `is_likely` is false where most errors in that code would arise without the setting too.
    """

    settings: str
    place: str
    is_resolved: bool = False
    is_likely: bool = True


_DRAFT = r"(?<![a-z])(mtp|nextn|eagle|dflash|draft|spec_decode|speculative)"
_EXPERTS = r"(?<![a-z])moe(?!\w*\.py.{0,20}in (forward|load_w))|fusedmoe|expert"
_SPLIT = rf"(?s)\A(?!.*(KeyError|no parameter)).*({_EXPERTS})"  # it changes shapes, not names
_LINEAR = r"gemm|scaled_mm|mm_fp4|kernels/linear"
_ATTENTION = r"attention/|attn_|_attn|flash_?mla|kv_?cache|prefill|decode\.py"
FEATURES = (
    Feature(r"moe_(?:runner_)?backend", _EXPERTS, is_resolved=True),
    Feature(r"VLLM_USE_FLASHINFER_MOE_\w{1,20}", _EXPERTS),
    Feature(r"linear_backend|fp[48]_gemm_(?:runner_)?backend", _LINEAR, is_resolved=True),
    Feature(r"VLLM_NVFP4_GEMM_BACKEND", _LINEAR),
    Feature(r"(?:(?:prefill|decode)_)?attention_backend", _ATTENTION, is_resolved=True),
    Feature(r"VLLM_ATTENTION_BACKEND", _ATTENTION),
    Feature(
        r"moe_a2a_backend|all2all_backend",
        r"deep_?ep|all2all|a2a|dispatcher|ep_moe",
        is_resolved=True,
    ),
    Feature(r"speculative_(?:config|algorithm|algo|model)", _DRAFT),
    Feature(r"enable_lora|lora_paths", r"(?<![a-z])(?<!kv_)(?<!q_)lora|punica"),
    Feature(r"cpu_offload_gb", r"offload|(?<![a-z])uva|same device|not on gpu"),
    Feature(r"enable_eplb", r"eplb"),
    Feature(r"enable_torch_compile", r"_dynamo|_inductor"),
    Feature(r"enable_dp_attention", r"dp_attention|dp_gather|dp_scatter"),
    Feature(
        r"load_format",
        r"runai|fastsafetensors|tensorizer|instanttensor|sharded_state",
        is_resolved=True,
    ),
    Feature(r"enable_expert_parallel|ep_size|ep|expert_parallel_size", _SPLIT, is_likely=False),
    Feature(r"quantization", r"/quantization/", is_resolved=True, is_likely=False),
    Feature(r"kv_cache_dtype", _ATTENTION, is_likely=False),
)
_SETTINGS = [
    re.compile(
        rf"""(?<![\w.-])(?:--({names})(?![\w-])[=\s'"\\]{{0,20}}|({names})(?:['"]: ?|=)['"]?)"""
        r"(\w{0,20})"
    )
    for names in (x.settings.replace("_", "[-_]") for x in FEATURES)
]
_OFF = ("auto", "none", "null", "false", "0")

# Libraries that a server takes by itself: where they show, and how vLLM and SGLang do without.
_LIBRARIES = (
    (
        r"deep_?gemm|jit_kernels/",
        "do without DeepGEMM: {serve:VLLM_USE_DEEP_GEMM=0}",
        "do without DeepGEMM: {serve:SGLANG_ENABLE_JIT_DEEPGEMM=0}",
    ),
    (
        r"(?<![a-z])aiter|ck_moe|device_gemm",
        "do without AITER: {serve:VLLM_ROCM_USE_AITER=0}",
        "do without AITER: {serve:SGLANG_USE_AITER=0}",
    ),
    (
        r"flashinfer/sampling|flashinfer_sample|cached_ops/sampling",
        "do without FlashInfer's sampler: {serve:VLLM_USE_FLASHINFER_SAMPLER=0}",
        "do without FlashInfer's sampler: {serve:sampling_backend=pytorch}",
    ),
    (
        r"(flashinfer|trtllm|cutlass).{0,60}moe|fused moe op",
        "name another kernel for the experts in --moe-backend, such as `marlin` or `triton`",
        "name another kernel for the experts in --moe-runner-backend",
    ),
    (
        r"flashinfer/(prefill|decode|mla)|backends/flashinfer|flashinfer_backend|batch_prefill",
        "do without FlashInfer's attention: {serve:attention_backend=TRITON_ATTN}",
        "do without FlashInfer's attention: {serve:attention_backend=triton}",
    ),
)


def features_in(text: str, is_dump: bool) -> Iterator[tuple[Feature, str]]:
    """Each that these arguments set, with its flag or variable; which is empty if they unset it."""
    for feature, setting in zip(FEATURES, _SETTINGS, strict=True):
        if not (is_dump and feature.is_resolved) and (found := setting.search(text)):
            name, value = (found[1] or found[2]).replace("-", "_"), found[3].lower()
            is_off = value in _OFF or (value == "1" and name.startswith(("ep", "expert")))
            yield feature, "" if is_off else name if name.isupper() else flag(name)


def involved(features: Mapping[Feature, str], place: str) -> dict[Feature, str]:
    return {x: name for x, name in features.items() if re.search(x.place, place, re.I)}


def way_around(place: str, server: str) -> list[str]:
    """The cure that avoids the library in which the error arose, if there is one."""
    ways = (x[2 if server == "sglang" else 1] for x in _LIBRARIES if re.search(x[0], place, re.I))
    return list(ways)[:1]
