"""What a release's code gets in place of torch, of a config, and of all that it does not need."""

import builtins
import dis
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_MISSING = object()


def _anything(*args: Any, **kwargs: Any) -> Any:
    return ANYTHING


def _false(*args: Any) -> bool:
    return False


class Lenient:
    """Takes part in any expression. As a condition it is false, as a size 1, and as a list empty.

    It unpacks into any number of values.
    `hasattr`, and `getattr` with a default, see only what it really has.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return ANYTHING

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_decorating = len(args) == 1 and not kwargs and _is_definition(args[0])
        return args[0] if is_decorating else ANYTHING

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        has_module = any(isinstance(x, type) and issubclass(x, Module) for x in bases)
        return () if has_module else (type("Base", (Module,), {}),)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        return iter([self] * count if dis.opname[operation] == "UNPACK_SEQUENCE" else ())

    def __index__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __deepcopy__(self, memo: object) -> Any:
        return self

    __bool__ = __lt__ = __gt__ = __contains__ = __exit__ = __instancecheck__ = _false
    __subclasscheck__ = __le__ = __ge__ = _false
    __getitem__ = __setitem__ = __enter__ = __neg__ = __abs__ = __invert__ = __round__ = _anything
    __len__ = __index__


_OPERATORS = "add sub mul truediv floordiv mod pow or and lshift matmul".split()  # noqa: SIM905
for _name in _OPERATORS:
    setattr(Lenient, f"__{_name}__", _anything)
    setattr(Lenient, f"__r{_name}__", _anything)


class _Anything(Lenient):
    def __setattr__(self, name: str, value: object) -> None:
        """One object serves all, so it must keep nothing."""


ANYTHING: Any = _Anything()


class Having(Lenient):
    """Anything, but for the attributes that it is given."""

    def __init__(self, /, **attributes: Any) -> None:
        vars(self).update(attributes)


def _is_definition(value: object) -> bool:
    return isinstance(value, (type, type(_false), staticmethod, classmethod, property))


def strict_getattr(owner: Any, name: str, default: Any = _MISSING) -> Any:
    if default is _MISSING:
        return getattr(owner, name)
    if not isinstance(owner, Lenient | Config):
        return getattr(owner, name, default)
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return default


def strict_hasattr(owner: Any, name: str) -> bool:
    return strict_getattr(owner, name, builtins) is not builtins


class Tensor(Lenient):
    """It has no shape and one value. Every view of it is itself."""

    value = 0.5
    is_written = False
    shape = dtype = device = ANYTHING

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "weight_loader":
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            self.copy_()
        else:  # a layer's own loader only cuts and pads
            vars(self)[name] = write if name == "weight_loader" else value

    def _itself(self, /, *args: Any, **kwargs: Any) -> "Tensor":
        return self

    def copy_(self, /, *args: Any, **kwargs: Any) -> "Tensor":
        self.is_written = True
        return self

    def item(self) -> float:
        return self.value

    def numel(self) -> int:
        return 1

    def size(self, /, *args: Any) -> Any:
        return ANYTHING

    def chunk(self, parts: Any = 1, /, *args: Any, **kwargs: Any) -> list["Tensor"]:
        return [self] * (
            len(parts) if isinstance(parts, list | tuple) else kwargs.get("chunks", parts)
        )

    fill_ = __setitem__ = copy_
    split = chunk
    __call__ = __getitem__ = _itself


class Parameter(Tensor):
    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        if "weight_loader" in kwargs:
            self.weight_loader = write


def write(parameter: Tensor, /, *args: Any, **kwargs: Any) -> bool:
    parameter.copy_()
    return True


def default_weight_loader(param: Tensor, loaded_weight: Tensor) -> None:
    param.copy_()


class Module:
    """Its children and parameters are whichever of its attributes are such."""

    training = False
    _known: dict[object, Any] | None = None

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return ANYTHING

    def _get_name(self) -> str:
        return type(self).__name__

    def freeze(self) -> None:
        """Loaders list the whole tree each time, and each model is given a hundred tensors."""
        if self._known is None:
            self._known = {}
            for child in self.children():
                child.freeze()

    def _once(self, key: object, make: Callable[[], Any]) -> Any:
        if self._known is None:
            return make()
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if issubclass(type(x), kind)}

    @property
    def _modules(self) -> Any:
        return self._once(Module, lambda: self._of_kind(Module))

    @property
    def _parameters(self) -> Any:
        return self._once(Parameter, lambda: self._of_kind(Parameter))

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        return iter(self._modules.items())

    def _walk(self, path: str, above: tuple["Module", ...]) -> list[tuple[str, "Module"]]:
        found, above = [(path, self)], (*above, self)
        for name, child in self._modules.items():
            found += () if child in above else child._walk(joined(path, name), above)
        return found

    def named_modules(
        self, memo: object = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        found = self._once(prefix, lambda: self._walk(prefix, ()))
        return iter(_distinct(found) if remove_duplicate else found)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        def listed() -> list[tuple[str, Parameter]]:
            modules = self.named_modules(None, prefix, False) if recurse else [(prefix, self)]
            found = [(joined(x, k), v) for x, y in modules for k, v in y._parameters.items()]
            return _distinct(found) if remove_duplicate else found

        return iter(self._once((prefix, recurse, remove_duplicate), listed))

    def children(self) -> Iterator["Module"]:
        return iter(self._modules.values())

    def modules(self) -> Iterator["Module"]:
        return (x for _, x in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (x for _, x in self.named_parameters(recurse=recurse))

    def named_buffers(self, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def state_dict(self, /, *args: Any, **kwargs: Any) -> dict[str, Parameter]:
        return dict(self.named_parameters(remove_duplicate=False))

    def get_submodule(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        return getattr(self.get_submodule(owner), name) if path else self

    def add_module(self, name: str, value: object, persistent: bool = True) -> None:
        vars(self)[name] = value

    def to(self, /, *args: Any, **kwargs: Any) -> "Module":
        return self

    register_parameter = register_buffer = register_module = add_module
    get_parameter = get_submodule
    buffers = named_buffers
    eval = cuda = float = half = bfloat16 = requires_grad_ = apply = to


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    firsts: dict[int, tuple[str, Any]] = {}
    for pair in named:
        firsts.setdefault(id(pair[1]), pair)
    return list(firsts.values())


class ModuleList(Module):
    def __init__(self, modules: Any = None) -> None:
        self.extend(modules or ())

    def append(self, module: Module) -> None:
        self[len(self)] = module

    def extend(self, modules: Any) -> None:
        for module in modules:
            self.append(module)

    def __setitem__(self, at: int, module: Module) -> None:
        vars(self)[str(at)] = module

    def __getitem__(self, at: Any) -> Any:
        return list(self)[at]

    def __iter__(self) -> Iterator[Module]:
        return iter([x for name, x in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(map(str.isdigit, vars(self)))


class Sequential(ModuleList):
    def __init__(self, *modules: Module) -> None:
        self.extend(modules)


class ModuleDict(Module):
    def __init__(self, modules: Any = None) -> None:
        vars(self).update(modules or {})

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    __setitem__ = Module.add_module
    items, values, keys = Module.named_children, Module.children, __iter__


class Layer(Module):
    """Any layer of torch.nn that has a weight."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.weight = Parameter()


