"""The result of `compare`, and its table and plot."""
