"""Quantize a Hugging Face model for a target GPU, and verify it before serving."""
