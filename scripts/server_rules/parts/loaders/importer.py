"""Runs a release's own code without importing it: each name is defined when it is first read.

The code gets the pure modules of the standard library. Every other import gives a stand-in, so
nothing needs to be installed.
"""

import builtins
import dataclasses
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

from .definitions import FAILED, STAR, Definition, definitions
from .stand_ins import ANYTHING, Having, strict_getattr, strict_hasattr

_PURE = {
    *("abc", "bisect", "collections", "contextlib", "contextvars", "copy", "enum", "fnmatch"),
    *("functools", "inspect", "itertools", "json", "math", "operator", "re", "string", "types"),
    *("typing", "typing_extensions", "weakref"),
}


def _dataclass(cls: Any = None, /, **options: Any) -> Any:
    if cls is None:
        return lambda cls: _dataclass(cls, **options)
    cls.__module__ = "typing"  # dataclasses looks for `ClassVar` in a module that was imported
    return dataclasses.dataclass(cls, **options)


class _Struct:
    def __init_subclass__(cls, kw_only: bool = False, **options: Any) -> None:
        with suppress(TypeError, ValueError):  # msgspec takes defaults that dataclasses refuses
            _dataclass(cls, kw_only=kw_only)


class _AtOnce(Having):
    """An executor that runs what it is given before it returns."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "_AtOnce":
        return self

    def submit(self, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        work(*args, **kwargs)
        return ANYTHING


def _standard_stand_ins() -> dict[str, Any]:
    futures = Having(ThreadPoolExecutor=_AtOnce)
    return {
        "regex": re,
        "msgspec": Having(Struct=_Struct),
        "dataclasses": Having(**vars(dataclasses) | {"dataclass": _dataclass}),
        "os": Having(environ={}, getenv=lambda key, default=None: default),
        "concurrent": Having(futures=futures),
        "concurrent.futures": futures,
    }


class Importer:
    """`modules` take the place of whole modules, and `names` of a name wherever it is defined.

    `unneeded` matches the release's modules that are anything. `failures` collects the errors
    that constructors went on after.
    """

    def __init__(
        self,
        root: Path,
        cache: Path,
        modules: Mapping[str, Any],
        names: Mapping[str, Any],
        unneeded: re.Pattern[str],
    ) -> None:
        self.root, self.cache, self.names, self._unneeded = root, cache, names, unneeded
        self.failures: list[BaseException] = []
        self._modules = _standard_stand_ins() | dict(modules)
        self.builtins = vars(builtins) | {"getattr": strict_getattr, "hasattr": strict_hasattr}
        self.builtins |= {"open": ANYTHING, "print": ANYTHING, FAILED: self._failed}

    def module(self, name: str) -> Any:
        if name not in self._modules:
            self._modules[name] = self._find(name)
        return self._modules[name]

    @cache  # noqa: B019
    def file_of(self, name: str) -> Path | None:
        path = self.root.joinpath(*name.split("."))
        return next(
            (x for x in (path / "__init__.py", path.with_suffix(".py")) if x.exists()), None
        )

    def _find(self, name: str) -> Any:
        if name.partition(".")[0] in _PURE:
            return import_module(name)
        if self._unneeded.search(name) or not self.root.joinpath(name.partition(".")[0]).is_dir():
            return Having(**self.names)
        return LazyModule(_Names(self, name, self.file_of(name)))

    def _failed(self) -> Any:
        if error := sys.exc_info()[1]:
            self.failures.append(error)
        return ANYTHING


class _Names(dict[str, Any]):
    """A module's `__builtins__`, which Python asks for each name that its globals lack."""

    def __init__(self, importer: Importer, name: str, file: Path | None) -> None:
        self.importer, self.name = importer, name
        self.pending = definitions(file, importer.cache) if file else {}
        self.stars = self.pending.pop(STAR, [])
        self.package = name.rpartition(".")[0] if file and file.stem != "__init__" else name
        self.globals: dict[str, Any] = {"__builtins__": self, "__name__": name}
        self.done: set[int] = set()
        own = self.pending.keys()
        super().__init__({k: x for k, x in importer.builtins.items() if k not in own})
        self["__import__"] = self._import

    def __missing__(self, name: str) -> Any:
        if name in self.importer.names and name in self.pending:
            self.globals[name] = self.importer.names[name]
        elif name not in self.globals:
            for definition in self.pending.get(name, ()):
                self._run(name, definition)
        if name in self.globals:
            return self.globals[name]
        if name in self.pending:  # in a branch that was not taken
            return self.importer.builtins.get(name, ANYTHING)
        for star in self.stars:
            module = self._module(*star[:2]) if isinstance(star, tuple) else None
            if (found := strict_getattr(module, name, self)) is not self:
                return found
        raise KeyError(name)

    def _run(self, name: str, definition: Definition) -> None:
        if id(definition) in self.done:
            return
        self.done.add(id(definition))
        try:
            if isinstance(definition, CodeType):
                exec(definition, self.globals)
            else:
                level, module, taken = definition
                self.globals[name] = self._taken(self._module(level, module), taken)
        except Exception as error:
            self.importer.failures.append(error)
        self.globals.update({x: y for x, y in self.importer.names.items() if x in self.globals})

    def _taken(self, module: Any, name: str) -> Any:
        if isinstance(module, LazyModule) and module.names is self:  # `from . import a_module`
            return self.importer.module(f"{self.name}.{name}")
        return getattr(module, name) if name else module

    def _module(self, level: int, name: str) -> Any:
        parent = self.package.rsplit(".", level - 1)[0] if level else ""
        return self.importer.module(".".join(filter(None, (parent, name))))

    def _import(
        self, name: str, _: object = None, __: object = None, names: Any = (), level: int = 0
    ) -> Any:
        return self._module(level, name if names else name.partition(".")[0])


class LazyModule:
    def __init__(self, names: _Names) -> None:
        self.names = names

    def __getattr__(self, name: str) -> Any:
        names = self.names
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            return names.globals[name] if name in names.globals else names[name]
        except KeyError:
            inner = f"{names.name}.{name}"
        if (
            names.importer.file_of(inner)
            or names.importer.root.joinpath(*inner.split(".")).is_dir()
        ):
            return names.importer.module(inner)
        if "__getattr__" in names.pending:
            return names["__getattr__"](name)
        raise AttributeError(f"{names.name} has no {name}")
