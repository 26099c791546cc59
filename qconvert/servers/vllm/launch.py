"""The `vllm serve` command for a checkpoint: its flags, and their defaults."""

import shlex
from collections.abc import Mapping, Sequence

from qconvert.checkpoint.location import Location
from qconvert.models.layout import Layout
from qconvert.servers.vllm.modules import architecture_of

MEMORY_UTILIZATION = 0.9  # --gpu-memory-utilization is this or a little more by default
NO_AUDIO_FLAG = "--limit-mm-per-prompt.audio 0"
_WHOLE_TOWER_FLAGS = ("--mm-encoder-tp-mode", "data")


def serve_command(
    location: Location,
    tp: int,
    needed: tuple[Sequence[str], Sequence[str]],
    dtypes: Mapping[str, str],
    trust_remote_code: bool,
) -> str:
    """`needed` are the server's variables and flags. `dtypes` gives each type's flag its value."""
    variables, flags = needed
    words = [*variables, "vllm", "serve", location.name]
    if location.revision:
        words += ["--revision", location.revision]
    if tp > 1:
        words += ["--tensor-parallel-size", str(tp)]
    words += flags
    for flag, value in dtypes.items():
        if value != "auto":
            words += [flag, value]
    if trust_remote_code:
        words.append("--trust-remote-code")
    return shlex.join(words)


def tower_flags(layout: Layout, tp: int) -> tuple[str, ...]:
    """Only some architectures can serve a whole tower on each rank."""
    cannot_split = layout.tower is not None and layout.tower.heads % tp != 0
    return (
        _WHOLE_TOWER_FLAGS if cannot_split and "whole_tower" in architecture_of(layout).row else ()
    )
