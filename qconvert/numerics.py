"""torch's settings for sums and attention, which must not depend on the machine or the caller.

They belong to the process, not to a thread. So they are set once around all the runs in it: were
each to set and restore them, it would undo them for the others.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which torch prefers from Hopper on. It builds a plan for each shape, and samples
# differ in length.
_ATTENTION = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]

_lock = threading.Lock()
_undo = ExitStack()
_runs = 0


@contextmanager
def pinned_numerics() -> Iterator[None]:
    """The caller's settings come back when the last of the runs in this process has ended."""
    global _runs
    try:
        with _lock:
            _runs += 1
            if _runs == 1:
                _undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
                _pin_sums()
                _pin_fp32()
                _pin_kernels()
        # Autocast alone is a thread's own.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        with _lock:
            _runs -= 1
            if not _runs:
                _undo.close()


def _set(owner: Any, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _pin_kernels() -> None:
    """Recent releases of torch compile some of their own with Triton or CuTe, if it is installed.

    One is the outer product in rotary embeddings, which then fails without a C compiler.
    """
    _undo.enter_context(sdpa_kernel(_ATTENTION))
    if compiled := getattr(torch.backends, "python_native", None):
        for language in compiled.available_dsls:
            _undo.enter_context(getattr(compiled, language).disabled())


def _pin_sums() -> None:
    """By default cuBLAS may add the parts of a 16-bit product in 16 bits."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    for kind in ("fp16", "bf16"):
        name = f"allow_{kind}_reduced_precision_reduction"
        before = getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k")
        _undo.callback(setattr, cuda.matmul, name, before)
        setattr(cuda.matmul, name, False)
    _set(cuda.matmul, "allow_fp16_accumulation", False)
    in_attention = cuda.allow_fp16_bf16_reduction_math_sdp
    _undo.callback(in_attention, cuda.fp16_bf16_reduction_math_sdp_allowed())
    in_attention(False)
    _set(cudnn, "benchmark", False)
    _set(cudnn, "deterministic", True)


def _pin_fp32() -> None:
    """No TF32, which keeps 11 bits, and which NVIDIA's containers turn on.

    torch has an old and a new switch for it, and reading the old one raises if they disagree.
    A new one without a value of its own reads as its parent's.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    products = backends.cuda.matmul, mkldnn.matmul
    _set(backends, "fp32_precision", "none")
    _set(cudnn, "fp32_precision", "none")
    for switch in products:
        _set(switch, "fp32_precision", "ieee")
    _undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    for switch in (cudnn.conv, cudnn.rnn, mkldnn.conv):
        _set(switch, "fp32_precision", "ieee")
    try:
        was_allowed = cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the new ones, which are off by now
        was_allowed = True
    _undo.callback(setattr, cudnn, "allow_tf32", was_allowed)
    cudnn.allow_tf32 = False
