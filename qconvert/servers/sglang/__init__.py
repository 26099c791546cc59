"""All that only SGLang knows."""
