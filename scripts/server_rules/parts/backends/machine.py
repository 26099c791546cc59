"""A stand-in for torch that reports a given GPU, and whose tensors can hold a scale."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from qconvert.targets.gpus import NVIDIA, ROCM, Target

from .lazy_import import Placeholder, constant

_NEWEST_CUDA, _NEWEST_ROCM = "13.0", "7.2.0"


class Tensor(np.ndarray[Any, Any]):
    device = "cpu"

    def to(self, *_: Any, **__: Any) -> "Tensor":
        return self

    detach = clone = cpu = contiguous = to

    def copy_(self, value: Any) -> "Tensor":
        self[...] = value
        return self

    fill_ = copy_

    def numel(self) -> int:
        return self.size

    def is_floating_point(self) -> bool:
        return True

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return np.asarray(array).view(Tensor)  # numpy would turn a single value into a number


def tensor(value: Any, *_: Any, **__: Any) -> Any:
    return value if isinstance(value, Placeholder) else np.array(value, float).view(Tensor)


class Parameter(Tensor):
    def __new__(cls, value: Any = 0.0, **_: Any) -> "Parameter":
        return np.array(0.0 if isinstance(value, Placeholder) else value, float).view(cls)


class Module:
    def register_buffer(self, name: str, value: Any, **_: Any) -> None:
        setattr(self, name, value)


class _Torch(Placeholder):
    def __getattr__(self, name: str) -> Any:
        if name in ("npu", "hpu", "musa", "mlu"):  # other vendors' plugins add these
            raise AttributeError(name)
        return super().__getattr__(name)


def capability(target: Target) -> tuple[int, int]:
    """As torch reports it: sm103 is 10.3, and gfx942 is 9.4."""
    if target.is_in(NVIDIA):
        return int(target.name[2:-1]), int(target.name[-1])
    return (int(target.name[3:-2]), int(target.name[-2])) if target.is_in(ROCM) else (0, 0)


def packages_on(target: Target) -> tuple[str, ...]:
    """The optional ones that the servers' own images have."""
    if target.is_in(NVIDIA):
        return "flashinfer", "tokenspeed", "triton", "xformers"
    return ("aiter", "flash_attn", "triton") if target.is_in(ROCM) else ()


def torch_on(target: Target) -> Placeholder:
    """A CPU is one with AVX-512 and AMX."""
    major, minor = capability(target)
    is_gpu = target.generation != "cpu"
    card = Placeholder("card", major=major, minor=minor, name="this GPU", gcnArchName=target.name)
    cuda = Placeholder(
        "torch.cuda",
        is_available=constant(is_gpu),
        device_count=constant(int(is_gpu)),
        current_device=constant(0),
        get_device_capability=constant((major, minor)),
        get_device_name=constant(card.name),
        get_device_properties=constant(card),
        OutOfMemoryError=MemoryError,
    )
    absent = Placeholder("absent", is_available=constant(False))
    features = ("avx512", "avx512_bf16", "amx_tile")
    cpu = Placeholder("cpu", **{f"_is_{x}_supported": constant(True) for x in features})
    torch = _Torch(
        "torch",
        __version__="99.0.0",
        version=SimpleNamespace(
            cuda=_NEWEST_CUDA if target.is_in(NVIDIA) else None,
            hip=_NEWEST_ROCM if target.is_in(ROCM) else None,
        ),
        cuda=cuda,
        cpu=cpu,
        xpu=absent,
        backends=Placeholder("torch.backends", mps=absent),
        _C=Placeholder("torch._C", _cpu=cpu),
        nn=Placeholder("torch.nn", Module=Module, Parameter=Parameter),
        autograd=Placeholder("torch.autograd", Function=type("Function", (), {"apply": None})),
        Tensor=Tensor,
        tensor=tensor,
        ones=lambda size, **_: tensor(np.ones(size)),
        ones_like=lambda x: tensor(np.ones_like(x)),
        full=lambda size, value, **_: tensor(np.full(size, value)),
    )
    default = torch.bfloat16 if target.has_bf16 else torch.float16
    vars(torch).update(half=torch.float16, get_default_dtype=constant(default))
    return torch
