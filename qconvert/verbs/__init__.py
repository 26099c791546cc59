"""The library's functions, one module each."""
