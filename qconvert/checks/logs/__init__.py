"""Reads a server's log or a bug report, and finds the first cause of its failure."""
