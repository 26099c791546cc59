"""Loops compiled for this CPU. Imports no torch, so that quantizing without data starts at once."""
