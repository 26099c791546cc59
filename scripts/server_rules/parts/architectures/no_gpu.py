"""Import a CUDA build of vLLM on a machine without a GPU, far enough to build and load models.

vLLM is told that it has one H100, so it takes its NVIDIA code. Its kernels are placeholders and
its tensors are on the CPU: nothing can be run.
"""

import argparse
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

_GPU_ONLY = (
    *("vllm._C", "vllm._moe_C", "vllm._flash", "vllm._deepselect_C", "vllm.vllm_flash_attn"),
    *("vllm.third_party.deep_gemm", "vllm.third_party.flashmla", "vllm.cute_utils"),
    *(
        "cutlass",
        "quack",
        "tilelang",
        "flashinfer",
        "tvm_ffi",
        "xgrammar",
        "torchaudio",
        "torchcodec",
    ),
    *("cuda.bindings", "orjson", "nvtx", "timm", "terratorch"),
)
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then takes Triton without asking for a driver
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 << 10,
    is_integrated=False,
)


class _Placeholder(type):
    """A class, so that it can be a base or an annotation, and a size where one is needed."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Placeholder(name, (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _Placeholder(cls.__name__, (), {})

    def __getitem__(cls, key: Any) -> Any:
        return cls

    def __index__(cls) -> int:
        return 1

    def __gt__(cls, other: object) -> bool:
        return False

    def __rfloordiv__(cls, other: int) -> int:
        return 8

    __floordiv__ = __rfloordiv__


class _PlaceholderModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Placeholder(name, (), {})


class Placeholders(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.startswith(_GPU_ONLY) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _PlaceholderModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class OnCpu(TorchFunctionMode):
    """Some constructors name the GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "cpu" if is_gpu else value

        kwargs = kwargs or {}
        if "device" in kwargs:
            device = kwargs["device"]
            kwargs["device"] = "cpu" if isinstance(device, int) else moved(device)
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        return func(*(map(moved, args) if func is torch.Tensor.to else args), **kwargs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("vllm", type=Path, help="a wheel, or a folder that holds the package vllm")
    about = "a folder with the packages that vLLM needs, if they are not beside it"
    parser.add_argument("--packages", type=Path, action="append", default=[], help=about)


def import_vllm(source: Path, packages: Sequence[Path], scratch: Path) -> None:
    """The folders come last on the path, so torch and transformers are qconvert's own."""
    os.environ.update(_SETTINGS, VLLM_CACHE_ROOT=str(scratch))
    warnings.simplefilter("ignore")
    if source.is_file():
        shutil.unpack_archive(source, source := scratch / "wheel", "zip")
    # transformers must look for its optional packages before it could take placeholders for real.
    import transformers.modeling_utils
    import transformers.processing_utils  # noqa: F401

    sys.path += map(str, [source, *packages])
    sys.meta_path.insert(0, Placeholders())
    logging.disable(logging.CRITICAL)
    pretend_cuda()
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    NonNvmlCudaPlatform.device_type = "cpu"
    NonNvmlCudaPlatform.dist_backend = "gloo"
    NonNvmlCudaPlatform.is_pin_memory_available = classmethod(lambda cls: False)
    NonNvmlCudaPlatform.device_count = classmethod(lambda cls: 1)
    vllm.platforms._current_platform = NonNvmlCudaPlatform()
    _pretend_kernels()
    _start_one_rank(scratch)


def pretend_cuda() -> None:
    cuda: Any = torch.cuda
    cuda.get_device_capability = lambda *_, **__: (_H100.major, _H100.minor)
    cuda.get_device_name = lambda *_, **__: _H100.name
    cuda.get_device_properties = lambda *_, **__: _H100
    cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    for name in ("Stream", "Event"):
        setattr(cuda, name, _Placeholder(name, (), {}))
    cuda.current_stream = cuda.empty_cache = cuda.synchronize = MagicMock()


def _pretend_kernels() -> None:
    # These describe each operator that they find.
    import vllm._cpu_ops
    import vllm._custom_ops  # noqa: F401

    for name in ("_C", "_moe_C", "_C_cache_ops", "_C_cuda_utils", "_flashkda_C"):
        setattr(torch.ops, name, MagicMock())


def _start_one_rank(scratch: Path) -> None:
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.models import registry

    # vLLM would start one more Python to look at each class.
    registry._LazyRegisteredModel.inspect_model_cls = lambda self: (
        registry._ModelInfo.from_model_cls(self.load_model_cls())
    )
    with OnCpu(), set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1, backend="gloo")
