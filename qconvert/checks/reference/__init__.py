"""Checks of the config and the small files against the original model's."""
