"""Stored numbers read with numpy alone, which has neither bf16 nor fp8."""

import numpy as np

from qconvert.checkpoint.read import Checkpoint

SCALE_SUFFIXES = (
    *(".weight_scale", ".weight_scale_inv", ".weight_scale_2", ".weight_global_scale", ".scales"),
    *(".input_scale", ".input_global_scale", ".q_scale", ".k_scale", ".v_scale"),
    *("_proj_scale_inv", ".kv_scale", "_proj.output_scale", ".q.scale", "_cache.scale"),
)
READABLE_DTYPES = ("F32", "F16", "BF16", "F8_E4M3", "F8_E8M0")


def _e4m3_values() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E4M3 = _e4m3_values()


def read_floats(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """A tensor of one of READABLE_DTYPES, as fp32."""
    spec = checkpoint.specs[name]
    return as_floats(checkpoint.read(name), spec.dtype).reshape(spec.shape or (1,))


def as_floats(raw: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "F8_E4M3":
        return _E4M3[raw]
    if dtype == "F8_E8M0":
        return np.where(raw == 0xFF, np.nan, 2.0 ** (raw - 127.0)).astype(np.float32)
    if dtype == "BF16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw.view(np.float16 if dtype == "F16" else np.float32).astype(np.float32)
