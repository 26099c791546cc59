"""qconvert's version, and those of the libraries that its numbers depend on."""

from functools import cache
from importlib import metadata

__version__ = "0.3.0"

_installed = cache(metadata.version)  # each call searches the path and parses a file


def versions() -> dict[str, str]:
    libraries = {name: _installed(name) for name in ("torch", "transformers")}
    return {"qconvert": __version__, **libraries}
