"""The faults of the KV cache: a setting that has been reported, and the loading of its scales."""

from collections.abc import Callable
from functools import partial

from qconvert.servers.base import REPORTED, UPGRADE, Evidence, Fault, Release, ServedModel
from qconvert.servers.cache_faults import Q_SCALE, served_cache

_Test = Callable[[ServedModel], bool]

_MODELS = "model_executor/models"

_REWRITE = "or write it anew with `qconvert repair` or `qconvert quantize`, and this --server"
_16_BITS = "give it a 16-bit cache: quantize or repair with --kv-cache none"
_DENSE_QWEN = ("qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_QWEN_3_MOE = ("qwen3_moe", "qwen3_vl_moe")

_kv_fault = partial(Fault, "server-fault-kv")


def _is_fp8(s: ServedModel) -> bool:
    return served_cache(s).startswith("fp8")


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

KV_FAULTS = (*_SETTINGS, *_LOADING)
