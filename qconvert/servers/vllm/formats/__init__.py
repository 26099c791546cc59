"""What vLLM does with single formats, beyond the tables of kernels and faults."""
