"""The faults of the KV cache: its settings, the loading of its scales, and the backends."""

from collections.abc import Callable
from functools import partial

from qconvert.servers.base import REPORTED, UPGRADE, Evidence, Fault, Release, ServedModel
from qconvert.targets.gpus import BLACKWELL, ROCM

_Test = Callable[[ServedModel], bool]

_CT = "model_executor/layers/quantization/compressed_tensors/compressed_tensors.py"
_ATTENTION = "model_executor/layers/attention/attention.py"
_BACKENDS = "v1/attention/backends"
_MODELS = "model_executor/models"

# These releases cache in fp8 whenever there is a kv_cache_scheme.
FORCED_FP8 = Evidence(_ATTENTION, Release(0, 17), Release(0, 22))
# The later ones do so unless --kv-cache-dtype names another type.
OPTIONAL_FP8 = Evidence(_ATTENTION, FORCED_FP8.until)
Q_SCALE = "q_scale"  # the place of each fault that is gone once that tensor is

_REWRITE = "or write it anew with `qconvert repair` or `qconvert quantize`, and this --server"
_16_BITS = "give it a 16-bit cache: quantize or repair with --kv-cache none"
_DENSE_QWEN = ("qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_QWEN_3_MOE = ("qwen3_moe", "qwen3_vl_moe")
_SEE_WHOLE_IMAGES = ("gemma3", "paligemma")  # their image tokens attend both ways

_kv_fault = partial(Fault, "server-fault-kv")


def served_cache(s: ServedModel, server: Release) -> str:
    """The type that the cache has, which is not always the one that was asked for."""
    is_forced = s.kv_scheme is not None and FORCED_FP8.holds(server)
    return "fp8_e4m3" if is_forced and not s.kv_cache_dtype.startswith("fp8") else s.kv_cache_dtype


def _is_fp8(s: ServedModel) -> bool:
    return served_cache(s, s.server).startswith("fp8")


def _suits_flashinfer(s: ServedModel) -> bool:
    sizes = (64, 128, 256, 512) if s.server >= Release(0, 22) else (64, 128, 256)
    return s.head_size is None or s.head_size in sizes


def _sees_whole_images(s: ServedModel) -> bool:
    return s.model_type in _SEE_WHOLE_IMAGES


def _takes_triton(s: ServedModel) -> bool:
    """For an fp8 cache on CUDA. Hopper has FlashAttention 3, and the others only FlashInfer."""
    is_hopper = s.target is not None and s.target.generation == "hopper"
    return _sees_whole_images(s) or not (is_hopper or _suits_flashinfer(s))


def _scales_queries(s: ServedModel) -> bool:
    return s.is_compressed_tensors and _is_fp8(s) and "q" in s.kv_scaled


def _is_misread(s: ServedModel) -> bool:
    if _takes_triton(s):
        return _scales_queries(s)
    return s.is_compressed_tensors and _is_fp8(s) and bool(s.kv_scaled) and bool(s.head_size)


def _stores(kind: str, *families: str) -> _Test:
    return lambda s: kind in s.kv_stored and s.family in families


def _caches_with_scales(*families: str) -> _Test:
    return lambda s: _is_fp8(s) and "k" in s.kv_stored & s.kv_scaled and s.family in families


_SETTINGS = (
    Fault(
        "kv-e5m2-risk",
        "kv_cache_dtype",
        lambda s: (
            s.kv_cache_dtype == "fp8_e5m2"
            and s.model_type.removesuffix("_text") in ("qwen2_vl", "qwen2_5_vl")
        ),
        Evidence("#41408", doubt=REPORTED),
        "with an fp8_e5m2 cache, {model_type} models have answered images of one colour with "
        '"II..." or, fluently, with the wrong colour',
        "serve with --kv-cache-dtype fp8_e4m3 and calibrated scales, or with a 16-bit cache",
    ),
    _kv_fault(
        "kv_cache_dtype",
        # With a kv_cache_scheme every release refuses, which the checks of the checkpoint report.
        lambda s: (
            s.kv_cache_dtype == "fp8_e5m2" and s.is_compressed_tensors and s.kv_scheme is None
        ),
        Evidence(_ATTENTION, until=Release(0, 24)),
        "{server} refuses this cache for every compressed-tensors checkpoint: "
        "`fp8_e5m2 kv-cache is not supported with fp8 checkpoints`",
        "serve with --kv-cache-dtype fp8_e4m3, or " + UPGRADE,
    ),
    _kv_fault(
        "kv_cache_scheme",
        lambda s: (s.kv_scheme or {}).get("strategy") == "attn_head",
        Evidence(_CT, until=Release(0, 15)),
        "{server} cannot load KV scales for each head",
        UPGRADE + ", or quantize with --kv-cache fp8, which writes one scale for each layer",
    ),
    _kv_fault(
        "kv_cache_dtype",
        lambda s: s.kv_scheme is not None and not s.kv_cache_dtype.startswith("fp8"),
        FORCED_FP8,
        "{server} ignores --kv-cache-dtype when there is a kv_cache_scheme, and caches in fp8",
        "for a 16-bit cache, quantize with --kv-cache none, or " + UPGRADE,
        severity="warning",
    ),
    _kv_fault(
        "kv_cache_dtype",
        lambda s: s.kv_cache_dtype.startswith("fp8"),
        Evidence("platforms/cuda.py", until=Release(0, 11, 1), doubt="it may fall back by itself"),
        "the default attention backend of {server} has no fp8 cache on {target}",
        "serve with VLLM_ATTENTION_BACKEND=FLASHINFER, or upgrade to vLLM 0.11.2 or later",
        targets="ampere ada blackwell-rtx",
    ),
    Fault(
        "kv-flag-needed",
        "kv_cache_scheme",
        lambda s: s.kv_scheme is not None and s.kv_cache_dtype == "fp8_e4m3",
        Evidence(_ATTENTION, until=Release(0, 17)),
        "{server} does not turn the fp8 cache on for a checkpoint with KV scales",
        "serve with --kv-cache-dtype fp8",
        severity="warning",
    ),
)

_SKIP_Q_SOONER = (*_DENSE_QWEN, "qwen3_next")

_LOADING = (
    *(
        _kv_fault(
            Q_SCALE,
            applies,
            Evidence(source, until=until),
            "{server} has no place for the q_scale of a {model_type} model, and stops with a "
            "`KeyError`",
            f"{UPGRADE}, {_REWRITE}",
        )
        for applies, source, until in (
            (_stores("q", *_SKIP_Q_SOONER), f"{_MODELS}/qwen2.py", Release(0, 13)),
            (_stores("q", *_QWEN_3_MOE), f"{_MODELS}/qwen3_moe.py", Release(0, 18)),
            (
                lambda s: "q" in s.kv_stored and s.family not in (*_SKIP_Q_SOONER, *_QWEN_3_MOE),
                "model_executor/model_loader/weight_utils.py",
                Release(0, 15),
            ),
        )
    ),
    *(
        _kv_fault(
            "k_scale",
            _stores("k", family),
            Evidence(f"{_MODELS}/{family}.py", until=until),
            "{server} has no place for the KV scales of a {model_type} model, and stops with a "
            "`KeyError`",
            f"{UPGRADE}, or {_16_BITS}",
        )
        for family, until in (
            ("qwen3_moe", Release(0, 9, 2)),
            ("qwen3_next", Release(0, 13)),
            *((family, Release(0, 25)) for family in ("gemma", "olmo2", "qwen2_moe")),
        )
    ),
    *(
        _kv_fault(
            "k_scale",
            _caches_with_scales(*families),
            Evidence(f"{_MODELS}/{families[0]}.py", since, until),
            "{server} does not load the KV scales of a {model_type} model, so its fp8 cache "
            "would run with 1.0 for all",
            f"{UPGRADE}, or {_16_BITS}",
        )
        for families, since, until in (
            (_QWEN_3_MOE, Release(0, 9, 2), Release(0, 18)),
            (("qwen3_next",), Release(0, 13), Release(0, 14)),
        )
    ),
)

_IN_BACKENDS = (
    _kv_fault(
        "kv_cache_scheme",
        _is_misread,
        Evidence(f"{_CT}, {_BACKENDS}/flashinfer.py, #34863", Release(0, 15), Release(0, 20)),
        "on {target}, {server} divides by the KV scales and does not multiply back, so with an "
        "fp8 cache it answers with garbage and no error",
        f"{UPGRADE}, or {_16_BITS}",
        targets=f"ampere ada {BLACKWELL}",
    ),
    *(
        _kv_fault(
            Q_SCALE,
            lambda s: _takes_triton(s) and _scales_queries(s),
            Evidence(f"{_BACKENDS}/triton_attn.py", since, Release(0, 22)),
            "on {target}, {server} gives this model Triton's attention, which takes no q_scale: "
            "it answers with garbage or, from 0.20, stops at an assertion",
            f"{UPGRADE}, {_REWRITE}",
            targets=targets,
        )
        for targets, since in (("hopper", Release(0, 15)), (f"ada {BLACKWELL}", Release(0, 20)))
    ),
    _kv_fault(
        Q_SCALE,
        lambda s: _scales_queries(s) and bool(s.head_size),
        Evidence(f"{_BACKENDS}/rocm_attn.py", Release(0, 20), Release(0, 24)),
        "on {target}, the attention of {server} asserts that q_scale is 1.0",
        f"{UPGRADE}, {_REWRITE}",
        targets=ROCM,
    ),
    Fault(
        "kv-cache-unsupported",
        "head_dim",
        lambda s: _is_fp8(s) and not _suits_flashinfer(s),
        # Before 0.11 it could fall back on its first engine.
        Evidence(f"{_BACKENDS}/flashinfer.py, {_BACKENDS}/triton_attn.py", Release(0, 11)),
        "on {target} only FlashInfer has an fp8 cache, and in {server} it takes no heads of "
        "size {head_size}",
        _16_BITS,
        targets="ampere",
    ),
    Fault(
        "kv-cache-unsupported",
        "vision_config",
        lambda s: _is_fp8(s) and _sees_whole_images(s),
        Evidence(f"config/model.py, {_BACKENDS}/flashinfer.py", Release(0, 13), Release(0, 35)),
        "on {target} only FlashInfer has an fp8 cache, and in {server} it cannot attend to "
        "images as a {model_type} model does",
        f"{UPGRADE}, or {_16_BITS}",
        targets="ampere",
    ),
)

KV_FAULTS = (*_SETTINGS, *_LOADING, *_IN_BACKENDS)
