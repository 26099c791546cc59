"""Import a release one name at a time, with placeholders for torch and every other package.

A top-level statement runs only when a name that it binds is first used. So a function of the
release can be called without the hundreds of modules that its file imports. Nothing enters
`sys.modules`, and each `Importer` has a copy of its own, so one process can pretend to be many
machines.
"""

import __future__

import ast
import builtins
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ...source import parsed

# The rest of the standard library is withheld too, so that no release reaches the network or runs
# a program in order to learn about its machine.
_REAL = frozenset(
    (
        *("__future__", "abc", "bisect", "collections", "contextlib", "contextvars", "copy"),
        *("dataclasses", "enum", "inspect", "itertools", "json", "math", "operator", "packaging"),
        *("re", "sys", "threading", "types", "typing", "typing_extensions", "weakref"),
    )
)


class Placeholder:
    """Anything at all. It is false, empty, unordered, and leaves what it decorates as it is."""

    def __init__(self, path: str, /, **known: Any) -> None:
        vars(self).update(known, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Placeholder(f"{self._path}.{name}"))

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        is_decorator = len(arguments) == 1 and isinstance(arguments[0], FunctionType | type)
        return arguments[0] if is_decorator else self._result

    def __repr__(self) -> str:
        return str(self._path)

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return ()

    def _itself(self, *_: Any) -> "Placeholder":
        return self

    def _no(self, *_: Any) -> bool:
        return False

    __getitem__ = __setitem__ = __enter__ = __or__ = __ror__ = __neg__ = _itself
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _itself
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _itself
    __bool__ = __exit__ = __instancecheck__ = __subclasscheck__ = _no
    __lt__ = __le__ = __gt__ = __ge__ = _no


@functools.cache
def compiled(node: ast.stmt | ast.expr, file: str) -> CodeType:
    flags = __future__.annotations.compiler_flag  # so that no annotation imports anything
    if isinstance(node, ast.expr):
        return compile(ast.Expression(node), file, "eval", flags, dont_inherit=True)
    return compile(ast.Module([node], []), file, "exec", flags, dont_inherit=True)


def _bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        if node.attr.isupper():
            yield getattr(node.value, "id", "")  # `Class.CONSTANT = ...` completes the class
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


@functools.cache
def _bindings(file: Path) -> Mapping[str, list[ast.stmt]]:
    """The statements that bind each name. An import of several names is taken apart."""
    found = defaultdict(list)
    for node in parsed(file).body:
        pieces: list[ast.stmt] = [node]
        if isinstance(node, ast.ImportFrom):
            each = (ast.ImportFrom(node.module, [x], node.level) for x in node.names)
            pieces = [ast.copy_location(x, node) for x in each]
        for piece in pieces:
            for name in set(_bound(piece)):
                found[name].append(piece)
    return dict(found)


class _Builtins(dict[str, Any]):
    """Python asks a module's builtins for each name that its globals lack."""

    def __init__(self, module: "Module", importer: "Importer") -> None:
        super().__init__(__import__=importer.import_, print=constant(None))
        self.module = module

    def __missing__(self, name: str) -> Any:
        if self.module._define(name):
            return vars(self.module)[name]
        return self.setdefault(name, vars(builtins)[name])


class Module:
    __slots__ = ("__dict__", "_begun", "_file", "_importer")

    def __init__(self, importer: "Importer", name: str, file: Path) -> None:
        self._importer, self._file = importer, file
        self._begun: set[ast.stmt] = set()
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        vars(self).update(__name__=name, __package__=package, __file__=str(file))
        vars(self)["__builtins__"] = _Builtins(self, importer)

    def __getattr__(self, name: str) -> Any:
        if self._define(name):
            return vars(self)[name]
        if self._importer.file_of(inner := f"{self.__name__}.{name}"):
            return self._importer.module(inner)
        if self._define("__getattr__"):
            return vars(self)["__getattr__"](name)
        if "_C" in name:  # compiled kernels
            return self._importer.module(inner)
        raise AttributeError(f"{self.__name__} has no {name}")

    def _define(self, name: str) -> bool:
        if name in vars(self):
            return True
        if (path := f"{self.__name__}.{name}") in self._importer.replaced:
            vars(self)[name] = self._importer.replaced[path]
            return True
        bindings = _bindings(self._file) if self._file.is_file() else {}
        for node in bindings.get(name, ()):
            self._run(node)
        for star in () if name in vars(self) or hasattr(builtins, name) else bindings.get("*", ()):
            if isinstance(star, ast.ImportFrom):
                other = self._importer.import_(star.module or "", vars(self), {}, "*", star.level)
                if isinstance(other, Module) and other._define(name):
                    vars(self)[name] = vars(other)[name]
        return name in vars(self)

    def _run(self, node: ast.stmt) -> None:
        if node in self._begun:
            return
        self._begun.add(node)
        # A dataclass looks its module up while it is made.
        is_lent = sys.modules.setdefault(self.__name__, lent := ModuleType("")) is lent
        try:
            exec(compiled(node, str(self._file)), vars(self))
        except Exception:
            self._begun.remove(node)
            raise
        finally:
            if is_lent:
                del sys.modules[self.__name__]
        for name in _bound(node):  # a compound statement may have bound a replaced name too
            if (path := f"{self.__name__}.{name}") in self._importer.replaced:
                vars(self)[name] = self._importer.replaced[path]


