"""What a quantization config declares, and how each dialect's entries match a module."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

import regex

from qconvert.formats.schemes import Dialect, Scheme

_PATTERN_SECONDS = 1.0
_EXPERT = re.compile(r"(?<=\.experts)\.\d+\.\w+$")
_MODELOPT_SKIPS = ("vision_tower", "vision_model", "vit_large_projector")


class InvalidConfig(ValueError):
    """A server would refuse this config."""


class UnknownFormat(ValueError):
    """The config may be sound, but describes something that qconvert cannot decode."""


@dataclass(frozen=True)
class Quantization:
    """What a config declares. The default is an unquantized model."""

    targets: tuple[tuple[str, Scheme], ...] = ()
    ignore: tuple[str, ...] = ()
    kv_strategy: str | None = None
    dialect: Dialect = "compressed-tensors"

    def scheme_of(self, name: str, fused_name: str, server_class: str) -> Scheme | None:
        """The scheme that vLLM builds for a module, which it knows as (part of) `fused_name`."""
        if self._ignores(name, fused_name):
            return None
        for known in (fused_name, name):
            for target, scheme in self.targets:
                if matches(target, known):
                    return scheme
        by_class = (s for target, s in self.targets if target.lower() in server_class.lower())
        return next(by_class, None)

    def _ignores(self, name: str, fused_name: str) -> bool:
        if self.dialect == "compressed-tensors":
            return any(matches(x, known) for x in self.ignore for known in (fused_name, name))
        built = _EXPERT.sub("", fused_name)  # a layer's experts are one module
        if "experts" in built and name == fused_name:
            is_named = any(built in entry for entry in self.ignore)
        else:
            is_named = name in self.ignore or fused_name in self.ignore
        if is_named or self.dialect == "fp8":
            return is_named
        # Parts of names and globs are tried on the fused name alone.
        return any(x in built or fnmatchcase(built, x) for x in (*self.ignore, *_MODELOPT_SKIPS))


def matches(entry: str, name: str) -> bool:
    """A plain entry is a whole name; one that starts with `re:` is anchored at the start only."""
    if not entry.startswith("re:"):
        return entry == name
    try:
        return regex.match(entry[3:], name, timeout=_PATTERN_SECONDS) is not None
    except regex.error as error:
        raise InvalidConfig(f"{entry!r} is not a regular expression: {error}") from error
    except TimeoutError as error:
        raise InvalidConfig(f"the pattern {entry!r} never finishes on {name}") from error
