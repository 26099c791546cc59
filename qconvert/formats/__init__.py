"""Number formats, one to a file: how weights are encoded, and how kernels round their inputs."""