def _uncached(function: Any = None, **_: Any) -> Any:
    return functools.lru_cache(0)(function) if callable(function) else _uncached


class Importer:
    """`replaced` gives whole modules, or names in the release's modules, by their dotted paths.

    Any package can be imported, but a search finds only those whose names start as `installed`.
    """

    def __init__(self, package: Path, replaced: Mapping[str, Any], installed: tuple[str, ...]):
        self.package, self.replaced = package, replaced
        environ: dict[str, str] = {}
        found = Placeholder("importlib.util", find_spec=lambda x: x.startswith(installed) or None)
        self._modules: dict[str, Any] = {
            "os": Placeholder("os", environ=environ, getenv=environ.get, path=os.path),
            "importlib": Placeholder("importlib", import_module=self.module, util=found),
            # The server's settings change from call to call, which no release expects.
            "functools": SimpleNamespace(
                **vars(functools) | {"cache": _uncached, "lru_cache": _uncached}
            ),
            "regex": import_module("re"),
            **replaced,
        }
        self.file_of = functools.cache(self._file_of)

    def _file_of(self, name: str) -> Path | None:
        """A folder without an `__init__.py` is a package too."""
        path = self.package.parent.joinpath(*name.split("."))
        if path.is_dir():
            return path / "__init__.py"
        return path.with_suffix(".py") if path.with_suffix(".py").is_file() else None

    def module(self, name: str) -> Any:
        if name not in self._modules:
            outer, _, last = name.rpartition(".")
            if (top := name.partition(".")[0]) in _REAL:
                self._modules[name] = import_module(name)
            elif top == self.package.name and (file := self.file_of(name)):
                self._modules[name] = Module(self, name, file)
            elif outer and top != self.package.name:
                self._modules[name] = getattr(self.module(outer), last)
            else:
                self._modules[name] = Placeholder(name)
        return self._modules[name]

    def import_(
        self, name: str, scope: Mapping[str, Any], _: Any, names: Any, level: int = 0
    ) -> Any:
        path = resolve_name("." * level + name, scope["__package__"]) if level else name
        return self.module(path if names else path.partition(".")[0])

    def find(self, *paths: str) -> Any:
        """The first of these that the release has, each as `module:Class.method`. Or None."""
        for module, _, inner in (path.partition(":") for path in paths):
            first, *rest = inner.split(".")
            found = self.module(f"{self.package.name}.{module}")
            if isinstance(found, Module) and found._define(first):
                got = functools.reduce(lambda x, y: getattr(x, y, None), rest, vars(found)[first])
                if got is not None:
                    return got
        return None

    def method(self, module: Module, owner: str, name: str) -> Any:
        """As a plain function, or None. The class is not made, since its body may need much."""
        classes = _bindings(module._file).get(owner, ())
        for node in (x for kind in classes for x in getattr(kind, "body", ())):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                defined: dict[str, Any] = {}
                exec(compiled(node, str(module._file)), vars(module), defined)
                return defined[name]
        return None

    def run_all(self, name: str) -> None:
        """Defines each function of a module, whose decorators may register it."""
        module = self.module(name)
        for node in parsed(module._file).body:
            if isinstance(node, ast.FunctionDef) and node.decorator_list:
                module._run(node)


def constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value
