"""Checks of the kernels on this machine's GPU."""
