"""qconvert's version, and those of the libraries that its numbers depend on."""

from importlib import metadata

__version__ = "0.3.0"


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "transformers")}
    return {"qconvert": __version__, **libraries}