class Classes(Lenient):
    """A module in which every name is a subclass of `base`."""

    def __init__(self, base: type, /, **attributes: Any) -> None:
        vars(self).update(attributes, _base=base)

    def __getattr__(self, name: str) -> Any:
        if not name[:1].isupper():
            return super().__getattr__(name)
        return vars(self).setdefault(name, type(name, (self._base,), {}))


class Config:
    """transformers' config. A section that it lacks is a small decoder's, and a key is anything."""

    SMALL: Mapping[str, Any] = {
        "model_type": "llama",
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4},
        **{"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 512},
        **{"hidden_act": "silu", "max_position_embeddings": 512},
    }
    # A hybrid that is not told its kinds of layer gets attention in each.
    _IF_ASKED: Mapping[str, Any] = {
        **{"layer_types": ["full_attention"] * 8, "layers_block_type": ["attention"] * 8},
        **{"hybrid_override_pattern": "*" * 8, "full_attention_interval": 1},
        **{"architectures": None, "rope_scaling": None, "quantization_config": None},
    }
    is_encoder_decoder = False

    def __init__(self, /, **values: Any) -> None:
        for key, value in values.items():
            is_section = isinstance(value, dict) and "model_type" in value
            vars(self)[key] = Config(**value) if is_section else value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._IF_ASKED:
            return self._IF_ASKED[name]
        if name == "num_hidden_layers":
            return len(vars(self).get("layers_block_type", "12"))
        if name.endswith("_config"):
            return vars(self).setdefault(name, Config(**self.SMALL))
        return ANYTHING

    def get_text_config(self, /, *args: Any, **kwargs: Any) -> "Config":
        section = vars(self).get("text_config")
        return section if isinstance(section, Config) else self

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def update(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)


def returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _first(tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    return next(iter(tensors), ANYTHING)


def torch_modules() -> dict[str, Any]:
    parameter = Classes(Parameter, Parameter=Parameter)
    containers = (Module, ModuleList, ModuleDict, Sequential, Parameter)
    nn = Classes(Layer, **{x.__name__: x for x in containers}, parameter=parameter)
    makers = dict.fromkeys(["tensor", "empty", "zeros", "ones", "full", "randn"], Tensor)
    torch = Having(nn=nn, Tensor=Tensor, cat=_first, chunk=Tensor.chunk, **makers)
    hooks = Having(register_module_module_registration_hook=_anything)
    inner = {"torch.nn.parameter": parameter, "torch.nn.modules.module": hooks}
    return {"torch": torch, "torch.nn": nn, **inner}
