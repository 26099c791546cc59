"""`refine` and `--max-size` beside llm-compressor's best recipes."""
