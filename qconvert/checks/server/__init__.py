"""Checks of a stored checkpoint against one release of a server."""
