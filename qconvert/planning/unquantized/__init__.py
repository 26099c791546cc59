"""16-bit weights: what `--quantization fp8` makes of them, and what `--scheme none` writes."""
