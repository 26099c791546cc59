"""The layers that the newest SGLang loads in 16 bits, and not as qconvert writes them in a scheme.

Each tiny model is planned in each scheme, and its class is given tensors of the planned shapes.
It needs the part `lookups`, which runs before it.
"""

from functools import partial
from pathlib import Path
from typing import Any

from ..source import Source
from .lookups import for_each_model

SERVERS = ("sglang",)
NEWEST_ONLY = True


def read(source: Source) -> dict[str, Any]:
    """By architecture and stored module, the schemes that fail."""
    return for_each_model(source, partial(_failures, version=source.version))


def _failures(folder: Path, version: str) -> dict[str, Any]:
    from .lookups.schemes import failing_schemes

    return failing_schemes(folder, version)
