"""Checks of the stored values."""
