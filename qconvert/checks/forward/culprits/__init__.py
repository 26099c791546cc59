"""Traces damage to one tensor, and says what is wrong with it."""
