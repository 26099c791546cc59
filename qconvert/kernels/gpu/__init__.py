"""The Triton GEMMs. Triton itself is imported at the first launch: not every torch ships it."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from qconvert.formats.base import Gemm
from qconvert.formats.weight import QuantizedWeight
from qconvert.kernels.gpu.architectures import GPUS, architecture_named, architecture_of, operand_of
from qconvert.kernels.interface import BUNDLED_GEMMS


def supports(gemm: Gemm, target_name: str) -> bool:
    """Whether `linear` has a kernel for `gemm` on a GPU of this architecture."""
    return gemm in BUNDLED_GEMMS and target_name in GPUS and _has_triton()


def operand_type(gemm: Gemm, dtype: torch.dtype, target_name: str) -> str:
    """The type in which `gemm`, given input of `dtype`, reaches this GPU's multiplier."""
    operand = operand_of(gemm, dtype, architecture_named(target_name))
    return "fp32 without tensor cores" if operand == "fp32" else operand


def start() -> None:
    """What Triton does before any kernel. It needs a C compiler, libcuda and a writable cache."""
    from triton.runtime import driver

    driver.active.get_current_target()


def linear(gemm: Gemm, x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """See `interface.LinearKernel`."""
    from qconvert.kernels.gpu.launches import describe

    y, launches = describe(gemm, x, weight, bias, architecture_of(x.device))
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(x.device):
        for launch in launches:
            launch.run()
    return y


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
