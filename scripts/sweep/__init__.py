"""A tiny random model of each type that vLLM and transformers share, and qconvert tried on it."""
