"""What `quantize` will write, decided from headers alone. Imports no torch."""
