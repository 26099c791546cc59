"""A simulated device with CUDA's rules on mixing devices. It is no GPU: the CPU computes it all."""
