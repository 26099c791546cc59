"""All that only vLLM knows."""
