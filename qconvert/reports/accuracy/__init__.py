"""A report's `task`, as people read it."""
