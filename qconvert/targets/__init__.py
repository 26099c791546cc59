"""GPUs, the kernel that vLLM gives each scheme on them, and the faults of its releases."""
