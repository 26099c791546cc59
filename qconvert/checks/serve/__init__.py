"""Finds a real server, starts it on a checkpoint, and stops it."""
