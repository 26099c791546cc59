"""Checks that run the model."""
