"""The steps of `repair`."""
