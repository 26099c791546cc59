"""The versions that a release asks for, of the libraries that read a checkpoint or serve it."""

from collections import defaultdict
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ..source import Source

SERVERS = ("vllm", "sglang")

_LIBRARIES = (
    *("compressed-tensors", "transformers", "tokenizers", "mistral-common", "torch"),
    *("flashinfer-python", "sgl-kernel", "sglang-kernel"),
)
_MACHINE = {"platform_machine": "x86_64", "sys_platform": "linux", "platform_system": "Linux"}
_PYTHON = {"python_version": "3.12", "python_full_version": "3.12.0"}
_EXTRAS = ("", "srt", "runtime-common")  # older SGLang has its server's needs in extras


def read(source: Source) -> dict[str, Any]:
    """A pip specifier for each library. An empty one allows any version."""
    pins: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    for needed in map(Requirement, source.requirements):
        settings = (_MACHINE | _PYTHON | {"extra": extra} for extra in _EXTRAS)
        applies = not needed.marker or any(map(needed.marker.evaluate, settings))
        if applies and (name := canonicalize_name(needed.name)) in _LIBRARIES:
            pins[name] &= needed.specifier
    return {name: str(specifier) for name, specifier in pins.items()}
