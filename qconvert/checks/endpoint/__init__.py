"""Judges a running server: address → client → api → probes → judge. None of it imports torch."""
