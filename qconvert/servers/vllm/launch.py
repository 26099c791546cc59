"""The `vllm serve` command for a checkpoint, as it was verified."""

import shlex
from collections.abc import Mapping, Sequence

from qconvert.checkpoint.location import Location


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
