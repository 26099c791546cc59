"""The `vllm serve` command for a checkpoint: its flags, and their defaults."""

import shlex

from qconvert.checkpoint.pooling_files import has_pooling
from qconvert.models.layout import Layout
from qconvert.servers.base import Launch, Release
from qconvert.servers.releases.registry import row_of
from qconvert.servers.vllm.modules import architecture_of

_MEMORY_UTILIZATION = 0.9  # --gpu-memory-utilization is this or a little more by default
_RESERVE_BYTES = 1 << 30  # activations and CUDA graphs
NO_AUDIO_FLAG = "--limit-mm-per-prompt.audio 0"
_WHOLE_TOWER_FLAGS = ("--mm-encoder-tp-mode", "data")
_HAS_RUNNER = Release(0, 10, 1)


def serve_command(launch: Launch, release: Release) -> str:
    place = launch.checkpoint.location
    words = [*launch.variables, "vllm", "serve", place.name]
    words += ["--revision", place.revision] if place.revision else []
    words += ["--tensor-parallel-size", str(launch.tp)] * (launch.tp > 1)
    words += [*launch.flags, *_runner_flags(launch, release)]
    words += ["--quantization", launch.quantization] if launch.quantization else []
    words += ["--dtype", launch.dtype] * (launch.dtype != "auto")
    words += ["--kv-cache-dtype", launch.kv_cache_dtype] * (launch.kv_cache_dtype != "auto")
    words += ["--trust-remote-code"] * launch.trust_remote_code
    words += NO_AUDIO_FLAG.split() * launch.without_audio
    return shlex.join(words)


def _runner_flags(launch: Launch, release: Release) -> tuple[str, ...]:
    """vLLM lists some encoders under a class that generates. Without a pooling folder it runs
    them as that, and dies on their tensors' names (`_get_default_runner_type`).
    """
    layout = launch.layout
    if not layout or layout.generates or release < _HAS_RUNNER:
        return ()
    classes = (str(row_of(release, name).get("class")) for name in layout.architectures)
    is_mistaken = any(x.endswith(("ForCausalLM", "ForConditionalGeneration")) for x in classes)
    return ("--runner", "pooling") * (is_mistaken and not has_pooling(launch.checkpoint.location))


def static_bytes(memory: int) -> float:
    return memory * _MEMORY_UTILIZATION - _RESERVE_BYTES


def tower_flags(layout: Layout, tp: int) -> tuple[str, ...]:
    """Only some architectures can serve a whole tower on each rank."""
    cannot_split = layout.tower is not None and layout.tower.heads % tp != 0
    return (
        _WHOLE_TOWER_FLAGS if cannot_split and "whole_tower" in architecture_of(layout).row else ()
    )
