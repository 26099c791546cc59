"""Checks of the files, headers and scales. They run nothing, and import no torch."""
