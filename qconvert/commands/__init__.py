"""The library's functions: plan, quantize, verify, compare, repair and bench."""
