"""GPUs, as hardware."""
