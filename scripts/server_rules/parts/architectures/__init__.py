"""How the newest vLLM builds and loads each architecture, seen by building its classes.

Whatever could not be built or loaded is listed on stderr.
"""

import tempfile
from pathlib import Path
from typing import Any

from ...source import Source, Unreadable

SERVERS = ("vllm",)
NEWEST_ONLY = True


def read(source: Source) -> dict[str, Any]:
    settings = source.settings
    if not settings.models:
        raise Unreadable("it needs --models")
    from .no_gpu import import_vllm

    with tempfile.TemporaryDirectory() as scratch:
        import_vllm(source.root, settings.packages, Path(scratch))
        from .table import make_table

        return make_table(settings.models, settings.cache / f"architectures-{source.version}")
