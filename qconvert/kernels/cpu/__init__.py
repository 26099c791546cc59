"""The GEMMs on a CPU: `plain.linear`'s arithmetic in loops compiled for this machine."""

from qconvert.kernels.cpu.gemm import linear

__all__ = ["linear"]
