"""Imports a release's compressed-tensors package alone. The rest of SGLang is a stand-in."""

import ast
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import MagicMock

from ...source import Source

PACKAGE = "sglang.srt.layers.quantization.compressed_tensors"
_OF_OTHER_HARDWARE = ("sgl_kernel", "flashinfer", "aiter", "torch_npu")
_QUESTIONS = ("is_", "use_", "can_", "cpu_has_", "get_bool_", "supports_")


class Capability(NamedTuple):
    major: int
    minor: int

    def to_int(self) -> int:
        return 10 * self.major + self.minor


class _Anything:
    """The base of every class that is not the package's own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def register_parameter(self, name: str, param: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@cache
def class_named(name: str) -> Any:
    return type(name, (_Anything,), {})


class _Facts:
    """Answers no to whatever it has not been told, whether that is read or called."""

    def __init__(self, facts: Mapping[str, bool]) -> None:
        self.facts = facts

    def __getattr__(self, name: str) -> Any:
        return _Answer(self.facts.get(name, False))


class _Answer(int):
    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self)


class _Variables:
    """No variable of the environment is set."""

    def __getattr__(self, name: str) -> _Facts:
        return _Facts({})


class Machine(MetaPathFinder, Loader):
    """`facts` are what SGLang's questions about the hardware, such as `is_hip`, are answered by."""

    def __init__(self, source: Source, facts: Mapping[str, bool]) -> None:
        self.source, self.facts = source, {"is_auto": True, **facts}

    def load(self, module: str) -> Any:
        """Afresh, since modules ask about the hardware while they are imported."""
        for name in [x for x in sys.modules if x.startswith(("sglang", *_OF_OTHER_HARDWARE))]:
            del sys.modules[name]
        sys.meta_path[:] = [self, *(x for x in sys.meta_path if not isinstance(x, Machine))]
        return import_module(f"{PACKAGE}.{module}")

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith(PACKAGE):
            return PathFinder.find_spec(
                name, [str(self.source.root.joinpath(*name.split(".")[:-1]))]
            )
        is_absent = name.partition(".")[0] in ("sglang", *_OF_OTHER_HARDWARE)
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: self._stand_in(module.__name__, name)

    def _stand_in(self, module: str, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "DeviceCapability":
            return Capability
        if name == "get_scalar_types":
            return lambda: (MagicMock(), MagicMock())
        if name.lstrip("_").startswith(_QUESTIONS):
            return getattr(_Facts(self.facts), name.lstrip("_"))
        if name == "get_platform" or name.endswith(("runner_backend", "a2a_backend")):
            return lambda: _Facts(self.facts)
        if name == "envs":
            return _Variables()
        if name.isupper():
            return self._constant(module, name)
        return class_named(name) if name[0].isupper() and "Backend" not in name else MagicMock()

    def _constant(self, module: str, name: str) -> Any:
        path = module.partition(".")[2].replace(".", "/") + ".py"
        for node in self.source.tree(path).body if self.source.has(path) else ():
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                with suppress(ValueError):
                    if ast.unparse(target) == name:
                        return ast.literal_eval(node.value)
        return MagicMock()
