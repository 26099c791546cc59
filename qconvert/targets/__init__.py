"""GPUs, and the kernel that vLLM gives each scheme on them."""
