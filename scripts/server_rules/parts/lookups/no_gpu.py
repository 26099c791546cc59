"""Import SGLang on a machine without a GPU, far enough to build its models and load them.

It is told that it has one H100. Every package that it imports and that is not installed is a
placeholder, its kernels among them, so nothing can be run.
"""

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from ..architectures.no_gpu import OnCpu, Placeholders, pretend_cuda

_SETTINGS = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
# SGLang takes other paths if it finds these.
_OF_OTHER_HARDWARE = ("torch_npu", "aiter", "vllm", "habana", "torch_m", "torchada", "mlx")


class _Missing(Placeholders):
    """Comes last among the finders, and answers only SGLang's own `import` statements."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        frame = inspect.currentframe()
        while frame and frame.f_globals["__name__"].startswith((__name__, "importlib._", "_froz")):
            frame = frame.f_back
        is_own = frame is not None and frame.f_globals["__name__"].startswith("sglang")
        root = sys.modules.get(name.partition(".")[0])
        is_within = root is None or getattr(root.__spec__, "loader", None) is self
        if is_own and is_within and not name.startswith(_OF_OTHER_HARDWARE):
            return ModuleSpec(name, self, is_package=True)
        return None


def import_sglang(root: Path, packages: Sequence[Path], scratch: Path) -> None:
    """The folders come last on the path, so torch and transformers are qconvert's own."""
    os.environ.update(_SETTINGS, SGLANG_CACHE_DIR=str(scratch), SGLANG_ENABLE_JIT_DEEPGEMM="0")
    warnings.simplefilter("ignore")
    # transformers must look for its optional packages before it could take placeholders for real.
    import transformers.modeling_utils
    import transformers.processing_utils  # noqa: F401

    sys.path += map(str, [root, *packages])
    sys.meta_path.append(_Missing())
    logging.disable(logging.CRITICAL)
    pretend_cuda()
    # It looks for the kernels' C++ sources, which are not unpacked.
    sys.modules["sglang.kernels.jit.utils.compile.paths"] = MagicMock()
    cuda: Any = torch.cuda
    cuda.is_available, cuda.device_count = lambda: True, lambda: 1
    cuda.set_device = MagicMock()
    _start_one_rank(scratch)


def _start_one_rank(scratch: Path) -> None:
    from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    with OnCpu():
        publish(ServerArgs(model_path="dummy"), role="test", ranks=SpawnRanks(world_rank=0))
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        initialize_model_parallel(backend="gloo")
