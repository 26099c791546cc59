"""The `vllm serve` command for a checkpoint, as it was verified."""

import shlex
from collections.abc import Iterable, Mapping

from qconvert.checkpoint.location import Location
from qconvert.formats.schemes import Scheme
from qconvert.targets.gpus import Target
from qconvert.targets.serving import serving_kernel


def serve_command(
    location: Location,
    schemes: Iterable[Scheme],
    target: Target | None,
    tp: int,
    dtypes: Mapping[str, str],
    trust_remote_code: bool,
) -> str:
    """`dtypes` gives each type's flag the value that the user chose, perhaps `auto`."""
    words = ["vllm", "serve", location.name]
    if location.revision:
        words += ["--revision", location.revision]
    if tp > 1:
        words += ["--tensor-parallel-size", str(tp)]
    for scheme in dict.fromkeys(schemes):
        if target and (kernel := serving_kernel(scheme, target)):
            words += kernel.server_flags
    for flag, value in dtypes.items():
        if value != "auto":
            words += [flag, value]
    if trust_remote_code:
        words.append("--trust-remote-code")
    return shlex.join(words)
