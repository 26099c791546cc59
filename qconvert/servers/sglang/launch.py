"""The command that starts SGLang on a checkpoint."""

import shlex

from qconvert.servers.base import Launch


def serve_command(launch: Launch) -> str:
    place = launch.checkpoint.location
    words = [*launch.variables, "sglang", "serve", "--model-path", place.name]
    words += ["--revision", place.revision] if place.revision else []
    words += ["--tp-size", str(launch.tp)] * (launch.tp > 1)
    words += launch.flags
    words += ["--quantization", launch.quantization] if launch.quantization else []
    words += ["--dtype", launch.dtype] * (launch.dtype != "auto")
    cache = "fp8_e4m3" if launch.kv_cache_dtype == "fp8" else launch.kv_cache_dtype
    words += ["--kv-cache-dtype", cache] * (cache != "auto")
    words += ["--trust-remote-code"] * launch.trust_remote_code
    return shlex.join(words)
