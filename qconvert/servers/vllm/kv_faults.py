"""The faults of the KV cache that are known only from reports."""

from qconvert.servers.base import REPORTED, Evidence, Fault

KV_FAULTS = (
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
