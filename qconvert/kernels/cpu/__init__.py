"""The GEMMs on a CPU."""

from qconvert.kernels.plain import linear

__all__ = ["linear"]
