"""Reading and writing checkpoints: files, tensors, the quantization config, our record."""
