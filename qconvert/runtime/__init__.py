"""Runs transformers' own modules one block at a time, with our linears and attention."""
