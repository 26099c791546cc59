"""These tests run on a GPU, or for `scripts/check_gpu --rehearse` on the CPU at small sizes."""

import os
import shutil
import subprocess

import pytest
import torch

IS_REHEARSAL = "QCONVERT_REHEARSE" in os.environ
DEVICE = "cpu" if IS_REHEARSAL else "cuda:0"
CUT = 16 if IS_REHEARSAL else 1

if IS_REHEARSAL:
    from qconvert.kernels.cpu import linear
else:
    from qconvert.kernels.gpu import linear

__all__ = ["linear"]


def _is_exclusive():
    """Such a GPU admits no child of the self-test's once another test has used it."""
    if IS_REHEARSAL or not torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return False
    query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
    return "Exclusive" in subprocess.run(query, capture_output=True, text=True).stdout


IS_EXCLUSIVE = _is_exclusive()

needs_a_device = pytest.mark.skipif(
    not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs a GPU"
)
needs_a_real_gpu = pytest.mark.skipif(IS_REHEARSAL, reason="cannot be rehearsed")
needs_a_shared_gpu = pytest.mark.skipif(IS_EXCLUSIVE, reason="the GPU is in exclusive mode")
