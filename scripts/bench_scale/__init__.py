"""Speed and memory on large random models."""
