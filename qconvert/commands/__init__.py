"""The library's functions: plan, quantize, verify, repair and bench."""
