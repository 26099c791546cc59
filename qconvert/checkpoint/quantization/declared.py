"""What a quantization config declares, and how its patterns match a module."""

import math
import re
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

import regex

from qconvert.checkpoint.quantization.transforms import Transform
from qconvert.formats.schemes import Scheme

if TYPE_CHECKING:
    from qconvert.checkpoint.quantization.base import Dialect

_PATTERN_SECONDS = 1.0
_ALL_PATTERNS_SECONDS = 3.0
_USUAL_MATCH_SECONDS = 5e-6
_LARGEST_PATTERN = 100_000  # compiling writes out each counted repeat


class InvalidConfig(ValueError):
    """A server would refuse this config."""


class UnknownFormat(ValueError):
    """The config may be sound, but describes something that qconvert cannot decode."""


@dataclass(frozen=True)
class Quantization:
    """What a config declares. With no `targets`, the model is not quantized.

    If it `skips_plain`, a server leaves unquantized whatever it finds stored as floats.
    """

    dialect: "Dialect"
    targets: tuple[tuple[str, Scheme], ...] = ()
    ignore: tuple[str, ...] = ()
    kv_strategy: str | None = None
    transforms: tuple[Transform, ...] = ()
    matcher: "Matcher" = field(default_factory=lambda: Matcher(), compare=False, repr=False)
    skips_plain: bool = False

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for _, scheme in self.targets]

    def scheme_of(self, name: str, fused_name: str, server_class: str) -> Scheme | None:
        """The scheme that vLLM builds for a module, which it knows as (part of) `fused_name`."""
        if self.dialect.ignores(self, name, fused_name):
            return None
        for known in self.dialect.names_tried(name, fused_name):
            for target, scheme in self.targets:
                if self.matcher.matches(target, known):
                    return scheme
        by_class = (s for target, s in self.targets if target.lower() in server_class.lower())
        return next(by_class, None)


def matches(entry: str, name: str) -> bool:
    """A plain entry is a whole name; one that starts with `re:` is anchored at the start only."""
    if not entry.startswith("re:"):
        return entry == name
    try:
        return _compiled(entry[3:]).match(name, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, RecursionError, KeyError, ValueError) as error:
        raise InvalidConfig(f"{entry!r:.200} is not a regular expression: {error}") from error
    except TimeoutError as error:
        raise InvalidConfig(f"the pattern {entry!r} never finishes on {name}") from error


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    repeats = math.prod(max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern))
    if max(repeats, len(pattern)) > _LARGEST_PATTERN:
        raise ValueError("it is too large to compile")
    return regex.compile(pattern)


@dataclass
class Matcher:
    """Bounds the time of a config's patterns together: each may finish, yet all take hours."""

    spent: float = 0.0

    def matches(self, entry: str, name: str) -> bool:
        if not entry.startswith("re:"):
            return entry == name
        start = time.thread_time()
        found = matches(entry, name)
        self.spent += max(0, time.thread_time() - start - _USUAL_MATCH_SECONDS)
        if self.spent > _ALL_PATTERNS_SECONDS:
            raise InvalidConfig(f"its patterns, such as {entry!r:.200}, together never finish")
        return found
