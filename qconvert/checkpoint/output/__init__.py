"""Writes a checkpoint so that no file of the user is lost or published."""
