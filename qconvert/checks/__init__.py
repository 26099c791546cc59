"""Each check takes a checkpoint and yields findings."""
